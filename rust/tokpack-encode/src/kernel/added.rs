//! Finds added tokens in text: leftmost first, and the longest of those.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, Anchored, Input, Match, MatchKind, StartKind};
use serde::{Deserialize, Serialize};

use super::spelling::METASPACE;
use crate::{Error, Result};

/// The indices of the two tokens that were found last. A chat repeats its markers, and comparing beats searching.
type Recent = [Option<usize>; 2];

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
    /// For each token, whether a longer one begins with it.
    is_a_prefix: Vec<bool>,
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
        let contents: BTreeSet<&str> = tokens.iter().map(|token| token.content.as_str()).collect();
        let is_a_prefix = |token: &AddedToken| {
            let next = contents.range(token.content.as_str()..).nth(1);
            next.is_some_and(|next| next.starts_with(&token.content))
        };
        let is_a_prefix = tokens.iter().map(is_a_prefix).collect();
        Ok(Self { finder: (!tokens.is_empty()).then_some(finder), tokens, is_a_prefix, first_bytes, keeps_spaces })
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// A token's content as it is looked for, spelled as in a file.
    pub fn spelling(&self, id: u32) -> Option<String> {
        let content = &self.tokens[self.tokens.binary_search_by_key(&id, |token| token.id).ok()?].content;
        Some(if self.keeps_spaces { content.replace(' ', METASPACE) } else { content.clone() })
    }

    /// The tokens and the stretches of text between them, in order. The blanks that a token strips are in neither.
    /// A token that `is_plain` in its place stays text.
    pub fn split<'a>(
        &'a self,
        text: &'a str,
        is_plain: impl Fn(&AddedToken, &Range<usize>) -> bool + 'a,
    ) -> impl Iterator<Item = (Option<u32>, Range<usize>)> + 'a {
        let is_blank = |character: char| character.is_whitespace() && !(self.keeps_spaces && character == ' ');
        let mut done = 0;
        let mut token_after_text = None;
        let mut recent = Recent::default();
        std::iter::from_fn(move || {
            if token_after_text.is_some() || done == text.len() {
                return token_after_text.take();
            }
            let start = done;
            let Some((token, range)) = self.next_token(text, start, &is_plain, &mut recent) else {
                done = text.len();
                return Some((None, start..done));
            };
            let before = &text[start..range.start];
            let after = &text[range.end..];
            let before = if token.lstrip { before.trim_end_matches(is_blank) } else { before };
            let after = if token.rstrip { after.trim_start_matches(is_blank) } else { after };
            done = text.len() - after.len();
            token_after_text = Some((Some(token.id), range));
            if before.is_empty() { token_after_text.take() } else { Some((None, start..start + before.len())) }
        })
    }

    #[inline]
    fn next_token(
        &self,
        text: &str,
        mut from: usize,
        is_plain: impl Fn(&AddedToken, &Range<usize>) -> bool,
        recent: &mut Recent,
    ) -> Option<(&AddedToken, Range<usize>)> {
        loop {
            let found = self.find(text.as_bytes(), from, recent)?;
            let token = &self.tokens[found.pattern()];
            if !is_plain(token, &found.range()) {
                return Some((token, found.range()));
            }
            from = found.end();
        }
    }

    /// The finder's own skipping gives up on a first byte outside ASCII, such as one of DeepSeek's tokens has.
    #[inline]
    fn find(&self, text: &[u8], from: usize, recent: &mut Recent) -> Option<Match> {
        let finder = self.finder.as_ref()?;
        let match_at = |offset| self.match_at(text, from + offset, recent);
        let [a, b, c] = match self.first_bytes[..] {
            [a] => return memchr::memchr_iter(a, &text[from..]).find_map(match_at),
            [a, b] => [a, b, b],
            [a, b, c] => [a, b, c],
            _ => return finder.find(Input::new(text).range(from..)),
        };
        memchr::memchr3_iter(a, b, c, &text[from..]).find_map(match_at)
    }

    /// The longest token that begins at `start`.
    #[inline]
    fn match_at(&self, text: &[u8], start: usize, recent: &mut Recent) -> Option<Match> {
        for &index in recent.iter().flatten() {
            let content = self.tokens[index].content.as_bytes();
            if text[start..].starts_with(content) {
                return Some(Match::must(index, start..start + content.len()));
            }
        }
        let found = self.finder.as_ref()?.find(Input::new(text).range(start..).anchored(Anchored::Yes))?;
        if !self.is_a_prefix[found.pattern()] {
            *recent = [Some(found.pattern().as_usize()), recent[0]];
        }
        Some(found)
    }
}
