//! Finds the pieces of the split patterns without running a regex.
//!
//! `classify` gives every byte its character's class, as one bit in each of a few 64-bit masks.
//! `starts` combines neighbouring bits into the positions where a piece begins.

mod classify;
mod starts;
#[cfg(test)]
mod tests;

pub use self::classify::bit_mask;
use self::classify::{Backend, Masks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pattern {
    Gpt2,
    /// GPT-2's, after every digit has been cut out on its own (SmolLM2, StarCoder).
    Gpt2Digits,
    Llama3,
    /// Llama 3's, with one digit to a piece instead of three.
    Qwen,
}

#[derive(Default)]
pub(super) struct Splitter {
    backend: Backend,
    padded: Vec<u8>,
    masks: Vec<Masks>,
    starts: Vec<u64>,
    bounds: Vec<u32>,
}

impl Splitter {
    /// Returns the text with at least 16 bytes of padding, and the bounds of its pieces from 0 to its length.
    #[allow(unsafe_code)]
    pub fn split(&mut self, text: &str, pattern: Pattern) -> (&[u8], &[u32]) {
        let count = match self.backend {
            Backend::Portable => self.split_with(text, pattern, classify::ascii_portable),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: this backend is only chosen where the processor has these features.
            Backend::Avx2 => unsafe { self.split_avx2(text, pattern) },
        };
        (&self.padded, &self.bounds[..count])
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
    fn split_avx2(&mut self, text: &str, pattern: Pattern) -> usize {
        self.split_with(text, pattern, |block| classify::ascii_avx2(block))
    }

    #[inline(always)]
    fn split_with(&mut self, text: &str, pattern: Pattern, classify_ascii: impl Fn(&[u8; 64]) -> Masks) -> usize {
        assert!(text.len() < u32::MAX as usize, "a stretch of text without spaces exceeds 4 GiB");
        // The end of the text has a bit too, as the last bound.
        let blocks = text.len() / 64 + 1;
        self.padded.clear();
        self.padded.extend_from_slice(text.as_bytes());
        self.padded.resize(blocks * 64 + 16, 0);
        self.masks.clear();
        self.masks.resize(blocks + 1, Masks::default());
        for (masks, block) in self.masks.iter_mut().zip(self.padded.as_chunks().0) {
            *masks = classify_ascii(block);
        }
        self.masks[blocks - 1].present = (1 << (text.len() % 64)) - 1;
        classify::beyond_ascii(&self.padded, &mut self.masks, pattern == Pattern::Gpt2Digits);

        self.starts.clear();
        self.starts.resize(blocks, 0);
        match pattern {
            Pattern::Gpt2 | Pattern::Gpt2Digits => {
                starts::gpt2(&self.masks, &mut self.starts, pattern == Pattern::Gpt2Digits)
            }
            Pattern::Llama3 | Pattern::Qwen => starts::llama3(&self.masks, &mut self.starts, pattern == Pattern::Qwen),
        }
        starts::contractions(
            &self.padded,
            &self.masks,
            &mut self.starts,
            matches!(pattern, Pattern::Llama3 | Pattern::Qwen),
        );
        self.starts[blocks - 1] |= 1 << (text.len() % 64);

        if self.bounds.len() < blocks * 64 + 64 {
            self.bounds.resize(blocks * 64 + 64, 0);
        }
        let mut count = 0;
        for (&word, base) in self.starts.iter().zip((0..).step_by(64)) {
            count += write_positions(word, base, self.bounds[count..].first_chunk_mut().expect("sized above"));
        }
        count
    }
}

/// Writes the positions of the set bits, and junk after them: fixed rounds spare a mispredicted branch.
#[inline(always)]
fn write_positions(mut word: u64, base: u32, positions: &mut [u32; 64]) -> usize {
    let count = word.count_ones() as usize;
    let mut write = |positions: &mut [u32]| {
        for position in positions {
            *position = base + word.trailing_zeros();
            word &= word.wrapping_sub(1);
        }
    };
    write(&mut positions[..24]);
    if count > 24 {
        write(&mut positions[24..40]);
        if count > 40 {
            write(&mut positions[40..]);
        }
    }
    count
}

/// Cuts `text` into slices of about `size` bytes, only where every pattern would cut it and neither
/// side's pieces depend on the other: before a space that follows a visible character, or after a
/// line feed between two of them.
pub(crate) fn slices(mut text: &str, size: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let visible = |character: Option<char>| character.is_some_and(|character| !character.is_whitespace());
        let blanks = memchr::memchr2_iter(b' ', b'\n', text.as_bytes().get(size..).unwrap_or_default());
        let cut = blanks.map(|offset| size + offset).find_map(|at| match text.as_bytes()[at] {
            _ if !visible(text[..at].chars().next_back()) => None,
            b' ' => Some(at),
            _ => visible(text[at + 1..].chars().next()).then_some(at + 1),
        });
        let slice;
        (slice, text) = text.split_at(cut.unwrap_or(text.len()));
        (!slice.is_empty()).then_some(slice)
    })
}
