//! Operations on masks that run on from block to block.

use crate::Result;
use crate::kernel::vectors::Vectors;

/// A mask moved one byte on: it then marks the bytes that follow marked ones. Call it once for each block.
#[derive(Default)]
pub(super) struct After(u64);

impl After {
    #[inline(always)]
    pub fn of(&mut self, mask: u64) -> u64 {
        mask << 1 | std::mem::replace(&mut self.0, mask >> 63)
    }
}

/// Moves marks through the runs that they begin, by the carries of an addition. Call it once for each block.
#[derive(Default)]
pub(super) struct Through(bool);

impl Through {
    /// Returns the bytes passed over and those where the marks come to rest.
    #[inline(always)]
    pub fn runs(&mut self, marks: u64, runs: u64) -> (u64, u64) {
        let sum;
        (sum, self.0) = runs.carrying_add(marks, self.0);
        // A second mark in a run meets the carry of the first, and leaves its bit set.
        (runs & (!sum | marks), sum & !runs)
    }
}

/// The bytes that come right before marked ones.
#[inline(always)]
pub(super) fn before(mask: u64, next: u64) -> u64 {
    mask >> 1 | next << 63
}

/// The positions in the text of a block's marked bytes.
#[inline(always)]
pub(super) fn positions(block: usize, mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| block * 64 + mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}

/// A position's bit within its block.
#[inline(always)]
pub(super) fn bit(position: usize) -> u64 {
    1 << (position % 64)
}

/// Whether the byte at `position` is in a class.
#[inline(always)]
pub(super) fn has<M>(masks: &[M], position: usize, class: impl Fn(&M) -> u64) -> bool {
    class(&masks[position / 64]) & bit(position) != 0
}

#[inline(always)]
pub(super) fn set(starts: &mut [u64], position: usize) {
    starts[position / 64] |= bit(position);
}

#[inline(always)]
pub(super) fn clear(starts: &mut [u64], position: usize) {
    starts[position / 64] &= !bit(position);
}

/// The buffers of a splitter that marks the starts of pieces with bits.
#[derive(Default)]
pub(super) struct Marked {
    /// The text, with zeros to the end of its last block and beyond.
    pub padded: Vec<u8>,
    /// A word for each block. The end of the text has a bit too, as the last bound.
    pub starts: Vec<u64>,
    bounds: Vec<u32>,
    bound_count: usize,
}

impl Marked {
    /// Takes a new text, in which no start is marked yet.
    pub fn load(&mut self, text: &str) -> Result<()> {
        super::check_length(text)?;
        let blocks = text.len() / 64 + 1;
        self.padded.clear();
        self.padded.reserve(blocks * 64 + super::PADDING_BYTES);
        self.padded.extend_from_slice(text.as_bytes());
        self.padded.resize(blocks * 64 + super::PADDING_BYTES, 0);
        self.starts.clear();
        self.starts.resize(blocks, 0);
        Ok(())
    }

    /// Turns the marks into a list of positions.
    #[inline(always)]
    pub fn list_bounds(&mut self, vectors: impl Vectors) {
        let mut count = 0;
        for (&word, base) in self.starts.iter().zip((0..).step_by(64)) {
            if self.bounds.len() < count + 64 {
                self.bounds.resize(count + 1024, 0);
            }
            count += write_positions(vectors, word, base, self.bounds[count..].first_chunk_mut().expect("sized above"));
        }
        self.bound_count = count;
    }

    pub fn bounds(&self) -> &[u32] {
        &self.bounds[..self.bound_count]
    }

    /// Whether the buffers have grown for a huge slice, and should be let go.
    pub fn is_oversized(&self) -> bool {
        self.padded.capacity() > 1 << 20
    }
}

/// Writes the positions of the set bits, and junk after them: fixed rounds spare a mispredicted branch.
#[inline(always)]
fn write_positions(vectors: impl Vectors, word: u64, base: u32, positions: &mut [u32; 64]) -> usize {
    let mut count = 0;
    for (index, byte) in word.to_le_bytes().into_iter().enumerate() {
        let eight = vectors.bit_positions(byte, base + 8 * index as u32);
        positions[count..][..8].copy_from_slice(&eight);
        count += byte.count_ones() as usize;
    }
    count
}
