//! The rows of a plan.

use std::sync::Arc;

use super::{Plan, Row, RowBuffers, RowFiller, RowOptions};
use crate::store::Documents;
use crate::{Result, parallel};

/// Less than this is not worth a thread.
const TASK_TOKENS: usize = 1 << 18;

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

    /// Fills a row for each of `packs`, on all cores if there are many.
    pub fn fill_many(&self, packs: &[i64], buffers: RowBuffers) -> Result<()> {
        let rows = TASK_TOKENS.div_ceil(self.seq_len());
        let threads = if packs.len() > rows { parallel::available_threads() } else { 1 };
        let tasks = packs.chunks(rows).zip(buffers.chunks(rows * self.seq_len()));
        parallel::try_map(tasks, threads, |(packs, buffers)| {
            packs
                .iter()
                .zip(buffers.chunks(self.seq_len()))
                .try_for_each(|(&pack, row)| self.row(pack as usize)?.fill(row).map(drop))
        })?;
        Ok(())
    }
}
