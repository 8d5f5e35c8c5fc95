//! Turns records into documents, and accounts for each one.

use std::ops::Range;

use tokpack_encode::chat::{ChatRenderer, Notes, ProbeCache, Refusal, Rendered, Value};
use tokpack_encode::{Encoder, EncoderPool, SpecialTokens, Tokenizer};

use super::keep::KeptRow;
use super::{Encoding, RecordOptions, Shape};
use crate::columns::{ColumnType, Values};
use crate::counts::Counts;
use crate::input::chat::Row;
use crate::input::{Fault, Record, json, tokens};
use crate::store::DocumentBatch;
use crate::{Error, Result};

pub struct RecordEncoder {
    pub options: RecordOptions,
    pub shape: Shape,
    /// The names of the columns: the kept fields, and then any that the shape has itself.
    pub columns: Vec<String>,
    /// The type that each kept field must fit, as far as it is known beforehand.
    pub column_types: Vec<ColumnType>,
    /// Records that are already tokenized need none.
    pool: Option<EncoderPool>,
    vocab_size: u32,
    /// The tokenizer's own special tokens after a text, and then EOS.
    suffix: Vec<u32>,
    /// Why there is none matters only if a record needs it: prompts and completions may be plain strings.
    pub(super) renderer: std::result::Result<ChatRenderer, String>,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    text: json::Text,
    pub(super) ids: Vec<u32>,
    pub(super) mask: Vec<u8>,
    pub(super) kept: KeptRow,
    /// Each of a record's documents in `ids`, and how many of its tokens the length limits count.
    pub(super) documents: Vec<(Range<usize>, usize)>,
    /// The reason under which a record is counted if it has no documents.
    pub(super) why_no_document: &'static str,
    pub(super) probes: ProbeCache,
    /// Whether any chat so far may have come out otherwise in the first release.
    pub(crate) has_used_later_rules: bool,
}

impl Scratch {
    /// Lets go of what one huge record needed.
    pub fn trim(&mut self) {
        if self.text.capacity() + 4 * self.ids.capacity() > 16 << 20 {
            *self = Self::default();
        }
    }
}

/// One document of a record.
pub struct Made<'a> {
    pub ids: &'a [u32],
    pub mask: Option<&'a [u8]>,
    /// How many documents the record has given before this one.
    pub turn: u64,
    /// The record's kept fields.
    pub values: &'a Values,
}

/// One thread's use of a [`RecordEncoder`].
pub struct Session<'a> {
    pub(super) records: &'a RecordEncoder,
    encoder: Option<Encoder<'a>>,
    pub(super) scratch: &'a mut Scratch,
}

impl RecordEncoder {
    pub(super) fn new(encoding: &Encoding, shape: Shape, date: i64, threads: usize) -> Result<Self> {
        let options = encoding.settings.records.for_shape(&shape);
        let columns = options.columns(&shape);
        let tokenizer = encoding.tokenizer.as_ref();
        let mut suffix = tokenizer.map_or(Vec::new(), |tokenizer| tokenizer.suffix().to_vec());
        suffix.extend(encoding.settings.vocabulary.eos_id.filter(|eos| options.eos && suffix.last() != Some(eos)));
        let renderer = match tokenizer.filter(|_| shape.takes_a_template()) {
            Some(tokenizer) => {
                ChatRenderer::new(options.chat.clone(), tokenizer, options.special_tokens_for(&shape), date)
                    .map_err(|error| error.to_string())
            }
            None => Err(String::new()),
        };
        if let (Err(cause), Shape::Messages(_) | Shape::Alpaca) = (&renderer, &shape) {
            return Err(options.unusable_template(cause));
        }
        let pool = tokenizer.map(|tokenizer| EncoderPool::new(tokenizer.clone(), threads));
        let vocab_size = encoding.vocab_size();
        Ok(Self { pool, vocab_size, options, shape, columns, column_types: Vec::new(), suffix, renderer })
    }

    pub fn has_masks(&self) -> bool {
        self.shape.has_masks()
    }

    /// Whether a record gives any number of documents, so that their groups must be stored.
    pub fn has_groups(&self) -> bool {
        self.options.chat.split_turns && self.shape.takes_a_template()
    }

    pub fn session<'a>(&'a self, scratch: &'a mut Scratch) -> Session<'a> {
        Session { records: self, encoder: self.pool.as_ref().map(EncoderPool::encoder), scratch }
    }

    /// The error for a job that ends with no document. Some shapes need a template only for some records.
    pub(super) fn no_documents(&self, counts: &Counts) -> Error {
        match &self.renderer {
            Err(cause) if counts.dropped.0.contains_key("template_error") => self.options.unusable_template(cause),
            _ => counts.no_documents(),
        }
    }

    pub(super) fn tokenizer(&self) -> &Tokenizer {
        self.pool.as_ref().expect(HAS_A_TOKENIZER).tokenizer()
    }

    pub(super) fn renderer(&self) -> std::result::Result<&ChatRenderer, Fault> {
        self.renderer.as_ref().map_err(|cause| Fault::Refused(Refusal::Template(cause.clone())))
    }
}

const HAS_A_TOKENIZER: &str = "without a tokenizer, the shape is tokens, which encodes no text";

pub(super) type Encoded = std::result::Result<(), Fault>;

pub(super) fn unencodable(error: impl ToString) -> Fault {
    Fault::Unencodable(error.to_string())
}

impl Session<'_> {
    /// Counts the record, and passes each of its documents to `keep`, or counts why it is dropped.
    /// A blank line is no record.
    #[inline]
    pub fn account_for(&mut self, record: Record, counts: &mut Counts, keep: impl FnMut(Made)) -> Encoded {
        // The head of an oversized line may be blank while the rest is not.
        if record.is_blank() && record.bytes().len() <= self.records.options.max_record_bytes {
            return Ok(());
        }
        counts.records += 1;
        self.encode(record, counts, keep).inspect_err(|fault| counts.dropped.add(fault.reason(), 1))
    }

    #[inline]
    fn encode(&mut self, record: Record, counts: &mut Counts, mut keep: impl FnMut(Made)) -> Encoded {
        let RecordEncoder { options, shape, .. } = self.records;
        if record.bytes().len() > options.max_record_bytes {
            return Err(Fault::TooLarge { limit: options.max_record_bytes });
        }
        self.scratch.ids.clear();
        self.scratch.mask.clear();
        self.scratch.documents.clear();
        self.scratch.kept.values.clear();
        self.scratch.why_no_document = "nothing_to_learn";
        let checked = |bytes| simdutf8::basic::from_utf8(bytes).map_err(|_| Fault::InvalidUtf8);
        let json = match record {
            Record::Line(bytes) | Record::Json(bytes) => Some(checked(bytes)?),
            Record::Text(_) | Record::Null => None,
        };
        // This comes first, since encoding adds notes to the counts.
        if !options.keep.is_empty() {
            self.scratch.kept.read(json, options, &self.records.column_types)?;
        }
        let json = json.unwrap_or_default();
        let mut buffer = std::mem::take(&mut self.scratch.text);
        buffer.replaced_surrogates = 0;
        let encoded = match (record, shape) {
            (Record::Null, Shape::Sequences(_)) => Err(Fault::MissingKey(shape.field().into())),
            (Record::Null, _) => Err(Fault::Null),
            (Record::Text(bytes), Shape::Text(_)) => checked(bytes).and_then(|text| self.add_text(text)),
            (Record::Text(bytes), Shape::Messages(_) | Shape::Sequences(_)) => checked(bytes).and_then(|json| {
                self.add_row(Row { members: Value::from_pairs([(shape.field(), json)]), bytes: bytes.len() }, counts)
            }),
            (Record::Text(_), Shape::Tokens { .. }) => Err(Fault::BadTokens("the record is text".into())),
            (Record::Text(_), _) => Err(Fault::BadChat("the record is plain text".into())),
            (Record::Line(_) | Record::Json(_), Shape::Text(field)) => {
                json::read_text(json, field, options.max_depth, &mut buffer)
                    .and_then(|()| self.add_text(buffer.as_str()))
            }
            (Record::Line(_) | Record::Json(_), Shape::Tokens { .. }) => self.add_tokens(json, counts),
            (Record::Line(_) | Record::Json(_), _) => {
                let members = self.read_members(json, &mut buffer);
                members.and_then(|members| self.add_row(Row { members, bytes: json.len() }, counts))
            }
        };
        self.scratch.text = buffer;
        encoded?;

        let Scratch { text, ids, mask, documents, why_no_document, kept, .. } = &*self.scratch;
        if documents.iter().any(|(range, _)| range.len() > DocumentBatch::LONGEST_DOCUMENT) {
            return Err(unencodable("it has over 2^31 - 1 tokens"));
        }
        counts.notes.add("replaced_surrogates", text.replaced_surrogates);
        counts.notes.add("further_turns", documents.len().saturating_sub(1) as u64);
        counts.dropped.add(why_no_document, u64::from(documents.is_empty()));
        let mut turn = 0;
        for (range, length) in documents {
            let mask = shape.has_masks().then(|| &mask[range.clone()]);
            let targets = mask.map(|mask| mask.iter().map(|&trained| u64::from(trained)).sum());
            match options.reason_to_drop(*length).or((targets == Some(0)).then_some("nothing_to_learn")) {
                Some(reason) => counts.dropped.add(reason, 1),
                None => {
                    counts.documents += 1;
                    counts.tokens += range.len() as u64;
                    counts.notes.add("trained_tokens", targets.unwrap_or(0));
                    keep(Made { ids: &ids[range.clone()], mask, turn, values: &kept.values });
                    turn += 1;
                }
            }
        }
        Ok(())
    }

    /// The members that the shape reads. A record that is a bare list is the messages.
    fn read_members(&self, json: &str, buffer: &mut json::Text) -> std::result::Result<Value, Fault> {
        let RecordEncoder { options, shape, .. } = self.records;
        if matches!(shape, Shape::Messages(_)) && json::is_list(json) {
            return Ok(Value::from_pairs([(shape.field(), json::read_list(json, options.max_depth, buffer)?)]));
        }
        let is_wanted = |key: &str| {
            shape.fields().chain(shape.later_fields()).any(|field| field == key || field.split('.').next() == Some(key))
        };
        json::read_values(json, options.max_depth, is_wanted, buffer)
    }

    fn add_row(&mut self, row: Row, counts: &mut Counts) -> Encoded {
        match &self.records.shape {
            Shape::Sequences(options) => self.add_sequences(&row, options, counts),
            _ => self.add_chat_row(&row, counts),
        }
    }

    /// Appends the ids of a text to the scratch's.
    #[inline]
    pub(super) fn encode_text(&mut self, text: &str, special: SpecialTokens) -> tokpack_encode::Result<()> {
        self.encoder.as_mut().expect(HAS_A_TOKENIZER).encode(text, special, &mut self.scratch.ids)
    }

    pub(super) fn encode_masked(&mut self, rendered: &Rendered, special: SpecialTokens) -> tokpack_encode::Result<()> {
        let Scratch { ids, mask, .. } = &mut *self.scratch;
        self.encoder.as_mut().expect(HAS_A_TOKENIZER).encode_masked(rendered, special, ids, mask)
    }

    /// A text between the tokenizer's special tokens.
    #[inline]
    fn add_text(&mut self, text: &str) -> Encoded {
        let RecordEncoder { options, suffix, .. } = self.records;
        let flattened = options.strip_newlines.then(|| text.replace('\n', " "));
        let prefix = self.records.tokenizer().prefix();
        self.scratch.ids.extend_from_slice(prefix);
        self.encode_text(flattened.as_deref().unwrap_or(text), options.special_tokens).map_err(unencodable)?;
        let Scratch { ids, documents, .. } = &mut *self.scratch;
        let length = ids.len() - prefix.len();
        ids.extend_from_slice(suffix);
        documents.push((0..ids.len(), length));
        Ok(())
    }

    /// Like [`Self::add_text`], for a text that is trained from byte `start` on.
    pub(super) fn add_completion(&mut self, text: String, start: usize) -> Encoded {
        let RecordEncoder { options, shape, suffix, .. } = self.records;
        let first = self.scratch.ids.len();
        self.scratch.ids.extend_from_slice(self.records.tokenizer().prefix());
        let text_start = self.scratch.ids.len();
        self.scratch.mask.resize(text_start, 0);
        let trained = start..text.len();
        let rendered = Rendered { text, trained: vec![trained], plain: Vec::new() };
        self.encode_masked(&rendered, options.special_tokens_for(shape)).map_err(unencodable)?;
        let Scratch { ids, mask, documents, .. } = &mut *self.scratch;
        let length = ids.len() - text_start;
        // A completion may bring its own EOS.
        if !ids[text_start..].ends_with(suffix) {
            ids.extend_from_slice(suffix);
        }
        mask.resize(ids.len(), 1);
        documents.push((first..ids.len(), length));
        Ok(())
    }

    fn add_tokens(&mut self, json: &str, counts: &mut Counts) -> Encoded {
        let RecordEncoder { options, shape, vocab_size, .. } = self.records;
        let mut notes = Notes::default();
        let Some(row) = tokens::read(json, shape.field(), *vocab_size, options.max_depth, &mut notes)? else {
            counts.add_notes(&notes);
            return Ok(());
        };
        if row.mask.is_some() != shape.has_masks() {
            let (own, first) = if shape.has_masks() { ("no", "has") } else { ("a", "has none") };
            return Err(Fault::BadTokens(format!("the record has {own} mask or labels, and the first one {first}")));
        }
        counts.add_notes(&notes);
        let kept: usize = row.documents.iter().map(Range::len).sum();
        counts.notes.add("removed_padding", (row.ids.len() - kept) as u64);
        self.scratch.documents.extend(row.documents.into_iter().map(|range| (range.clone(), range.len())));
        self.scratch.ids = row.ids;
        self.scratch.mask = row.mask.unwrap_or_default();
        Ok(())
    }
}
