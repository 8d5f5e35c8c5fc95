//! Gets a receipt for each unit of a job: from an earlier run where that still holds, and else by having it done.

use std::collections::HashSet;

use tokpack_io::{Error, Result, parallel};
use tokpack_store::{Receipt, UnitReceipts};

use super::JobOptions;
use super::job::Input;
use super::reuse::{Hashed, InputHasher, ReceiptIndex};
use super::unit::Task;
use super::workers::{Reading, Workers};
use crate::input::{FileReader, Part, ShardReader, Stream};

pub(super) struct UnitRunner<'a> {
    pub options: &'a JobOptions,
    pub workers: &'a Workers<'a>,
    pub hasher: &'a InputHasher<'a>,
    /// The number of the job's first unit, which is not 0 in an append.
    pub first_unit: usize,
    /// The units of a store that is being replaced, if they were made as this job makes them.
    pub replaced: Vec<Receipt>,
}

impl UnitRunner<'_> {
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
        Ok(receipts)
    }

    /// Returns a test that a unit's files may be kept. A store is often replaced because it is damaged, so its are read.
    /// So are older shards, which are about to get their checksums.
    fn is_sound(&self) -> impl Fn(UnitReceipts) -> Result<bool> {
        let replaced: HashSet<&str> = self.replaced.iter().map(|receipt| &*receipt.name).collect();
        move |unit| {
            for receipt in unit.shards() {
                let is_in_doubt = replaced.contains(&*receipt.name) || receipt.lacks_checksums();
                if is_in_doubt && !receipt.is_intact(self.workers.folder.root(), self.workers.dtype)? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
    }

    /// Tokenizes this task's units of input, reusing the shards that an earlier run finished, and returns the receipts.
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
        let earlier = ReceiptIndex::new(&found);
        workers.progress.total_bytes.add(mine.iter().copied().map(size).sum());
        let mut receipts = Vec::new();
        let mut limit = self.options.max_tokens;
        // What is left of a token limit is known only once the units before are done.
        for together in mine.chunks(if limit.is_some() { 1 } else { usize::MAX }) {
            let kept = parallel::try_map(together.iter(), workers.threads, |&index| {
                let done = match earlier.find(&units[index], limit, hasher)? {
                    Some(unit) if is_sound(unit)? => Some(unit),
                    _ => None,
                };
                let shards = done.map_or(&[][..], UnitReceipts::shards).iter();
                let reuse = |shard| workers.folder.reuse(shard, first_unit + index, &units[index], workers.dtype);
                Ok::<_, Error>((
                    done.is_some_and(UnitReceipts::is_complete),
                    shards.map(reuse).collect::<Result<Vec<_>>>()?,
                ))
            })?;
            let first_new = receipts.len();
            let mut tasks = Vec::new();
            // With a unit for each thread, none waits for another's reader.
            let is_shared = kept.iter().filter(|(is_complete, _)| !is_complete).count() < workers.threads;
            for (&index, (is_complete, shards)) in together.iter().zip(kept) {
                workers.progress.units_reused.add(shards.len() as u64);
                if is_complete {
                    workers.progress.bytes.add(size(index));
                } else {
                    let task = Task::new(first_unit + index, units[index].clone(), limit);
                    tasks.push(self.rest_of(task, &shards, is_shared));
                }
                receipts.extend(shards.into_iter().map(|shard| (first_unit + index, shard)));
            }
            receipts.extend(workers.run(tasks)?);
            let tokens = receipts[first_new..].iter().map(|(_, shard)| shard.counts.tokens).sum();
            limit = limit.map(|limit| limit.saturating_sub(tokens));
            if limit == Some(0) {
                break;
            }
        }
        receipts.sort_by_key(|(index, receipt)| (*index, receipt.shard.map(|place| place.number)));
        Ok(receipts.into_iter().map(|(_, receipt)| receipt).collect())
    }

    /// What is left to do of a unit after those of its shards, and the reader for that.
    pub fn rest_of(&self, whole: Task, done: &[Receipt], is_shared: bool) -> (Task, Reading<'static>) {
        let task = done.iter().fold(whole, |task, shard| task.after(shard));
        let mut file = FileReader::new(task.parts.clone(), self.hasher.reading.clone());
        file.is_shared = is_shared;
        // Among chats, each file may have a shape of its own.
        file.gathers_files = !self.workers.records.shape.is_chat();
        // Files that share a unit have no more than `unit_bytes` together.
        let shard_bytes = if task.parts.len() == 1 { self.options.unit_bytes } else { u64::MAX };
        let reader = ShardReader::new(file, shard_bytes, task.lines_before);
        (task, Box::new(reader))
    }

    /// Tokenizes a stream unit by unit, reusing the shards that an earlier run made of the same records.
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
            let starts_here =
                |unit: &UnitReceipts| matches!(unit.parts(), [part] if part.stamp.is_none() && part.start == start);
            let is_unchanged = |&unit: &UnitReceipts| {
                let mut hashed = Hashed::default();
                stream.look_ahead(hasher.budget, |block| hasher.add(&mut hashed, block, unit.max_lines()));
                hashed.is_that_of(unit)
            };
            let candidates = UnitReceipts::all_of(&earlier).filter(starts_here).filter(|unit| unit.fits(limit));
            let if_sound = |unit| is_sound(unit).map(|is_sound| is_sound.then_some(unit)).transpose();
            let receipt = match candidates.filter(is_unchanged).find_map(if_sound).transpose()? {
                Some(unit) => {
                    let receipt = unit.first();
                    hasher.hash(stream, unit.max_lines())?;
                    workers.progress.units_reused.add(1);
                    let part = Part { end: receipt.parts[0].end, ..parts[0].clone() };
                    workers.folder.reuse(receipt, index, &[part], workers.dtype)?
                }
                None => {
                    let task = Task { stream_noun: Some(stream.record_noun), ..Task::new(index, parts, limit) };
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
