//! A tokenizer with the options for records: all that decides which documents an input gives.

use std::sync::Arc;

use serde::Deserialize;
use tokpack_encode::Tokenizer;
use tokpack_encode::chat::OnDiscard;
use tokpack_io::Result;
use tokpack_store::{Recipe, TokenizerFiles, Vocabulary};

use super::{OnError, RecordOptions, Shape};
use crate::input::Preview;

#[derive(Clone)]
pub struct Encoding {
    /// None only with the shape `tokens`.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub tokenizer_files: TokenizerFiles,
    pub settings: Settings,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub records: RecordOptions,
    pub vocabulary: Vocabulary,
    /// The local time, and the time that the caller wants templates to see instead, in seconds since 1970.
    pub now: i64,
    pub date: Option<i64>,
}

const MAX_MISSES: u32 = 1000;

impl Encoding {
    /// One more than the highest id that a document may have.
    pub fn vocab_size(&self) -> u32 {
        self.tokenizer.as_ref().map_or(1 << 31, |tokenizer| tokenizer.vocab_size())
    }

    pub fn date(&self) -> i64 {
        self.settings.date.unwrap_or(self.settings.now)
    }

    /// This encoding, with `earlier`'s value for each option that was left out and whose default has changed.
    pub fn with_defaults_of(&self, earlier: &Recipe) -> Self {
        let mut encoding = self.clone();
        let options = &mut encoding.settings.records;
        if earlier.has_rules() && options.special_tokens.is_none() {
            options.special_tokens = Deserialize::deserialize(earlier.get("special_tokens")).ok();
        }
        if earlier.is_for_chats() && options.chat.on_discard == OnDiscard::Auto {
            options.chat.on_discard = Deserialize::deserialize(earlier.get("on_discard")).unwrap_or(OnDiscard::Warn);
        }
        encoding
    }

    /// Returns the shape of the first record that shows one, and checks the options against it. If none does, it is
    /// `expected`, or else the usual one.
    pub fn detect_shape(&self, preview: &mut Preview, expected: Option<&Shape>) -> Result<Shape> {
        let options = &self.settings.records;
        let mut found = None;
        let mut misses = 0;
        preview.scan(options.reading(&Shape::candidates(options), 1 << 14), |id, record| {
            if record.is_blank() {
                return true;
            }
            match Shape::of(record, options) {
                Some(Ok(shape)) => found = Some(Ok(shape)),
                Some(Err(error)) => {
                    misses += 1;
                    found.get_or_insert(Err((id, error)));
                }
                None => {}
            }
            // When skipping, a later record may show the shape. If none does soon, the first one's fault is the error.
            options.on_error != OnError::Raise && misses < MAX_MISSES && !matches!(found, Some(Ok(_)))
        });
        match found {
            Some(Ok(shape)) => options.check(&shape, self.settings.vocabulary.eos_id).map(|()| shape),
            Some(Err((id, error))) => Err(error.at_record(preview.position_of(id)?)),
            None => Ok(expected.cloned().unwrap_or_else(|| Shape::assumed(options))),
        }
    }
}
