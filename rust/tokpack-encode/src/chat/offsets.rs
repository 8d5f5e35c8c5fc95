//! Turns stretches of a text into a mask over its tokens. A token is trained if it overlaps a stretch.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::tokenizer::Engine;
use crate::{Error, Result, Tokenizer};

pub struct Offsets {
    tokenizer: Arc<Tokenizer>,
    json: Vec<u8>,
    exact: OnceLock<std::result::Result<tokenizers_legacy::Tokenizer, String>>,
}

impl Offsets {
    /// `json` is the file that the tokenizer was loaded from.
    pub fn new(tokenizer: Arc<Tokenizer>, json: Vec<u8>) -> Self {
        Self { tokenizer, json, exact: OnceLock::new() }
    }

    /// Appends a byte for each of `ids`, which are all the tokens of `text`. `trained` must be in order.
    pub fn mask(&self, text: &str, ids: &[u32], trained: &[Range<usize>], mask: &mut Vec<u8>) -> Result<()> {
        let first = mask.len();
        if self.derive(text, ids, marker(trained, mask)).is_none() {
            mask.truncate(first);
            self.look_up(text, ids, marker(trained, mask))?;
        }
        Ok(())
    }

    /// Lays the tokens' bytes along the text. It fails where a normalizer, or a token that swallows spaces, changed it.
    fn derive(&self, text: &str, ids: &[u32], mut visit: impl FnMut(Range<usize>)) -> Option<()> {
        let library = match &self.tokenizer.engine {
            Engine::Kernel(kernel) => return kernel.lay_out(text, ids, visit),
            Engine::Library(library) => library,
        };
        let (text, mut at, mut may_add_space) = (text.as_bytes(), 0, true);
        for &id in ids {
            let (mut bytes, is_added) = library.token_bytes(id);
            if !text[at..].starts_with(bytes) {
                // Some tokenizers put a space before each stretch of text.
                bytes = bytes.strip_prefix(b" ").filter(|rest| may_add_space && text[at..].starts_with(rest))?;
            }
            visit(at..at + bytes.len().max(1));
            (at, may_add_space) = (at + bytes.len(), is_added);
        }
        (at == text.len()).then_some(())
    }

    /// Asks `tokenizers` 0.23, which tracks offsets through every step, and is far slower.
    fn look_up(&self, text: &str, ids: &[u32], mut visit: impl FnMut(Range<usize>)) -> Result<()> {
        let exact = self.exact.get_or_init(|| {
            let mut file: serde_json::Value = serde_json::from_slice(&self.json).map_err(|error| error.to_string())?;
            // The post-processor would trim spaces off the offsets.
            ["post_processor", "truncation", "padding"]
                .into_iter()
                .for_each(|part| file[part] = serde_json::Value::Null);
            file.to_string().parse().map_err(|error: tokenizers_legacy::Error| error.to_string())
        });
        let encoding = exact.as_ref().map_err(Error::new)?.encode(text, false).map_err(Error::new)?;
        if encoding.get_ids() != ids {
            return Err(Error::new(
                "the places of its tokens are unknown, as tokenizers 0.23 and 1.x split it differently",
            ));
        }
        encoding.get_offsets().iter().for_each(|&(start, end)| visit(start..end));
        Ok(())
    }
}

fn marker<'a>(mut trained: &'a [Range<usize>], mask: &'a mut Vec<u8>) -> impl FnMut(Range<usize>) + 'a {
    move |token| {
        while let [passed, later @ ..] = trained
            && passed.end <= token.start
        {
            trained = later;
        }
        mask.push(u8::from(trained.first().is_some_and(|span| span.start < token.end)));
    }
}
