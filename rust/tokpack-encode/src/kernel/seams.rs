//! Finds boundaries between characters that no merge can cross.
//!
//! A run of Chinese is one long piece that never comes again. Cut at such boundaries, it becomes a
//! few short parts, which do come again and which merge to the same ids.

const FILTER_BITS: u32 = 19;

/// Which neighbours some merge joins. It may claim too many, never too few.
pub(super) struct Seams {
    filter: Box<[u64; 1 << (FILTER_BITS - 6)]>,
}

impl Default for Seams {
    fn default() -> Self {
        Self { filter: Box::new([0; _]) }
    }
}

impl Seams {
    /// Notes a merge. A side that lacks part of its character is known by its one touching byte.
    pub fn insert(&mut self, left: &[u8], right: &[u8]) {
        if is_continuation(right[0]) {
            return;
        }
        let before = match left.iter().rposition(|&byte| !is_continuation(byte)) {
            Some(start) => &left[start..],
            None => &left[left.len() - 1..],
        };
        let after = right.get(..char_len(right[0])).unwrap_or(&right[..1]);
        let bit = filter_bit(key(before), key(after));
        self.filter[bit / 64] |= 1 << (bit % 64);
    }

    /// The length of the first part of `piece`, which is valid UTF-8 and not empty.
    #[inline]
    pub fn first_part(&self, piece: &[u8]) -> usize {
        let mut end = char_len(piece[0]);
        let mut before = key(&piece[..end]);
        while let Some(&lead) = piece.get(end) {
            let next = end + char_len(lead);
            let (after, last) = (key(&piece[end..next]), u32::from(piece[end - 1]));
            let lead = u32::from(lead);
            if !(self.has(before, after) | self.has(before, lead) | self.has(last, after) | self.has(last, lead)) {
                break;
            }
            (before, end) = (after, next);
        }
        end
    }

    #[inline(always)]
    fn has(&self, before: u32, after: u32) -> bool {
        let bit = filter_bit(before, after);
        self.filter[bit / 64] >> (bit % 64) & 1 != 0
    }
}

#[inline(always)]
fn filter_bit(before: u32, after: u32) -> usize {
    ((u64::from(before) << 32 | u64::from(after)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - FILTER_BITS)) as usize
}

#[inline(always)]
fn key(character: &[u8]) -> u32 {
    character.iter().fold(0, |key, &byte| key << 8 | u32::from(byte))
}

fn is_continuation(byte: u8) -> bool {
    byte & 0xC0 == 0x80
}

#[inline(always)]
fn char_len(lead: u8) -> usize {
    (lead.leading_ones() as usize).max(1)
}
