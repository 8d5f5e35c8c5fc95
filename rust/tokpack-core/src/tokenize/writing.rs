//! Gets a receipt for each unit of a job: from an earlier run where that still holds, and else by having it done.

use std::collections::HashSet;

use super::JobOptions;
use super::job::Input;
use super::reuse::{Earlier, Hashed, Hasher};
use super::unit::Task;
use super::workers::{Reading, Workers};
use crate::input::{FileReader, Part, Stream};
use crate::store::Receipt;
use crate::{Result, parallel};

pub(super) struct Writing<'a> {
    pub options: &'a JobOptions,
    pub workers: &'a Workers<'a>,
    pub hasher: &'a Hasher<'a>,
    /// The number of the job's first unit, which is not 0 in an append.
    pub first_unit: usize,
    /// The units of a store that is being replaced, if they were made as this job makes them.
    pub replaced: Vec<Receipt>,
}

impl Writing<'_> {
    pub fn receipts(&self, input: &mut Input) -> Result<Vec<Receipt>> {
        match input {
            Input::Stream(stream) => self.write_stream(stream),
            Input::Units(units) => self.write_units(units),
        }
    }

    /// The receipts that may save work. With `only`, an unfinished job's are those of these units.
    fn earlier_receipts(&self, only: Option<&[usize]>) -> Result<Vec<Receipt>> {
        let mut receipts = self.replaced.clone();
        receipts.extend(self.workers.folder.receipts(self.workers.dtype, only)?);
        // Earlier releases recorded no groups.
        receipts.retain(|receipt| receipt.groups.is_some() == self.workers.records.has_groups());
        Ok(receipts)
    }

    /// Returns a test that a unit's files may be kept. A store is often replaced because it is damaged, so its are read.
    fn is_sound(&self) -> impl Fn(&&Receipt) -> bool {
        let replaced: HashSet<&str> = self.replaced.iter().map(|receipt| &*receipt.name).collect();
        move |receipt| {
            !replaced.contains(&*receipt.name) || receipt.is_intact(self.workers.folder.root(), self.workers.dtype)
        }
    }

    fn write_units(&self, units: &mut [Vec<Part>]) -> Result<Vec<Receipt>> {
        let &Self { workers, hasher, first_unit, .. } = self;
        let is_sound = self.is_sound();
        let sizes: Vec<u64> = units.iter().map(|unit| unit.iter().map(|part| part.end - part.start).sum()).collect();
        let size = |index: usize| sizes[index];
        let mine = share(&sizes, self.options.task.unwrap_or((0, 1)));
        if self.options.units.is_some() {
            // They were planned on another machine, which may have its own copies of the files.
            mine.iter().try_for_each(|&index| units[index].iter_mut().try_for_each(Part::stamp_here))?;
        }
        let my_numbers: Vec<usize> = mine.iter().map(|index| first_unit + index).collect();
        let found = self.earlier_receipts(self.options.task.map(|_| &my_numbers[..]))?;
        let earlier = Earlier::new(&found);
        workers.progress.total_bytes.add(mine.iter().copied().map(size).sum());
        let mut receipts = Vec::new();
        let mut limit = self.options.max_tokens;
        // What is left of a token limit is known only once the units before are done.
        for together in mine.chunks(if limit.is_some() { 1 } else { usize::MAX }) {
            let kept = parallel::try_map(together.iter(), workers.threads, |&index| {
                let Some(receipt) = earlier.find(&units[index], limit, hasher)?.filter(&is_sound) else {
                    return Ok(None);
                };
                workers.progress.bytes.add(size(index));
                workers.progress.units_reused.add(1);
                workers.folder.reuse(receipt, first_unit + index, &units[index], workers.dtype).map(Some)
            })?;
            let mut tasks: Vec<(Task, Reading)> = Vec::new();
            for (&index, receipt) in together.iter().zip(kept) {
                match receipt {
                    Some(receipt) => receipts.push((first_unit + index, receipt)),
                    None => {
                        let reader = Box::new(FileReader::new(units[index].clone(), hasher.reading.clone()));
                        tasks.push((
                            Task {
                                index: first_unit + index,
                                parts: units[index].clone(),
                                stream_noun: None,
                                token_limit: limit,
                            },
                            reader,
                        ));
                    }
                }
            }
            receipts.extend(workers.run(tasks)?);
            limit = limit.zip(receipts.last()).map(|(limit, (_, last))| limit.saturating_sub(last.counts.tokens));
            if limit == Some(0) {
                break;
            }
        }
        receipts.sort_by_key(|(index, _)| *index);
        Ok(receipts.into_iter().map(|(_, receipt)| receipt).collect())
    }

    fn write_stream(&self, stream: &mut Stream) -> Result<Vec<Receipt>> {
        let &Self { workers, hasher, first_unit, .. } = self;
        let is_sound = self.is_sound();
        let mut receipts = Vec::new();
        let mut limit = self.options.max_tokens;
        let mut start = 0;
        let earlier = self.earlier_receipts(None)?;
        while limit != Some(0) {
            stream.begin_unit(self.options.unit_bytes);
            if stream.is_at_end(hasher.budget) {
                break;
            }
            let index = first_unit + receipts.len();
            let parts = vec![Part { start, ..Part::named(stream.name.clone()) }];
            let starts_here = |receipt: &&Receipt| matches!(&receipt.parts[..], [part] if part.stamp.is_none() && part.start == start);
            let is_unchanged = |receipt: &&Receipt| {
                let mut hashed = Hashed::default();
                stream.look_ahead(hasher.budget, |block| hasher.add(&mut hashed, block, receipt.max_lines()));
                hashed.is_that_of(receipt)
            };
            let receipt = match earlier
                .iter()
                .filter(starts_here)
                .filter(|receipt| receipt.fits(limit))
                .filter(is_unchanged)
                .find(&is_sound)
            {
                Some(receipt) => {
                    hasher.hash(stream, receipt.max_lines())?;
                    workers.progress.units_reused.add(1);
                    workers.folder.reuse(
                        receipt,
                        index,
                        &[Part { end: receipt.parts[0].end, ..parts[0].clone() }],
                        workers.dtype,
                    )?
                }
                None => {
                    let task = Task { index, parts, stream_noun: Some(stream.record_noun), token_limit: limit };
                    workers.run(vec![(task, Box::new(&mut *stream))])?.remove(0).1
                }
            };
            start = receipt.parts[0].end;
            limit = limit.map(|limit| limit.saturating_sub(receipt.counts.tokens));
            receipts.push(receipt);
        }
        Ok(receipts)
    }
}

/// The units of one task: largest first, each goes to the task with the fewest bytes so far.
fn share(sizes: &[u64], (task, tasks): (usize, usize)) -> Vec<usize> {
    use std::cmp::Reverse;
    let mut order: Vec<_> = (0..sizes.len()).collect();
    order.sort_by_key(|&unit| Reverse(sizes[unit]));
    let mut loads: std::collections::BinaryHeap<_> =
        (0..tasks.min(sizes.len())).map(|task| Reverse((0, task))).collect();
    order.retain(|&unit| {
        let Some(mut lightest) = loads.peek_mut() else { return false };
        let Reverse((bytes, taker)) = &mut *lightest;
        *bytes += sizes[unit];
        *taker == task
    });
    order.sort_unstable();
    order
}
