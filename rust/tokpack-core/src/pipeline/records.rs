//! Turns records into documents, and accounts for each one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokpack_encode::{Encoder, EncoderPool, SpecialTokens, Tokenizer};

use crate::counts::Counts;
use crate::digest::Digest;
use crate::input::{Fault, ReadOptions, Record, json, offer_fields};
use crate::store::DocumentBatch;

/// Its fields go into the recipe under their own names.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordOptions {
    pub field: Option<String>,
    /// The id to end each text with.
    pub eos: Option<u32>,
    pub drop_shorter_than: usize,
    pub drop_longer_than: Option<usize>,
    pub on_error: OnError,
    pub special_tokens: SpecialTokens,
    pub strip_newlines: bool,
    pub max_record_bytes: usize,
    pub max_depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    Raise,
    Skip,
}

/// What the records of a job hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    Text(String),
}

impl RecordOptions {
    /// How to read input whose shape may not be known yet.
    pub fn reading(&self, shape: Option<&Shape>, unit_bytes: u64) -> Arc<ReadOptions> {
        let fields = match (shape, &self.field) {
            (Some(Shape::Text(field)), _) | (None, Some(field)) => vec![field.clone()],
            (None, None) => vec!["text".into()],
        };
        Arc::new(ReadOptions::new(fields, self.max_record_bytes, self.on_error == OnError::Skip, unit_bytes))
    }

    /// The shape that a record shows, or None if it is broken. An error says why it fits no shape.
    pub fn shape_of(&self, record: Record) -> Option<Result<Shape, String>> {
        let text = Shape::Text(self.field.clone().unwrap_or("text".into()));
        let (Record::Line(bytes) | Record::Json(bytes), None) = (record, &self.field) else { return Some(Ok(text)) };
        let names = json::field_names(std::str::from_utf8(bytes).ok()?).ok()?;
        Some(match names.iter().any(|name| name == "text") {
            true => Ok(text),
            false => Err(format!("the record has no field \"text\"; {}", offer_fields(&names, "text"))),
        })
    }
}

pub struct RecordEncoder {
    pub options: RecordOptions,
    pub shape: Shape,
    pool: EncoderPool,
    /// The tokenizer's own special tokens after a text, and then EOS.
    suffix: Vec<u32>,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    text: json::Text,
    ids: Vec<u32>,
}

impl Scratch {
    /// Lets go of what one huge record needed.
    pub fn trim(&mut self) {
        if self.text.capacity() + 4 * self.ids.capacity() > 16 << 20 {
            *self = Self::default();
        }
    }
}

/// One thread's use of a [`RecordEncoder`].
pub struct Session<'a> {
    records: &'a RecordEncoder,
    encoder: Encoder<'a>,
    scratch: &'a mut Scratch,
}

impl RecordEncoder {
    pub fn new(tokenizer: Arc<Tokenizer>, options: RecordOptions, shape: Shape, threads: usize) -> Self {
        let mut suffix = tokenizer.suffix().to_vec();
        suffix.extend(options.eos.filter(|eos| suffix.last() != Some(eos)));
        Self { pool: EncoderPool::new(tokenizer, threads), options, shape, suffix }
    }

    pub fn has_masks(&self) -> bool {
        false
    }

    pub fn field(&self) -> &str {
        let Shape::Text(field) = &self.shape;
        field
    }

    pub fn session<'a>(&'a self, scratch: &'a mut Scratch) -> Session<'a> {
        Session { records: self, encoder: self.pool.encoder(), scratch }
    }
}

impl Session<'_> {
    /// Passes the record's document, with its loss mask, to `keep`, or counts why there is none.
    /// A fault is not counted; that is for the caller to decide.
    #[inline]
    pub fn encode(
        &mut self,
        record: Record,
        counts: &mut Counts,
        mut keep: impl FnMut(&[u32], Option<&[u8]>),
    ) -> Result<(), Fault> {
        let (RecordEncoder { options, pool, suffix, .. }, Scratch { text, ids }) = (self.records, &mut *self.scratch);
        if record.bytes().len() > options.max_record_bytes {
            return Err(Fault::TooLarge { limit: options.max_record_bytes });
        }
        let checked = |bytes| simdutf8::basic::from_utf8(bytes).map_err(|_| Fault::InvalidUtf8);
        let mut text = match record {
            Record::Null => return Err(Fault::Null),
            Record::Text(bytes) => checked(bytes)?,
            Record::Line(bytes) | Record::Json(bytes) => {
                json::read_text(checked(bytes)?, self.records.field(), options.max_depth, text)?;
                counts.notes.add("replaced_surrogates", text.replaced_surrogates);
                text.as_str()
            }
        };
        let flattened = options.strip_newlines.then(|| text.replace('\n', " "));
        text = flattened.as_deref().unwrap_or(text);
        let prefix = pool.tokenizer().prefix();
        ids.clear();
        ids.extend_from_slice(prefix);
        self.encoder
            .encode(text, options.special_tokens, ids)
            .map_err(|error| Fault::Unencodable(error.to_string()))?;
        let length = ids.len() - prefix.len();
        ids.extend_from_slice(suffix);
        if ids.len() > DocumentBatch::LONGEST_DOCUMENT {
            return Err(Fault::Unencodable("it has over 2^31 - 1 tokens".into()));
        }
        match options.reason_to_drop(length) {
            Some(reason) => counts.dropped.add(reason, 1),
            None => {
                (counts.documents, counts.tokens) = (counts.documents + 1, counts.tokens + ids.len() as u64);
                keep(ids, None);
            }
        }
        Ok(())
    }
}

impl RecordOptions {
    /// How much of an oversized record is read depends on where blocks end, so only its head is hashed.
    #[inline]
    pub fn hash_record(&self, record: Record, digest: &mut Digest) {
        let bytes = record.bytes();
        digest.push_record(bytes.get(..=self.max_record_bytes).unwrap_or(bytes));
    }

    #[inline]
    fn reason_to_drop(&self, length: usize) -> Option<&'static str> {
        match length {
            0 if self.drop_shorter_than > 0 => Some("empty"),
            _ if length < self.drop_shorter_than => Some("too_short"),
            _ => self.drop_longer_than.is_some_and(|most| length > most).then_some("too_long"),
        }
    }
}
