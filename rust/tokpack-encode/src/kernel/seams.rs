//! Finds boundaries between characters that no merge can cross.
//!
//! A run of Chinese is one long piece that never comes again. Cut at such boundaries, it becomes a
//! few short parts, which do come again and which merge to the same ids.

use std::ops::Range;

use super::unicode::{char_len, is_continuation};

/// Which neighbours some merge joins. It may claim too many, never too few.
#[derive(Default)]
pub(super) struct Seams {
    /// Pairs of whole characters.
    characters: Filter<20>,
    /// Pairs of which a side lacks part of its character, and is known by its one touching byte.
    fragments: Option<Filter<17>>,
}

impl Seams {
    /// Notes a merge.
    pub fn insert(&mut self, left: &[u8], right: &[u8]) {
        if is_continuation(right[0]) {
            return;
        }
        let before = left.iter().rposition(|&byte| !is_continuation(byte)).map(|start| key(&left[start..]));
        let after = right.get(..char_len(right[0])).map(key);
        if let (Some(before), Some(after)) = (before, after) {
            return self.characters.insert(before, after);
        }
        let last = left[left.len() - 1].into();
        let lead = right[0].into();
        self.fragments.get_or_insert_default().insert(before.unwrap_or(last), after.unwrap_or(lead));
    }

    /// Writes the ends of the next parts of `text[piece]`, as many as fit, and returns how many there are.
    /// The piece is valid UTF-8 and not empty, and at least four bytes follow it.
    #[inline(always)]
    pub fn part_ends(&self, text: &[u8], piece: Range<usize>, ends: &mut [u32]) -> usize {
        let character_at = |at: usize| {
            let len = char_len(text[at]);
            (u32::from_be_bytes(*text[at..].first_chunk().expect("padded")) >> (32 - 8 * len), len)
        };
        let (mut before, len) = character_at(piece.start);
        let mut at = piece.start + len;
        let mut count = 0;
        // No branch depends on the filters, so that their reads overlap.
        while at < piece.end {
            let (after, len) = character_at(at);
            let last = before & 0xFF;
            let lead = u32::from(text[at]);
            let joins_fragment =
                |filter: &Filter<_>| filter.has(before, lead) | filter.has(last, after) | filter.has(last, lead);
            let is_joined = self.characters.has(before, after) | self.fragments.as_ref().is_some_and(joins_fragment);
            ends[count] = at as u32;
            count += usize::from(!is_joined);
            if count == ends.len() {
                return count;
            }
            before = after;
            at += len;
        }
        ends[count] = piece.end as u32;
        count + 1
    }
}

/// A set of pairs, as one of 2^BITS bits for each.
struct Filter<const BITS: u32>(Box<[u64]>);

impl<const BITS: u32> Default for Filter<BITS> {
    fn default() -> Self {
        Self(vec![0; 1 << (BITS - 6)].into())
    }
}

impl<const BITS: u32> Filter<BITS> {
    fn insert(&mut self, before: u32, after: u32) {
        let bit = Self::bit(before, after);
        self.0[bit / 64] |= 1 << (bit % 64);
    }

    /// Whether some BPE merge may join these two neighbouring characters, so that text must not be cut between them.
    #[inline(always)]
    fn has(&self, before: u32, after: u32) -> bool {
        let bit = Self::bit(before, after);
        self.0[bit / 64] >> (bit % 64) & 1 != 0
    }

    #[inline(always)]
    fn bit(before: u32, after: u32) -> usize {
        ((u64::from(before) << 32 | u64::from(after)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - BITS)) as usize
    }
}

#[inline(always)]
fn key(character: &[u8]) -> u32 {
    character.iter().fold(0, |key, &byte| key << 8 | u32::from(byte))
}
