//! Finds the places of tokens in their text, where the kernel has not followed them itself.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;

use crate::formats::{Definition, json_text};
use crate::library::{Library, without_panic};
use crate::{AddedToken, Error, FileBytes, Result};

/// Lays the tokens' bytes along the text. It fails where a normalizer, or a token that swallows spaces, changed it.
pub(crate) fn guess(library: &Library, text: &str, ids: &[u32], mut visit: impl FnMut(Range<usize>)) -> Option<()> {
    let text = text.as_bytes();
    let mut at = 0;
    let mut may_add_space = true;
    for &id in ids {
        let (mut bytes, is_added) = library.token_bytes(id);
        if !text[at..].starts_with(bytes) {
            // Some tokenizers put a space before each stretch of text.
            bytes = bytes.strip_prefix(b" ").filter(|rest| may_add_space && text[at..].starts_with(rest))?;
        }
        visit(at..at + bytes.len().max(1));
        at += bytes.len();
        may_add_space = is_added;
    }
    (at == text.len()).then_some(())
}

/// The last resort: `tokenizers` 0.23, which tracks offsets through every step, and is far slower.
#[derive(Default)]
pub(crate) struct Offsets {
    /// A `tokenizer.json`, and the changes that its config makes. Other formats have no last resort.
    source: Option<(FileBytes, Vec<AddedToken>)>,
    exact: OnceLock<Result<Exact>>,
}

struct Exact {
    tokenizer: tokenizers_legacy::Tokenizer,
    /// The added tokens whose offsets have the blanks around them.
    stripping: HashSet<u32>,
}

impl Offsets {
    pub fn new(json: FileBytes, amendments: Vec<AddedToken>) -> Self {
        Self { source: Some((json, amendments)), exact: OnceLock::new() }
    }

    /// Shows `visit` the place of each of `ids`, which are all the tokens of `text`.
    pub fn look_up(&self, text: &str, ids: &[u32], mut visit: impl FnMut(Range<usize>)) -> Result<()> {
        let exact = self.exact.get_or_init(|| self.load()).as_ref().map_err(Error::new)?;
        let encoding = without_panic(|| exact.tokenizer.encode(text, false).map_err(Error::new))?;
        if encoding.get_ids() != ids {
            return Err(unknown("tokenizers 0.23 and 1.x split it differently"));
        }
        for (id, &(start, end)) in ids.iter().zip(encoding.get_offsets()) {
            match text.get(start..end).filter(|found| exact.stripping.contains(id) && !found.trim().is_empty()) {
                Some(found) => visit(end - found.trim_start().len()..start + found.trim_end().len()),
                None => visit(start..end),
            }
        }
        Ok(())
    }

    fn load(&self) -> Result<Exact> {
        let (file, amendments) =
            self.source.as_ref().ok_or(unknown("some of its characters are joined or left out"))?;
        let json = json_text((**file).as_ref())?;
        let mut definition = Definition::parse(json)?;
        definition.amend(amendments);
        let stripping = definition.added_tokens.iter().filter(|token| token.lstrip || token.rstrip);
        Ok(Exact {
            tokenizer: definition.for_library(json)?.to_string().parse().map_err(Error::new)?,
            stripping: stripping.map(|token| token.id).collect(),
        })
    }
}

fn unknown(cause: &str) -> Error {
    Error::new(format!("the places of its tokens are unknown, as {cause}"))
}
