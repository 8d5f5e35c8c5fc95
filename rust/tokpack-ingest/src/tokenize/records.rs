//! Turns records into documents, and accounts for each one.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tokpack_encode::chat::{ChatRejection, ChatRenderer, Notes, ProbeCache, Rendered, Value};
use tokpack_encode::{Encoder, EncoderPool, MissingBytes, SpecialTokens, Tokenizer};
use tokpack_io::{Error, Location, Reason, Result};
use tokpack_store::{ColumnType, Counts, DocumentBatch, TokenColumn, Values};

use super::chats::add_notes;
use super::detection::shape_of_file;
use super::keep::KeptRow;
use super::kept_lists;
use super::partitions::Partition;
use super::preflight::Findings;
use super::texts::Framing;
use super::{Encoding, RecordOptions, Shape};
use crate::input::chat::{Row, one_for_each_entry};
use crate::input::names::{TOOLBENCH_STEP, folded, is_part_of_a_prompt};
use crate::input::{Ambiguity, Part, Record, RecordError, json, tokens};

pub struct RecordEncoder {
    pub options: RecordOptions,
    /// That of the store. A file may have another, if this one admits it.
    pub shape: Shape,
    file_shapes: Mutex<HashMap<Location, Arc<Shape>>>,
    /// The folded names of the members that a chat is read from.
    wanted_keys: HashSet<String, foldhash::fast::FixedState>,
    /// The names of the columns: the kept fields, and then any that the shape has itself.
    pub columns: Vec<String>,
    /// The kept fields that have one value for a record.
    pub(super) kept_scalars: json::Paths,
    /// The type that each kept field must fit, as far as it is known beforehand.
    pub column_types: Vec<ColumnType>,
    /// The kept fields that have a value for each token. They are not among `columns`.
    pub token_columns: Vec<TokenColumn>,
    /// Records that are already tokenized need none.
    pool: Option<EncoderPool>,
    vocab_size: u32,
    pub(super) framing: Framing,
    missing_bytes: Option<MissingBytes>,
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
    /// Why each further pair of a record is dropped.
    pub(super) dropped_pairs: Vec<&'static str>,
    pub(super) probes: ProbeCache,
    /// What encoding has changed in the record's text, by the names of the counts.
    pub(super) changes: Vec<(&'static str, u64)>,
    /// The names of the counts and of the reasons that the record has added to.
    pub(super) noticed: Vec<&'static str>,
    /// Only in a trial, which encodes nothing.
    pub(super) preflight: Option<Findings>,
}

impl Scratch {
    fn note_drop(&mut self, reason: &'static str, counts: &mut Counts) {
        counts.dropped.add(reason, 1);
        self.noticed.push(reason);
    }

    /// Lets go of what one huge record needed.
    pub fn trim(&mut self) {
        if self.text.capacity() + 4 * self.ids.capacity() > 16 << 20 {
            *self = Self::default();
        }
    }
}

/// One document of a record.
pub struct EncodedDocument<'a> {
    pub ids: &'a [u32],
    pub mask: Option<&'a [u8]>,
    /// How many documents the record has given before this one.
    pub turn: u64,
    /// The record's kept fields.
    pub values: &'a Values,
    /// A record for each token, with its values in the token columns.
    pub token_values: &'a [u8],
}

/// One thread's use of a [`RecordEncoder`].
pub struct Session<'a> {
    pub(super) records: &'a RecordEncoder,
    /// That of the file.
    pub(super) shape: &'a Shape,
    encoder: Option<Encoder<'a>>,
    pub(super) scratch: &'a mut Scratch,
}

impl RecordEncoder {
    pub fn new(encoding: &Encoding, shape: Shape, date: i64, threads: usize) -> Result<Self> {
        let options = encoding.settings.records.for_shape(&shape);
        let columns = options.columns(&shape);
        let tokenizer = encoding.tokenizer.as_ref();
        let eos_id = encoding.settings.vocabulary.eos_id;
        let framing = tokenizer.map(|tokenizer| Framing::new(tokenizer, &options, &shape, eos_id)).unwrap_or_default();
        let renderer = match tokenizer.filter(|_| shape.takes_a_template()) {
            Some(tokenizer) => ChatRenderer::new(
                options.chat.clone(),
                tokenizer,
                options.special_tokens_for(&shape),
                framing.strays(),
                date,
            )
            .map_err(|error| error.to_string()),
            None => Err(String::new()),
        };
        match (&renderer, &shape) {
            (Err(cause), Shape::Messages(_) | Shape::Alpaca) => return Err(options.unusable_template(cause)),
            (Err(cause), Shape::QuestionAnswer(_)) if options.as_chat != Some(false) => {
                let as_strings = "To join each question and its answer as they are, pass as_chat=False (--no-as-chat)";
                return Err(options.unusable_template(&format!("{cause}. {as_strings}")));
            }
            _ => {}
        }
        let reading = options.reading(std::slice::from_ref(&shape), 0);
        let names = reading.fields.iter().chain(&reading.side_fields).map(|name| folded(name));
        let wanted_keys =
            names.flat_map(|name| [name.split('.').next().unwrap_or_default().into(), name.into()]).collect();
        let pool = tokenizer.map(|tokenizer| EncoderPool::new(tokenizer.clone(), threads));
        let vocab_size = encoding.vocab_size();
        let missing_bytes = tokenizer.and_then(|tokenizer| MissingBytes::of(tokenizer));
        Ok(Self {
            pool,
            vocab_size,
            options,
            kept_scalars: scalar_paths(&columns, &shape),
            shape,
            file_shapes: Mutex::default(),
            wanted_keys,
            columns,
            column_types: Vec::new(),
            token_columns: Vec::new(),
            framing,
            missing_bytes,
            renderer,
        })
    }

    pub fn with_token_columns(mut self, token_columns: Vec<TokenColumn>) -> Self {
        self.columns.retain(|name| token_columns.iter().all(|column| column.name != *name));
        let kept_scalars = scalar_paths(&self.columns, &self.shape);
        Self { token_columns, kept_scalars, ..self }
    }

    /// Whether a record gives any number of documents, so that their groups must be stored.
    pub fn has_groups(&self) -> bool {
        self.options.chat.split_turns && self.shape.takes_a_template()
    }

    /// The shape of the records in a part. Fails if the store cannot hold them.
    pub fn shape_of(&self, part: &Part) -> Result<Arc<Shape>> {
        let is_a_file = part.stamp.is_some();
        if !is_a_file || !self.shape.is_chat() || self.options.field.is_some() {
            return Ok(self.shape.clone().into());
        }
        self.shape_of_file(part)
    }

    fn shape_of_file(&self, part: &Part) -> Result<Arc<Shape>> {
        if let Some(known) = self.file_shapes.lock().get(&part.path) {
            return Ok(known.clone());
        }
        let shape = Arc::new(shape_of_file(part, &self.options, &self.shape)?);
        self.file_shapes.lock().insert(part.path.clone(), shape.clone());
        Ok(shape)
    }

    /// Fails if a record has this fault because its whole file has another shape. No such record is skipped. Text is
    /// asked only now, so that none of a corpus's files is opened twice.
    pub fn check_file(&self, part: &Part, fault: &RecordError) -> Result<()> {
        let may_be_another_shape = *fault == RecordError::MissingField && self.options.infers_shape();
        match (may_be_another_shape && part.stamp.is_some()).then(|| self.shape_of_file(part)) {
            Some(Err(error)) if error.reason() == Reason::NeedsOption => Err(error),
            _ => Ok(()),
        }
    }

    /// `shape` is the job's, or what [`Self::shape_of`] has returned.
    pub fn session<'a>(&'a self, shape: &'a Shape, scratch: &'a mut Scratch) -> Session<'a> {
        Session { records: self, shape, encoder: self.pool.as_ref().map(EncoderPool::encoder), scratch }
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

    pub(super) fn renderer(&self) -> std::result::Result<&ChatRenderer, RecordError> {
        self.renderer.as_ref().map_err(|cause| RecordError::Refused(ChatRejection::Template(cause.clone())))
    }
}

fn scalar_paths(columns: &[String], shape: &Shape) -> json::Paths {
    json::Paths::new(&columns[..columns.len() - usize::from(shape.own_column().is_some())])
}

const HAS_A_TOKENIZER: &str = "without a tokenizer, the shape is tokens, which encodes no text";

pub(super) type Encoded = std::result::Result<(), RecordError>;

pub(super) fn unencodable(error: impl ToString) -> RecordError {
    RecordError::Unencodable(error.to_string())
}

impl Session<'_> {
    /// Says which file the records are from, since its folders may give kept fields.
    pub(super) fn begin_file(&mut self, file: &Location) {
        if !self.records.options.keep.is_empty() {
            self.scratch.kept.partition = Partition::of(file, self.records.kept_scalars.names());
        }
    }

    /// Counts the record, and passes each of its documents to `keep`, or counts why it is dropped.
    /// A blank line is no record.
    #[inline]
    pub fn encode_record(&mut self, record: Record, counts: &mut Counts, keep: impl FnMut(EncodedDocument)) -> Encoded {
        self.scratch.noticed.clear();
        // The head of an oversized line may be blank while the rest is not.
        if record.is_blank() && record.bytes().len() <= self.records.options.max_record_bytes {
            return Ok(());
        }
        counts.records += 1;
        self.encode(record, counts, keep).inspect_err(|fault| self.scratch.note_drop(fault.reason(), counts))
    }

    /// The names of the counts and of the reasons that the last record has added to.
    pub fn noticed(&self) -> &[&'static str] {
        &self.scratch.noticed
    }

    /// Tokenizes one record, passes each document of it to `keep`, and counts those that are dropped.
    #[inline]
    fn encode(&mut self, record: Record, counts: &mut Counts, mut keep: impl FnMut(EncodedDocument)) -> Encoded {
        let (options, shape) = (&self.records.options, self.shape);
        if record.bytes().len() > options.max_record_bytes {
            return Err(RecordError::TooLarge { limit: options.max_record_bytes });
        }
        self.scratch.ids.clear();
        self.scratch.mask.clear();
        self.scratch.documents.clear();
        self.scratch.kept.values.clear();
        self.scratch.kept.token_values.clear();
        self.scratch.changes.clear();
        self.scratch.dropped_pairs.clear();
        self.scratch.why_no_document = "nothing_to_learn";
        let checked = |bytes| simdutf8::basic::from_utf8(bytes).map_err(|_| RecordError::InvalidUtf8);
        let json = match record {
            Record::Line(bytes) | Record::Json(bytes) => Some(checked(bytes)?),
            Record::Text(_) | Record::Null => None,
            Record::BadRow(cause) => return Err(RecordError::BadRow(String::from_utf8_lossy(cause).into())),
        };
        // This comes first, since encoding adds notes to the counts.
        if !options.keep.is_empty() {
            self.scratch.kept.read(json, self.records, &self.records.column_types)?;
        }
        let json = json.unwrap_or_default();
        let mut buffer = std::mem::take(&mut self.scratch.text);
        buffer.replaced_surrogates = 0;
        let encoded = match (record, shape) {
            (Record::Null, Shape::Sequences(_)) => Err(RecordError::MissingKey(shape.field().into())),
            (Record::Null, _) => Err(RecordError::Null),
            (Record::Text(bytes), Shape::Text(_)) => checked(bytes).and_then(|text| self.add_text(text)),
            (Record::Text(bytes), Shape::Messages(_) | Shape::Sequences(_)) => checked(bytes)
                .and_then(|json| self.add_row(Value::from_pairs([(shape.field(), json)]), bytes.len(), counts)),
            (Record::Text(_), Shape::Tokens { .. }) => Err(RecordError::BadTokens("the record is text".into())),
            (Record::Text(_), _) => Err(RecordError::BadChat("the record is plain text".into())),
            (_, Shape::Text(field)) => self.add_text_field(json, field, &mut buffer),
            (_, Shape::Tokens { .. }) => self.add_tokens(json, counts),
            _ => self.read_members(json, &mut buffer).and_then(|members| self.add_row(members, json.len(), counts)),
        };
        self.scratch.text = buffer;
        encoded?;

        if self.scratch.documents.is_empty() {
            self.scratch.note_drop(self.scratch.why_no_document, counts);
        }
        while let Some(reason) = self.scratch.dropped_pairs.pop() {
            self.scratch.note_drop(reason, counts);
            counts.notes.add("further_turns", 1);
        }
        let Scratch { text, ids, mask, documents, kept, changes, noticed, .. } = &mut *self.scratch;
        if documents.iter().any(|(range, _)| range.len() > DocumentBatch::LONGEST_DOCUMENT) {
            return Err(unencodable("it has over 2^31 - 1 tokens"));
        }
        counts.notes.add("replaced_surrogates", text.replaced_surrogates);
        counts.notes.add("further_turns", documents.len().saturating_sub(1) as u64);
        for &(name, count) in changes.iter() {
            counts.notes.add(name, count);
            noticed.push(name);
        }
        let mut turn = 0;
        for (range, length) in documents.iter() {
            let mask = self.records.shape.has_masks().then(|| &mask[range.clone()]);
            let targets = mask.map(|mask| mask.iter().map(|&trained| u64::from(trained)).sum());
            match options.reason_to_drop(*length).or((targets == Some(0)).then_some("nothing_to_learn")) {
                Some(reason) => {
                    counts.dropped.add(reason, 1);
                    noticed.push(reason);
                }
                None => {
                    counts.documents += 1;
                    counts.tokens += range.len() as u64;
                    counts.notes.add("trained_tokens", targets.unwrap_or(0));
                    let width = TokenColumn::width_of_all(&self.records.token_columns);
                    let token_values = &kept.token_values[range.start * width..range.end * width];
                    keep(EncodedDocument { ids: &ids[range.clone()], mask, turn, values: &kept.values, token_values });
                    turn += 1;
                }
            }
        }
        Ok(())
    }

    /// The members that the shape reads. A record that is a bare list is the messages.
    fn read_members(&self, json: &str, buffer: &mut json::Text) -> std::result::Result<Value, RecordError> {
        let (options, shape) = (&self.records.options, self.shape);
        if matches!(shape, Shape::Messages(_)) && json::is_list(json) {
            return Ok(Value::from_pairs([(shape.field(), json::read_list(json, options.max_depth, buffer)?)]));
        }
        // A trial looks for fields that are wrongly left out.
        let takes_all = self.scratch.preflight.is_some() && shape.is_chat();
        // Many records have an `id` and few need it, and a chat with no other member is read faster.
        let may_need_its_id = || {
            let may_be_named = !options.naming.fields.is_empty() || !options.keep.is_empty() || shape.field() == "id";
            may_be_named || !shape.is_chat() || json.contains(TOOLBENCH_STEP)
        };
        let is_wanted = |key: &str| {
            let key = folded(key);
            let is_read = self.records.wanted_keys.contains(&*key) || is_part_of_a_prompt(&key);
            takes_all || is_read && (key != "id" || may_need_its_id())
        };
        json::read_values(json, options.max_depth, is_wanted, buffer)
    }

    fn add_row(&mut self, members: Value, bytes: usize, counts: &mut Counts) -> Encoded {
        let naming = &self.records.options.naming;
        match self.shape {
            Shape::Sequences(options) => self.add_sequences(&Row::as_it_is(members, bytes), options, counts),
            _ if naming.fields.is_empty() => self.add_chat_row(&Row::named(members, bytes, naming)?, counts),
            _ => one_for_each_entry(members, naming)
                .into_iter()
                .try_for_each(|members| self.add_chat_row(&Row::named(members, bytes, naming)?, counts)),
        }
    }

    /// Fails with a question that a record leaves open. A trial notes it, and goes on to find any others.
    pub(super) fn ask(&mut self, question: Ambiguity) -> Encoded {
        let Some(findings) = &mut self.scratch.preflight else { return Err(RecordError::NeedsOption(question)) };
        findings.questions.push(question);
        Ok(())
    }

    /// Appends the ids of a text to the scratch's.
    #[inline]
    pub(super) fn encode_text(&mut self, text: &str) -> tokpack_encode::Result<()> {
        let framing = &self.records.framing;
        let encoder = self.encoder.as_mut().expect(HAS_A_TOKENIZER);
        let strays = encoder.encode_with_strays(text, framing.special, framing.strays(), &mut self.scratch.ids)?;
        self.note_changes(text, strays);
        Ok(())
    }

    pub(super) fn encode_masked(
        &mut self,
        rendered: &Rendered,
        special: SpecialTokens,
        strays: &[u32],
    ) -> tokpack_encode::Result<()> {
        let Scratch { ids, mask, .. } = &mut *self.scratch;
        let strays =
            self.encoder.as_mut().expect(HAS_A_TOKENIZER).encode_masked(rendered, special, strays, ids, mask)?;
        let is_the_default = self.records.options.special_tokens.is_none();
        let quoted = if is_the_default { rendered.plain.len() as u64 } else { 0 };
        self.note_changes(&rendered.text, strays + quoted);
        Ok(())
    }

    #[inline]
    fn note_changes(&mut self, text: &str, plain_control_strings: u64) {
        let without_tokens = self.records.missing_bytes.as_ref().map_or(0, |missing| missing.count_in(text));
        for change in [("plain_control_strings", plain_control_strings), ("bytes_without_tokens", without_tokens)] {
            if change.1 > 0 {
                self.scratch.changes.push(change);
            }
        }
    }

    fn add_tokens(&mut self, json: &str, counts: &mut Counts) -> Encoded {
        let RecordEncoder { options, shape, vocab_size, token_columns, .. } = self.records;
        let mut notes = Notes::default();
        let Some(row) = tokens::read(json, shape.field(), &options.naming, *vocab_size, options.max_depth, &mut notes)?
        else {
            add_notes(counts, &notes);
            return Ok(());
        };
        if row.mask.is_some() != shape.has_masks() {
            let (own, first) = if shape.has_masks() { ("no", "has") } else { ("a", "has none") };
            return Err(RecordError::BadTokens(format!(
                "the record has {own} mask or labels, and the first one {first}"
            )));
        }
        if !token_columns.is_empty() {
            kept_lists::read(
                json,
                token_columns,
                row.ids.len(),
                options.max_depth,
                &mut self.scratch.kept.token_values,
            )?;
            notes.unread_keys.retain(|key| token_columns.iter().all(|column| folded(&column.name) != **key));
        }
        add_notes(counts, &notes);
        let kept: usize = row.documents.iter().map(Range::len).sum();
        counts.notes.add("removed_padding", (row.ids.len() - kept) as u64);
        self.scratch.documents.extend(row.documents.into_iter().map(|range| (range.clone(), range.len())));
        self.scratch.ids = row.ids;
        self.scratch.mask = row.mask.unwrap_or_default();
        Ok(())
    }
}
