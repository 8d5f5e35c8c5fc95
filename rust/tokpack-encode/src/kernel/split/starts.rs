//! Where pieces start, from the class masks. `masks` has one empty block more than `starts`.
//!
//! Common cases are a few operations for 64 bytes. Rare ones are put right afterwards, a bit at a time.

use super::classify::Masks;

/// A mask moved one byte on, across blocks: it then marks the bytes that follow marked ones.
#[derive(Default)]
struct After(u64);

impl After {
    #[inline(always)]
    fn of(&mut self, mask: u64) -> u64 {
        mask << 1 | std::mem::replace(&mut self.0, mask >> 63)
    }
}

/// Moves marks through the runs that they begin, across blocks, by the carries of an addition.
#[derive(Default)]
struct Through(bool);

impl Through {
    /// Returns the bytes passed over and those where the marks come to rest.
    #[inline(always)]
    fn runs(&mut self, marks: u64, runs: u64) -> (u64, u64) {
        let sum;
        (sum, self.0) = runs.carrying_add(marks, self.0);
        (runs & !sum, sum & !runs)
    }
}

/// The bytes that come right before marked ones.
#[inline(always)]
fn before(mask: u64, next: u64) -> u64 {
    mask >> 1 | next << 63
}

#[inline(always)]
fn positions(block: usize, mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| block * 64 + mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}

#[inline(always)]
fn has(masks: &[Masks], position: usize, class: impl Fn(&Masks) -> u64) -> bool {
    class(&masks[position / 64]) >> (position % 64) & 1 == 1
}

#[inline(always)]
fn set(starts: &mut [u64], position: usize, start: bool) {
    starts[position / 64] = starts[position / 64] & !(1 << (position % 64)) | u64::from(start) << (position % 64);
}

/// Starts a piece at each character that has its last byte in `last_bytes`.
#[inline(always)]
fn start_at_characters(masks: &[Masks], starts: &mut [u64], block: usize, last_bytes: u64) {
    starts[block] |= last_bytes & !masks[block].continuation;
    for mut position in positions(block, last_bytes & masks[block].continuation) {
        while has(masks, position, |masks| masks.continuation) {
            position -= 1;
        }
        set(starts, position, true);
    }
}

/// ` ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
#[inline(always)]
pub(super) fn gpt2(masks: &[Masks], starts: &mut [u64], single_digits: bool) {
    let [mut letter, mut number, mut other, mut whitespace, mut space] = <[After; 5]>::default();
    // A digit that was cut out earlier is like the end of the text to the whitespace before it.
    let digits = |masks: &Masks| if single_digits { masks.number } else { 0 };
    let visible = |masks: &Masks| masks.present & !masks.whitespace & !digits(masks);
    for (block, pair) in masks.windows(2).enumerate() {
        let (here, next) = (&pair[0], &pair[1]);
        let runs = here.letter & !letter.of(here.letter)
            | here.number & !number.of(here.number)
            | here.other() & !other.of(here.other());
        starts[block] = runs & !space.of(here.space)
            | here.whitespace & !whitespace.of(here.whitespace)
            | digits(here) & !here.continuation;
        start_at_characters(masks, starts, block, here.whitespace & before(visible(here), visible(next)));
    }
}

/// `[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
#[inline(always)]
pub(super) fn llama3(masks: &[Masks], starts: &mut [u64], single_digits: bool) {
    let [mut wordy, mut number, mut other, mut space, mut opener, mut free, mut line] = <[After; 7]>::default();
    let [mut opener_tail, mut trailing, mut indent] = <[Through; 3]>::default();
    let visible = |masks: &Masks| masks.present & !masks.whitespace;
    for (block, pair) in masks.windows(2).enumerate() {
        let (here, next) = (&pair[0], &pair[1]);
        let blank = here.whitespace & !here.newline;
        let after_other = other.of(here.other());
        let other_starts = here.other() & !after_other & !space.of(here.space);
        // A word takes one character before it, if that is a blank or starts a run of "other".
        let (_, after_opener) = opener_tail.runs(opener.of(other_starts), here.continuation);
        let word_starts = here.letter & !wordy.of(here.letter | blank) & !after_opener;
        let number_starts = here.number & !number.of(here.number);

        // Line breaks right after "other" belong to its piece; the rest of the whitespace is free.
        let (taken, _) = trailing.runs(after_other & here.newline, here.newline);
        let free_whitespace = here.whitespace & !taken;
        let indents = blank & line.of(here.newline & !taken);
        starts[block] |= other_starts
            | word_starts
            | if single_digits { here.number & !here.continuation } else { number_starts }
            | free_whitespace & !free.of(free_whitespace)
            | indents;
        start_at_characters(masks, starts, block, blank & before(visible(here), visible(next)));

        // An indent starts a piece only after the last line break of its whitespace.
        let (_, after_indent) = indent.runs(indents, blank);
        for mut position in positions(block, after_indent & here.newline) {
            while !has(masks, position - 1, |masks| masks.newline) {
                position -= 1;
            }
            set(starts, position, false);
        }
        if !single_digits {
            let fourth_byte_is_number = here.number >> 3 | next.number << 61;
            for position in positions(block, number_starts & fourth_byte_is_number) {
                start_every_third_digit(masks, starts, position);
            }
        }
    }
}

fn start_every_third_digit(masks: &[Masks], starts: &mut [u64], first: usize) {
    let run = (first..).take_while(|&position| has(masks, position, |masks| masks.number));
    for position in run.filter(|&position| !has(masks, position, |masks| masks.continuation)).step_by(3) {
        set(starts, position, true);
    }
}

/// `'s|'t|'re|'ve|'m|'ll|'d`, which wins wherever a piece starts with it.
#[inline(always)]
pub(super) fn contractions(text: &[u8], masks: &[Masks], starts: &mut [u64], any_case: bool) {
    let fold = if any_case { 0x20 } else { 0 };
    for block in 0..starts.len() {
        for position in positions(block, starts[block] & masks[block].apostrophe) {
            let (first, second) = (text[position + 1], text[position + 2]);
            let len = match (first | fold, second | fold) {
                (b's' | b't' | b'm' | b'd', _) => 2,
                (b'r' | b'v', b'e') | (b'l', b'l') => 3,
                // The long s folds to s.
                _ if any_case && [first, second] == *"ſ".as_bytes() => 3,
                _ => continue,
            };
            set(starts, position + 1, false);
            set(starts, position + len, true);
        }
    }
}
