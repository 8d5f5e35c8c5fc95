//! Runs a pattern on masks of character classes, without a regex.

use super::bits::{Marked, positions, set};
use super::classes::{Block, Masks};
use super::{PADDING_BYTES, SLICE_BYTES, Sink, Splitter, slices};
use crate::Result;
use crate::kernel::unicode;
use crate::kernel::vectors::{Backend, Vectors, Work};

/// A split pattern: its character classes, where its pieces start, and where a text can be cut.
pub(super) trait Pattern: Copy + Send + Sync + 'static {
    /// Its further classes.
    type Own: Copy + Default + Send + Sync;

    fn name(self) -> &'static str;

    /// The Unicode properties of a code point outside ASCII, as this pattern sees them.
    #[inline(always)]
    fn properties(self, point: u32) -> u8 {
        unicode::properties(point)
    }

    /// Gives its properties to each byte of the characters that start at `leads`, which all have `LEN` bytes.
    #[inline(always)]
    fn look_up<const LEN: usize>(self, window: &[u8; 68], leads: u64, properties: &mut [u8; 68]) {
        for start in positions(0, leads) {
            let point = unicode::code_point_of::<LEN>(*window[start..].first_chunk().expect("it starts in the block"));
            properties[start..][..LEN].fill(self.properties(point));
        }
    }

    fn classify(self, block: &Block<impl Vectors>) -> Masks<Self::Own>;

    /// Sets a bit in `starts` for the first byte of each piece. `masks` has one empty block more than `starts`.
    fn mark_starts(self, text: &[u8], masks: &mut [Masks<Self::Own>], starts: &mut [u64]);

    /// Whether the pieces on either side of `at` are the same without the other side.
    fn is_safe_cut(self, text: &str, at: usize) -> bool;
}

pub(super) struct MaskedSplitter<P: Pattern> {
    pattern: P,
    backend: Backend,
    masks: Vec<Masks<P::Own>>,
    marked: Marked,
}

impl<P: Pattern> MaskedSplitter<P> {
    pub fn boxed(pattern: P, backend: Backend) -> Box<dyn Splitter> {
        Box::new(Self { pattern, backend, masks: Vec::new(), marked: Marked::default() })
    }

    #[inline(always)]
    fn classify(&mut self, vectors: impl Vectors, len: usize) {
        let text = &self.marked.padded;
        let blocks = text.as_chunks::<64>().0;
        self.masks.clear();
        self.masks.resize(blocks.len() + 1, Masks::default());
        // A character that ends in the next block leaves its properties in the last four bytes.
        let mut properties = [0; 68];
        for (block, (masks, bytes)) in self.masks.iter_mut().zip(blocks).enumerate() {
            let non_ascii = vectors.has_any(bytes, 0x80);
            if non_ascii != 0 {
                properties.copy_within(64.., 0);
                let window = text[block * 64..].first_chunk().expect("the text is padded");
                // A block is mostly in one script, so a loop for each length is seldom run in vain.
                self.pattern.look_up::<2>(window, vectors.within(bytes, 0xC0, 0xDF), &mut properties);
                self.pattern.look_up::<3>(window, vectors.within(bytes, 0xE0, 0xEF), &mut properties);
                self.pattern.look_up::<4>(window, vectors.within(bytes, 0xF0, 0xFF), &mut properties);
            }
            let present = if block == len / 64 { (1 << (len % 64)) - 1 } else { u64::MAX };
            let properties = properties.first_chunk().expect("it is longer");
            *masks = self.pattern.classify(&Block { vectors, bytes, properties, present, non_ascii });
        }
    }
}

/// Finds the bounds in the text that the splitter has loaded.
struct FindBounds<'a, P: Pattern> {
    splitter: &'a mut MaskedSplitter<P>,
    len: usize,
}

impl<P: Pattern> Work for FindBounds<'_, P> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        self.splitter.classify(vectors, self.len);
        let MaskedSplitter { pattern, masks, marked, .. } = self.splitter;
        pattern.mark_starts(&marked.padded, masks, &mut marked.starts);
        set(&mut marked.starts, self.len);
        marked.list_bounds(vectors);
    }
}

impl<P: Pattern> Splitter for MaskedSplitter<P> {
    fn name(&self) -> &'static str {
        self.pattern.name()
    }

    fn fork(&self) -> Box<dyn Splitter> {
        Self::boxed(self.pattern, self.backend)
    }

    fn safe_cut(&self, text: &str, from: usize) -> Option<usize> {
        safe_cut(self.pattern, text, from)
    }

    fn split(&mut self, text: &str, sink: &mut Sink) -> Result<()> {
        // Such as the line feed between two turns of a chat.
        if let [byte] = text.as_bytes() {
            sink(&[*byte; 1 + PADDING_BYTES], &[0, 1]);
            return Ok(());
        }
        let pattern = self.pattern;
        let backend = self.backend;
        for slice in slices(text, SLICE_BYTES, |text, from| safe_cut(pattern, text, from)) {
            self.marked.load(slice)?;
            backend.run(FindBounds { splitter: self, len: slice.len() });
            if self.marked.is_oversized() {
                self.masks = Vec::new();
            }
            sink(&self.marked.padded, self.marked.bounds());
            if self.marked.is_oversized() {
                self.marked = Marked::default();
            }
        }
        Ok(())
    }
}

/// Only the places before a space and after a line feed are tried.
fn safe_cut(pattern: impl Pattern, text: &str, from: usize) -> Option<usize> {
    let bytes = text.as_bytes();
    let blanks = memchr::memchr2_iter(b' ', b'\n', &bytes[from..]).map(|offset| from + offset);
    blanks.map(|at| if bytes[at] == b'\n' { at + 1 } else { at }).find(|&at| pattern.is_safe_cut(text, at))
}
