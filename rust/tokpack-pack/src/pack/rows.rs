//! The rows of a plan.

use std::sync::Arc;

use tokpack_io::remote::PinnedRanges;
use tokpack_io::{Result, parallel};
use tokpack_store::Documents;
use tokpack_store::read_ahead::{self, Need};

use super::{Plan, Row, RowBuffers, RowFiller, RowOptions};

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
        let rows = TASK_TOKENS.div_ceil(self.seq_len());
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
