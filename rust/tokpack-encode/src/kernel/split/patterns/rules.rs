//! Rules that several patterns share.

use crate::kernel::split::bits::{After, Through, clear, has, positions, set};
use crate::kernel::split::classes::Masks;

/// Starts a piece at each character that has its last byte in `last_bytes`.
#[inline(always)]
pub(super) fn start_at_characters<Own>(masks: &[Masks<Own>], starts: &mut [u64], block: usize, last_bytes: u64) {
    starts[block] |= last_bytes & !masks[block].continuation;
    for position in positions(block, last_bytes & masks[block].continuation) {
        set(starts, first_byte(masks, position));
    }
}

/// The first byte of the character that has a byte at `position`.
#[inline(always)]
pub(super) fn first_byte<Own>(masks: &[Masks<Own>], mut position: usize) -> usize {
    while has(masks, position, |masks| masks.continuation) {
        position -= 1;
    }
    position
}

/// `[^\r\n\p{L}\p{N}]?` before a word, and the starts of ` ?[^\s\p{L}\p{N}]+`.
#[derive(Default)]
pub(super) struct WordsAndPunctuation {
    after_other: After,
    after_space: After,
    after_opener: After,
    through_opener: Through,
    after_wordy: After,
}

impl WordsAndPunctuation {
    /// `other` is the punctuation that no earlier piece has taken.
    #[inline(always)]
    pub fn starts<Own>(&mut self, here: &Masks<Own>, other: u64) -> u64 {
        let other_starts = other & !self.after_other.of(other) & !self.after_space.of(here.space);
        // A word takes one character before it, if that is a blank or starts a run of punctuation.
        let (_, after_opener) = self.through_opener.runs(self.after_opener.of(other_starts), here.continuation);
        let word_starts = here.letter & !self.after_wordy.of(here.letter | here.blank()) & !after_opener;
        other_starts | word_starts
    }
}

/// `\s*[\r\n]+|\s+(?!\S)|\s+`
#[derive(Default)]
pub(super) struct Whitespace {
    after_free: After,
    after_line: After,
    through_indent: Through,
}

impl Whitespace {
    /// Sets the bits of `starts` at which a piece of whitespace begins. `taken` is what the punctuation before it has
    /// taken, and `before_visible` the bytes that `(?!\S)` fails after.
    #[inline(always)]
    pub fn mark_starts<Own>(
        &mut self,
        masks: &[Masks<Own>],
        starts: &mut [u64],
        block: usize,
        taken: u64,
        before_visible: u64,
    ) {
        let here = &masks[block];
        let free = here.whitespace & !taken;
        let indents = here.blank() & self.after_line.of(here.newline & !taken);
        starts[block] |= free & !self.after_free.of(free) | indents;
        start_at_characters(masks, starts, block, here.blank() & before_visible);

        // An indent starts a piece only after the last line break of its whitespace.
        let (_, after_indent) = self.through_indent.runs(indents, here.blank());
        for mut position in positions(block, after_indent & here.newline) {
            while !has(masks, position - 1, |masks| masks.newline) {
                position -= 1;
            }
            clear(starts, position);
        }
    }
}

const EVERY_THIRD_BIT: u64 = 0x9249_2492_4924_9249;

/// `\p{N}` or `\p{N}{1,3}`
pub(super) struct Numbers {
    in_threes: bool,
    after_number: After,
}

impl Numbers {
    pub fn new(in_threes: bool) -> Self {
        Self { in_threes, after_number: After::default() }
    }

    /// Sets the bits of `starts` at which a piece of digits begins: at each digit, or at every third.
    #[inline(always)]
    pub fn mark_starts<Own>(&mut self, masks: &[Masks<Own>], starts: &mut [u64], block: usize) {
        let here = &masks[block];
        let next = &masks[block + 1];
        if !self.in_threes {
            starts[block] |= here.number & !here.continuation;
            return;
        }
        let run_starts = here.number & !self.after_number.of(here.number);
        starts[block] |= run_starts;
        let fourth_byte_is_number = here.number >> 3 | next.number << 61;
        for position in positions(block, run_starts & fourth_byte_is_number) {
            let wide = |low: u64, high: u64| (u128::from(high) << 64 | u128::from(low)) >> (position % 64);
            let numbers = wide(here.number, next.number) as u64;
            let run = numbers & !numbers.wrapping_add(1);
            // Most runs are short and in ASCII, where a digit is a byte.
            if run != u64::MAX && run & wide(here.continuation, next.continuation) as u64 == 0 {
                let marks = u128::from(run & EVERY_THIRD_BIT) << (position % 64);
                starts[block] |= marks as u64;
                if let Some(next_starts) = starts.get_mut(block + 1) {
                    *next_starts |= (marks >> 64) as u64;
                }
            } else {
                start_every_third_digit(masks, starts, position);
            }
        }
    }
}

fn start_every_third_digit<Own>(masks: &[Masks<Own>], starts: &mut [u64], first: usize) {
    let run = (first..).take_while(|&position| has(masks, position, |masks| masks.number));
    for position in run.filter(|&position| !has(masks, position, |masks| masks.continuation)).step_by(3) {
        set(starts, position);
    }
}

/// The length of `'s|'t|'re|'ve|'m|'ll|'d`, if one of them begins at this apostrophe.
#[inline(always)]
pub(super) fn contraction_len(text: &[u8], apostrophe: usize, any_case: bool) -> Option<usize> {
    let first = text[apostrophe + 1];
    let second = text[apostrophe + 2];
    let fold = if any_case { 0x20 } else { 0 };
    match (first | fold, second | fold) {
        (b's' | b't' | b'm' | b'd', _) => Some(2),
        (b'r' | b'v', b'e') | (b'l', b'l') => Some(3),
        // The long s folds to s.
        _ if any_case && [first, second] == *"ſ".as_bytes() => Some(3),
        _ => None,
    }
}

/// Makes a contraction a piece of its own, wherever a piece starts with one.
#[inline(always)]
pub(super) fn cut_contractions(text: &[u8], masks: &[Masks], starts: &mut [u64], any_case: bool) {
    for block in 0..starts.len() {
        for position in positions(block, starts[block] & masks[block].apostrophe) {
            if let Some(len) = contraction_len(text, position, any_case) {
                clear(starts, position + 1);
                set(starts, position + len);
            }
        }
    }
}

/// Whether `at` is between a visible character and a space.
pub(super) fn is_before_space(text: &str, at: usize) -> bool {
    text[at..].starts_with(' ') && text[..at].ends_with(is_visible)
}

/// Whether `at` is after a line feed that stands between two visible characters.
pub(super) fn is_between_lines(text: &str, at: usize) -> bool {
    text[..at].strip_suffix('\n').is_some_and(|line| line.ends_with(is_visible)) && text[at..].starts_with(is_visible)
}

fn is_visible(character: char) -> bool {
    !character.is_whitespace()
}
