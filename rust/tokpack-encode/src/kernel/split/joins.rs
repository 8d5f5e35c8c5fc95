//! Splits text for SentencePiece, between any two characters that no merge joins.
//!
//! SentencePiece merges a whole text as one piece. But where no merge has a left side that ends in one byte and a right
//! side that starts with the next, no token can span the two, and each side gives the same ids alone.

use std::sync::Arc;

use super::bits::{Marked, bit, set};
use super::{SLICE_BYTES, Sink, Splitter, slices};
use crate::Result;
use crate::kernel::unicode::is_continuation;
use crate::kernel::vectors::{Backend, Vectors, Work};

/// Which neighbouring bytes a token may span.
pub(crate) struct Joins {
    /// 1 for each pair of bytes that can be cut apart.
    is_cut: Box<[u8; 1 << 16]>,
}

fn index(first: u8, second: u8) -> usize {
    u16::from_le_bytes([first, second]).into()
}

impl Joins {
    /// `merges` has the last byte of each left side and the first of its right side.
    /// With `cut_before_spaces`, every space starts a piece whatever the merges say.
    pub fn new(merges: impl Iterator<Item = (u8, u8)>, cut_before_spaces: bool) -> Self {
        let mut is_cut = Box::new([1; 1 << 16]);
        for second in (0..=255).filter(|&byte| is_continuation(byte)) {
            is_cut[index(0, second)..=index(255, second)].fill(0);
        }
        for (first, second) in merges.filter(|&(_, second)| !cut_before_spaces || second != b' ') {
            is_cut[index(first, second)] = 0;
        }
        Self { is_cut }
    }

    pub fn into_splitter(self) -> Box<dyn Splitter> {
        self.into_splitter_on(Backend::best())
    }

    pub(super) fn into_splitter_on(self, backend: Backend) -> Box<dyn Splitter> {
        Box::new(JoinSplitter { joins: self.into(), backend, marked: Marked::default() })
    }

    fn next_cut(&self, text: &str, from: usize) -> Option<usize> {
        let bytes = text.as_bytes();
        (from..bytes.len()).find(|&at| self.is_cut[index(bytes[at - 1], bytes[at])] != 0)
    }
}

struct JoinSplitter {
    joins: Arc<Joins>,
    backend: Backend,
    marked: Marked,
}

/// Finds the bounds in the text that `marked` has loaded.
struct FindBounds<'a> {
    joins: &'a Joins,
    marked: &'a mut Marked,
    len: usize,
}

impl Work for FindBounds<'_> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        let Marked { padded, starts, .. } = self.marked;
        // The start of the text is like a cut after the block before it.
        let mut carry = 1;
        for (block, word) in starts.iter_mut().enumerate() {
            let bytes: &[u8; 65] = padded[block * 64..].first_chunk().expect("the text is padded");
            let mut is_cut_after = [0; 64];
            for (at, is_cut) in is_cut_after.iter_mut().enumerate() {
                *is_cut = self.joins.is_cut[index(bytes[at], bytes[at + 1])];
            }
            let ends = vectors.has_any(&is_cut_after, 1);
            *word = ends << 1 | carry;
            carry = ends >> 63;
        }
        starts[self.len / 64] &= bit(self.len) - 1;
        set(starts, self.len);
        self.marked.list_bounds(vectors);
    }
}

impl Splitter for JoinSplitter {
    fn name(&self) -> &'static str {
        "the SentencePiece splitter"
    }

    fn fork(&self) -> Box<dyn Splitter> {
        Box::new(Self { joins: self.joins.clone(), backend: self.backend, marked: Marked::default() })
    }

    fn safe_cut(&self, text: &str, from: usize) -> Option<usize> {
        self.joins.next_cut(text, from)
    }

    fn split(&mut self, text: &str, sink: &mut Sink) -> Result<()> {
        let Self { joins, backend, marked } = self;
        for slice in slices(text, SLICE_BYTES, |text, from| joins.next_cut(text, from)) {
            marked.load(slice)?;
            backend.run(FindBounds { joins, marked, len: slice.len() });
            sink(&marked.padded, marked.bounds());
            if marked.is_oversized() {
                *marked = Marked::default();
            }
        }
        Ok(())
    }
}
