//! The two kinds of order: a blend of plans, and a run in stages.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Blend, Order, PlacedRow, Stretch};
use crate::pack::{RowBuilder, RowFiller};
use crate::run::{RunRow, Walker};
use crate::{Error, Result};

/// A blend finds any row at once, so all of it is one stretch.
pub struct BlendedPlans {
    pub blend: Arc<Blend>,
    /// The position at which the blend began.
    pub start: u64,
    /// The rows of each of the blend's sources, which all have one `seq_len`.
    pub sources: Vec<Arc<RowBuilder>>,
}

impl Order for BlendedPlans {
    fn stretch(self: Arc<Self>, _: Range<u64>) -> Result<Arc<dyn Stretch>> {
        Ok(self)
    }
}

impl Stretch for BlendedPlans {
    fn row(&self, position: u64) -> Result<PlacedRow<'_>> {
        let (source, number) = self.blend.row(position - self.start);
        Ok(PlacedRow { source, number, row: self.sources[source].row(number as usize)? })
    }

    fn filler(&self) -> &RowFiller {
        &self.sources[0].filler
    }
}

impl Order for Mutex<Walker> {
    fn stretch(self: Arc<Self>, positions: Range<u64>) -> Result<Arc<dyn Stretch>> {
        Ok(Arc::new(Walked { start: positions.start, rows: self.lock().rows(positions)? }))
    }
}

struct Walked {
    start: u64,
    rows: Vec<RunRow>,
}

impl Stretch for Walked {
    fn row(&self, position: u64) -> Result<PlacedRow<'_>> {
        let row = self.rows.get(position.wrapping_sub(self.start) as usize);
        let row = row.ok_or_else(|| Error::argument(format!("row {position} is not in this step")))?;
        Ok(PlacedRow { source: row.source, number: row.number, row: row.row() })
    }

    fn filler(&self) -> &RowFiller {
        &self.rows[0].window.filler
    }
}
