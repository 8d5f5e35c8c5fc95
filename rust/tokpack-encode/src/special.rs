//! Control strings within a text, such as `<|endoftext|>`: finding them, and choosing which stay plain text.

use std::cell::Cell;

use aho_corasick::AhoCorasick;

use crate::library::{Library, SpecialTokens};
use crate::{AddedToken, Error, Result, Tokenizer};

/// Finds the spellings of a tokenizer's special tokens.
pub struct ControlStrings(AhoCorasick);

impl ControlStrings {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let special = tokenizer.added_tokens().iter().filter(|token| token.special && !token.content.trim().is_empty());
        AhoCorasick::new(special.map(|token| &token.content)).map(Self).map_err(Error::new)
    }

    pub fn first_in<'t>(&self, text: &'t str) -> Option<&'t str> {
        self.0.find(text).map(|found| &text[found.range()])
    }
}

/// The added tokens that stay plain text in one text.
pub(crate) struct PlainTokens<'a> {
    special: SpecialTokens,
    strays: &'a [u32],
    pub strays_met: Cell<u64>,
}

impl<'a> PlainTokens<'a> {
    pub fn new(special: SpecialTokens, strays: &'a [u32]) -> Self {
        Self { special, strays, strays_met: Cell::new(0) }
    }

    /// Whether a token that was found in the text stays plain. It counts the strays.
    pub fn contains(&self, token: &AddedToken) -> bool {
        let is_stray = self.strays.contains(&token.id);
        self.strays_met.update(|count| count + u64::from(is_stray));
        is_stray || token.special && self.special == SpecialTokens::Text
    }

    /// Appends a text's ids. The libraries match all special tokens or none, so a text with a stray has none matched.
    pub fn encode_with(&self, library: &Library, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let first = ids.len();
        library.encode(text, self.special, ids)?;
        self.strays_met.set(ids[first..].iter().filter(|id| self.strays.contains(id)).count() as u64);
        if self.strays_met.get() > 0 {
            ids.truncate(first);
            library.encode(text, SpecialTokens::Text, ids)?;
        }
        Ok(())
    }
}
