//! NFC that looks closely only at the few characters that it could change.

use std::borrow::Cow;

use tokpack_io::simd::bit_mask;
use unicode_normalization::UnicodeNormalization;

use crate::kernel::unicode::{NFC_UNSTABLE, code_point, properties};

/// The first byte of U+0300. NFC leaves alone all characters before that one.
const FIRST_UNSTABLE_LEAD: u8 = 0xCC;

/// Nothing moves or composes across the start of a stable character. So each run of unstable ones, with the character
/// before it, is normalized on its own.
pub(super) fn compose(text: &str) -> Cow<'_, str> {
    let mut composed = String::new();
    let mut copied = 0;
    let mut checked = 0;
    while let Some(unstable) = find_unstable(text, checked) {
        let start = text.floor_char_boundary(unstable.saturating_sub(1));
        let run = text[unstable..].find(|character: char| properties(character.into()) & NFC_UNSTABLE == 0);
        checked = run.map_or(text.len(), |len| unstable + len);
        let stretch = &text[start..checked];
        if !unicode_normalization::is_nfc(stretch) {
            composed.push_str(&text[copied..start]);
            composed.extend(stretch.nfc());
            copied = checked;
        }
    }
    if copied == 0 { text.into() } else { (composed + &text[copied..]).into() }
}

fn find_unstable(text: &str, from: usize) -> Option<usize> {
    let is_unstable = |bytes: [u8; 4]| properties(code_point(bytes)) & NFC_UNSTABLE != 0;
    let mut at = from;
    while let Some(window) = text.as_bytes()[at..].first_chunk::<68>() {
        let mut leads = bit_mask(window.first_chunk()?, |byte| byte >= FIRST_UNSTABLE_LEAD);
        while leads != 0 {
            let offset = leads.trailing_zeros() as usize;
            if is_unstable(*window[offset..].first_chunk()?) {
                return Some(at + offset);
            }
            leads &= leads - 1;
        }
        at += 64;
    }
    let at = text.ceil_char_boundary(at);
    text[at..].find(|character: char| properties(character.into()) & NFC_UNSTABLE != 0).map(|offset| at + offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_equals_nfc_of_the_whole_text() {
        let mut random = fastrand::Rng::with_seed(6);
        let changing = ('\0'..=char::MAX).filter(|character| !unicode_normalization::is_nfd(&character.to_string()));
        for character in changing {
            let parts: Vec<char> = std::iter::once(character).nfd().chain([character, 'a', '中', '\u{323}']).collect();
            let lead = "x".repeat(random.usize(..70));
            let mixed = (0..random.usize(1..60)).map(|_| parts[random.usize(..parts.len())]);
            let text: String = lead.chars().chain(mixed).collect();
            assert_eq!(compose(&text), text.nfc().collect::<String>());
        }
    }
}
