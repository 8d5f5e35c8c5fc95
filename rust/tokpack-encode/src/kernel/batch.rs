//! Collects the pieces that need merging, and merges them together.

use std::ops::Range;

use super::lookup::Answers;
use super::merge::{LANE_SYMBOLS, Lane, MAX_LANES};
use super::model::Model;
use super::vectors::{Vectors, Work};

/// Fewer pieces have too little to overlap, and are quicker one at a time.
const MIN_PIECES: usize = 4;

pub(super) struct Batch {
    /// Scratch space for [`Model::merge`].
    pub symbols: Vec<u32>,
    /// Each one's gap and bytes.
    pieces: Vec<(usize, Range<usize>)>,
    lanes: Box<[Lane; MAX_LANES]>,
}

impl Default for Batch {
    fn default() -> Self {
        Self { symbols: Vec::new(), pieces: Vec::new(), lanes: Box::new(std::array::from_fn(|_| Lane::default())) }
    }
}

impl Batch {
    #[inline(always)]
    pub fn add(&mut self, gap: usize, bytes: Range<usize>) {
        self.pieces.push((gap, bytes));
    }

    /// Sets the answers of all the pieces, and leaves the batch empty.
    #[inline(always)]
    pub fn merge(&mut self, model: &Model, text: &[u8], answers: &mut Answers) {
        if self.pieces.len() >= MIN_PIECES {
            model.backend.run(MergeInLanes { batch: self, model, text, answers });
        } else {
            for (gap, bytes) in &self.pieces {
                answers.set(*gap, |ids| model.merge(&text[bytes.clone()], &mut self.symbols, ids));
            }
        }
        self.pieces.clear();
    }
}

struct MergeInLanes<'a> {
    batch: &'a mut Batch,
    model: &'a Model,
    text: &'a [u8],
    answers: &'a mut Answers,
}

impl Work for MergeInLanes<'_> {
    #[inline(always)]
    fn run(self, _: impl Vectors) {
        let Self { batch: Batch { symbols, pieces, lanes }, model, text, answers } = self;
        // In even shares, since a last one of a few pieces would take nearly as long as a full one.
        let share = pieces.len().div_ceil(pieces.len().div_ceil(MAX_LANES));
        for pieces in pieces.chunks(share) {
            let mut gap_of_lane = [0; MAX_LANES];
            let mut count = 0;
            for (gap, bytes) in pieces {
                let piece = &text[bytes.clone()];
                if piece.len() <= 4 * LANE_SYMBOLS && model.start_lane(piece, symbols, &mut lanes[count]) {
                    gap_of_lane[count] = *gap;
                    count += 1;
                } else {
                    answers.set(*gap, |ids| model.merge(piece, symbols, ids));
                }
            }
            model.merge_lanes(lanes, count);
            for (lane, &gap) in lanes.iter().zip(&gap_of_lane[..count]) {
                answers.set(gap, |ids| lane.append_ids(ids));
            }
        }
    }
}
