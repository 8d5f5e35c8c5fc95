//! The rows of a plan.

use std::sync::Arc;

use tokpack_io::remote::PinnedRanges;
use tokpack_io::{Result, memory, parallel};
use tokpack_store::Documents;
use tokpack_store::read_ahead::{self, Need};

use super::{Plan, Row, RowBuffers, RowFiller, RowOptions};

/// Less than this is not worth a thread.
const TASK_TOKENS: usize = 1 << 18;
const TASKS_FOR_A_THREAD: usize = 4;

/// Fills rows from a plan and its documents.
pub struct RowBuilder {
    pub filler: RowFiller,
    plan: Arc<Plan>,
}

impl RowBuilder {
    pub fn new(documents: Arc<Documents>, plan: Arc<Plan>, options: RowOptions) -> Result<Self> {
        Ok(Self { filler: RowFiller::new(documents, plan.header.options, options)?, plan })
    }

    pub fn seq_len(&self) -> usize {
        self.filler.seq_len()
    }

    #[inline]
    pub fn row(&self, pack: usize) -> Result<Row<'_>> {
        Ok(self.filler.row(self.plan.arrays_for(pack)?, pack))
    }

    pub fn is_remote(&self) -> bool {
        self.filler.documents.is_remote()
    }

    /// Fetches what these rows need, all at once, if it is in a bucket.
    fn fetch(&self, packs: &[i64], need: Need) -> Result<Option<[PinnedRanges; 2]>> {
        if !self.is_remote() {
            return Ok(None);
        }
        let rows = packs.iter().map(|&pack| self.row(pack as usize)).collect::<Result<Vec<_>>>()?;
        read_ahead::fetch(rows.into_iter().flat_map(Row::excerpts), need).map(Some)
    }

    #[inline]
    pub fn fill(&self, pack: usize, buffers: RowBuffers) -> Result<()> {
        let _held = self.fetch(&[pack as i64], Need::IdsAndMask)?;
        self.row(pack)?.fill(buffers).map(drop)
    }

    /// Fills a row for each of `packs`, on all cores if there are many.
    pub fn fill_many(&self, packs: &[i64], buffers: RowBuffers) -> Result<()> {
        // Threads that work side by side would often both clear the same new huge page, so each gets long stretches.
        let rows = match TASK_TOKENS.div_ceil(self.seq_len()) {
            // A bucket's rows are held in memory while a task fills them.
            fewest if packs.len() <= fewest || self.is_remote() => fewest,
            fewest => fewest.max(packs.len() / (TASKS_FOR_A_THREAD * parallel::available_threads())),
        };
        let tasks = packs.chunks(rows).zip(buffers.chunks(rows * self.seq_len()));
        parallel::try_map_on_all_cores(tasks, |(packs, buffers)| {
            let _held = self.fetch(packs, Need::IdsAndMask)?;
            packs
                .iter()
                .zip(buffers.chunks(self.seq_len()))
                .try_for_each(|(&pack, row)| self.row(pack as usize)?.fill(row).map(drop))
        })?;
        Ok(())
    }

    /// Returns the ids and the labels of these rows back to back, without the padding at each row's end.
    pub fn without_padding(&self, packs: &[i64]) -> Result<[Vec<i32>; 2]> {
        let _held = self.fetch(packs, Need::IdsAndMask)?;
        let mut row = memory::zeroed(3 * self.seq_len())?;
        let mut columns = [(); 2].map(|()| Vec::with_capacity(packs.len() * self.seq_len()));
        for &pack in packs {
            let end = self.row(pack as usize)?.fill(RowBuffers::thirds(&mut row))?;
            for (column, values) in columns.iter_mut().zip(row.chunks(self.seq_len())) {
                column.extend(values[..end].iter().map(|&value| value as i32));
            }
        }
        Ok(columns)
    }

    /// The table of [`Row::describe`], with these rows numbered from 0.
    pub fn segments(&self, packs: &[i64]) -> Result<Vec<i64>> {
        let _held = self.filler.documents.has_masks().then(|| self.fetch(packs, Need::Mask)).transpose()?;
        let mut table = Vec::new();
        for (row, &pack) in packs.iter().enumerate() {
            self.row(pack as usize)?.describe(row, 0, &mut table)?;
        }
        Ok(table)
    }
}
