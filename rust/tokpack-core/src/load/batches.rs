//! Builds the rows of a stretch of a blend.

use std::ops::Range;
use std::sync::Arc;

use super::Blend;
use crate::Result;
use crate::pack::{RowBuffers, RowBuilder};

pub struct Batches {
    pub blend: Arc<Blend>,
    /// The rows of each of the blend's sources, which all have one `seq_len`.
    pub sources: Vec<Arc<RowBuilder>>,
}

pub struct Layout {
    /// Where each segment of attention starts in the rows taken one after another, and where the last ends.
    pub bounds: Vec<i32>,
    /// For each row, where its padding starts.
    pub ends: Vec<i64>,
}

impl Batches {
    pub fn seq_len(&self) -> usize {
        self.sources[0].seq_len()
    }

    /// Rows of `buffers` that are left over become padding.
    pub fn fill(&self, mut positions: Range<u64>, buffers: RowBuffers) -> Result<Layout> {
        let mut layout = Layout { bounds: vec![0], ends: Vec::new() };
        for row in buffers.chunks(self.seq_len()) {
            let (source, pack) = positions.next().map(|position| self.blend.row(position)).unzip();
            let rows = &self.sources[source.unwrap_or(0)];
            let pack = pack.map(|pack| pack as usize);
            layout.ends.push(match pack {
                Some(pack) => rows.fill(pack, row)? as i64,
                None => {
                    rows.pad(row, 0);
                    0
                }
            });
            rows.attention_lengths(pack, &mut layout.bounds)?;
        }
        // The segments' lengths become their ends.
        for segment in 1..layout.bounds.len() {
            layout.bounds[segment] += layout.bounds[segment - 1];
        }
        Ok(layout)
    }

    pub fn targets(&self, positions: Range<u64>) -> Result<u64> {
        let mut targets = 0;
        for (source, pack) in positions.map(|position| self.blend.row(position)) {
            self.sources[source].pieces(pack as usize, |segment| targets += segment.targets as u64)?;
        }
        Ok(targets)
    }

    /// The table of [`RowBuilder::describe`], with these rows numbered from 0.
    pub fn segments(&self, positions: Range<u64>) -> Result<Vec<i64>> {
        let mut table = Vec::new();
        for (row, (source, pack)) in positions.map(|position| self.blend.row(position)).enumerate() {
            self.sources[source].describe(pack as usize, row, source, &mut table)?;
        }
        Ok(table)
    }
}
