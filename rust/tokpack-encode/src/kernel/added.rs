//! Finds added tokens in text: leftmost first, and the longest of those.

use std::ops::Range;

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, SpecialTokens};

/// A token that is cut out of the text before BPE sees it, as `tokenizer.json` describes one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddedToken {
    pub id: u32,
    pub content: String,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    /// It is looked for in the normalized text.
    pub normalized: bool,
    pub special: bool,
}

#[derive(Default)]
pub(crate) struct AddedTokens {
    /// With their contents as they stand in the text that is searched.
    tokens: Vec<AddedToken>,
    finder: Option<AhoCorasick>,
    /// The bytes that the tokens start with.
    first_bytes: Vec<u8>,
    /// Spaces stand for `▁` here, which is no whitespace, so no token strips them.
    keeps_spaces: bool,
}

impl AddedTokens {
    pub fn new(mut tokens: Vec<AddedToken>, keeps_spaces: bool) -> Result<Self> {
        if let Some(token) = tokens.iter().find(|token| token.single_word || token.content.is_empty()) {
            return Err(Error::new(format!("its added token {} is empty or matches only whole words", token.id)));
        }
        // Of two that are normalized alike, the lower id wins.
        tokens.sort_by_key(|token| token.id);
        let mut first_bytes: Vec<u8> = tokens.iter().map(|token| token.content.as_bytes()[0]).collect();
        first_bytes.sort_unstable();
        first_bytes.dedup();
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).start_kind(StartKind::Both);
        let finder = builder.build(tokens.iter().map(|token| &token.content)).map_err(Error::new)?;
        Ok(Self { finder: (!tokens.is_empty()).then_some(finder), tokens, first_bytes, keeps_spaces })
    }

    /// The tokens and the stretches of text between them, in order. A token's range has the blanks that it strips.
    pub fn split<'a>(
        &'a self,
        text: &'a str,
        special: SpecialTokens,
    ) -> impl Iterator<Item = (Option<u32>, Range<usize>)> + 'a {
        let (mut done, mut pending) = (0, None);
        std::iter::from_fn(move || {
            let token = pending.take().or_else(|| self.next_token(text, done, special));
            let text_end = token.as_ref().map_or(text.len(), |(_, range)| range.start);
            let (id, range) = if done < text_end {
                pending = token;
                (None, done..text_end)
            } else {
                token.map(|(id, range)| (Some(id), range))?
            };
            done = range.end;
            Some((id, range))
        })
    }

    fn next_token(&self, text: &str, from: usize, special: SpecialTokens) -> Option<(u32, Range<usize>)> {
        let is_blank = |character: char| character.is_whitespace() && !(self.keeps_spaces && character == ' ');
        let mut searched = from;
        loop {
            let found = self.find(text.as_bytes(), searched)?;
            let (token, mut range) = (&self.tokens[found.pattern()], found.range());
            searched = range.end;
            if token.special && special == SpecialTokens::Text {
                continue;
            }
            if token.lstrip {
                range.start = from + text[from..range.start].trim_end_matches(is_blank).len();
            }
            if token.rstrip {
                range.end = text.len() - text[range.end..].trim_start_matches(is_blank).len();
            }
            return Some((token.id, range));
        }
    }

    /// The finder's own skipping gives up on a first byte outside ASCII, such as one of DeepSeek's tokens has.
    fn find(&self, text: &[u8], from: usize) -> Option<aho_corasick::Match> {
        let finder = self.finder.as_ref()?;
        let [a, b, c] = match self.first_bytes[..] {
            [a] => [a, a, a],
            [a, b] => [a, b, b],
            [a, b, c] => [a, b, c],
            _ => return finder.find(Input::new(text).range(from..)),
        };
        let mut candidates = memchr::memchr3_iter(a, b, c, &text[from..]);
        candidates.find_map(|offset| finder.find(Input::new(text).range(from + offset..).anchored(Anchored::Yes)))
    }
}
