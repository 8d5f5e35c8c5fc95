//! Finds added tokens in text: leftmost first, and the longest of those.

use aho_corasick::{AhoCorasick, Input, MatchKind};

use crate::SpecialTokens;
use crate::definition::AddedToken;

pub(crate) enum Segment<'a> {
    Text(&'a str),
    Token(u32),
}

pub(super) struct AddedTokens {
    tokens: Vec<AddedToken>,
    finder: Option<AhoCorasick>,
}

impl AddedTokens {
    pub fn new<'a>(tokens: impl Iterator<Item = &'a AddedToken>) -> Option<Self> {
        let tokens: Vec<_> = tokens.cloned().collect();
        if tokens.iter().any(|token| token.single_word || token.content.is_empty()) {
            return None;
        }
        let contents = tokens.iter().map(|token| &token.content);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(contents).ok()?;
        Some(Self { finder: (!tokens.is_empty()).then_some(finder), tokens })
    }

    pub fn split(&self, text: &str, special: SpecialTokens, visit: &mut impl FnMut(Segment)) {
        let (mut done, mut searched) = (0, 0);
        while let Some(found) = self.finder.as_ref().and_then(|finder| finder.find(Input::new(text).range(searched..)))
        {
            let token = &self.tokens[found.pattern()];
            searched = found.end();
            if token.special && special == SpecialTokens::Text {
                continue;
            }
            let before = &text[done..found.start()];
            let before = if token.lstrip { before.trim_end() } else { before };
            if !before.is_empty() {
                visit(Segment::Text(before));
            }
            visit(Segment::Token(token.id));
            if token.rstrip {
                searched = text.len() - text[searched..].trim_start().len();
            }
            done = searched;
        }
        if done < text.len() {
            visit(Segment::Text(&text[done..]));
        }
    }
}
