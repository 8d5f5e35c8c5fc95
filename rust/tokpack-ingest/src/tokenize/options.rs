//! The options that say how a record becomes a document.

use serde::{Deserialize, Serialize};
use tokpack_encode::SpecialTokens;
use tokpack_encode::chat::{ChatOptions, TrainOn};
use tokpack_io::{Digest, Error, Reason, Result};
use tokpack_store::MARGIN;

use super::shape::{Shape, ShapeName};
use crate::input::chat::Naming;
use crate::input::chat::preference::PROMPT;
use crate::input::{COMPETING_FIELDS, FileOptions, KeptFields, ReadOptions, Record, RecordError};

/// As Python sends them. `recipe` says which of them a store is compared by.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordOptions {
    pub field: Option<String>,
    pub naming: Naming,
    pub files: FileOptions,
    pub shape: Option<ShapeName>,
    /// What each text begins with, in place of the tokenizer's own special tokens.
    pub bos: Option<Vec<u32>>,
    /// Whether to end each text with EOS.
    pub eos: bool,
    pub drop_shorter_than: usize,
    pub drop_longer_than: Option<usize>,
    pub on_error: OnError,
    pub special_tokens: Option<SpecialTokens>,
    /// What the tokenizer's own library does with a control string in a text.
    pub library_special_tokens: SpecialTokens,
    /// Whether the tokenizer's config says that control strings are plain text.
    pub splits_special_tokens: bool,
    /// The ids of BOS, EOS and the pad token.
    pub boundary_ids: Vec<u32>,
    pub strip_newlines: bool,
    pub max_record_bytes: usize,
    pub max_depth: usize,
    /// The fields to store as columns.
    pub keep: Vec<String>,
    /// Set only by the drop-ins for Megatron and ModelOpt.
    pub sequences: Option<super::drop_ins::SequenceOptions>,
    pub chat: ChatOptions,
    /// Whether a prompt that is a string becomes a user's message.
    pub as_chat: Option<bool>,
    /// The system message of each chat that has none.
    pub system: Option<String>,
    /// The chat options that the caller has set, which would do nothing to text.
    pub chat_options_given: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    Raise,
    Skip,
}

impl RecordOptions {
    /// These options for records of that shape. `keep` loses the column that the shape fills itself.
    pub(super) fn for_shape(&self, shape: &Shape) -> Self {
        let mut options = self.clone();
        options.chat.scores_replies = shape.is_preference_data();
        options.keep.retain(|name| shape.own_column().is_none_or(|(own, _)| own != name));
        options
    }

    /// The names of the columns: the kept fields, and then any that the shape has itself.
    pub(super) fn columns(&self, shape: &Shape) -> Vec<String> {
        let mut names = self.for_shape(shape).keep;
        names.extend(shape.own_column().map(|(name, _)| name.into()));
        names
    }

    /// How to read input of one of these shapes.
    pub fn reading(&self, shapes: &[Shape], unit_bytes: u64) -> ReadOptions {
        let mut shapes = shapes.to_vec();
        if shapes[0].is_chat() && self.infers_shape() {
            // Another file may have another shape.
            shapes.extend(Shape::usual().into_iter().filter(|shape| !matches!(shape, Shape::Tokens { .. })));
        }
        let fields = shapes.iter().flat_map(Shape::fields).chain(self.naming.own_fields()).map(Into::into).collect();
        let mut reading = ReadOptions::new(fields, self.max_record_bytes, self.on_error == OnError::Skip, unit_bytes);
        // Records whose shape is still open may turn out to be pairs.
        let of_pairs = (shapes.len() > 1 && self.infers_shape()).then_some(MARGIN);
        reading.side_fields = shapes.iter().flat_map(Shape::side_fields).chain(of_pairs).map(Into::into).collect();
        reading.takes_prompt_parts = shapes.iter().any(Shape::has_a_prompt);
        reading.is_layout_open = reading.takes_prompt_parts && self.field.is_none();
        reading.kept_fields = KeptFields::new(&self.keep).into();
        reading.may_be_text = matches!(shapes[0], Shape::Text(_)) && self.naming.fields.is_empty();
        if matches!(shapes[0], Shape::Text(_)) {
            reading.competing_fields = self.competing_fields().iter().map(|&name| name.into()).collect();
        }
        reading.files = self.files.clone();
        reading
    }

    /// Whether a prompt and answers that are strings are a chat unless `as_chat` says otherwise. Only those that are
    /// named `prompt` and `completion`, or `prompt`, `chosen` and `rejected`, may well be formatted already.
    pub(super) fn takes_strings_for_chats(&self, shape: &Shape) -> bool {
        let is_renamed =
            |usual: &str| self.naming.places(usual) && !self.naming.fields[usual].iter().any(|own| own == usual);
        match shape {
            Shape::QuestionAnswer(_) | Shape::Alpaca => true,
            Shape::Preference(field) | Shape::Unpaired(field) if field != PROMPT && self.field.is_none() => true,
            _ => ["prompt", "completion"].into_iter().any(is_renamed),
        }
    }

    pub(super) fn infers_shape(&self) -> bool {
        self.shape.is_none() && self.field.is_none()
    }

    /// The fields that a record of text may not have, because nothing says that `text` is the one that is meant.
    pub(super) fn competing_fields(&self) -> &'static [&'static str] {
        if self.infers_shape() && !self.naming.places("text") { &COMPETING_FIELDS } else { &[] }
    }

    /// Whether a record with this fault is counted and listed, and the job goes on.
    pub fn skips(&self, fault: &RecordError) -> bool {
        self.on_error == OnError::Skip && !matches!(fault, RecordError::NeedsOption(_))
    }

    /// What becomes of control strings in records of that shape. With None, only a stray one is plain text.
    pub fn special_tokens_for(&self, shape: &Shape) -> Option<SpecialTokens> {
        self.special_tokens.or(match shape {
            Shape::Tokens { .. } | Shape::Sequences(_) => Some(self.library_special_tokens),
            Shape::Text(_) if self.library_special_tokens == SpecialTokens::Text => Some(SpecialTokens::Text),
            _ => None,
        })
    }

    /// How much of an oversized record is read depends on where blocks end, so only its head is hashed.
    #[inline]
    pub fn hash_record(&self, record: Record, digest: &mut Digest) {
        let bytes = record.bytes();
        digest.push_record(bytes.get(..=self.max_record_bytes).unwrap_or(bytes));
    }

    /// Fails if an option would do nothing to records of that shape, or cannot be honoured for them.
    pub fn check(&self, shape: &Shape, eos_id: Option<u32>) -> Result<()> {
        self.files.known_encoding()?;
        let mut idle: Vec<&str> = Vec::new();
        if !shape.takes_a_template() {
            idle.extend(self.chat_options_given.iter().map(String::as_str));
            let is_for_chats = |name: &&String| self.naming.places(name) && *name != "text";
            let places_others =
                matches!(shape, Shape::Text(_)) && self.naming.fields.keys().any(|name| is_for_chats(&name));
            idle.extend(places_others.then_some("fields"));
        }
        if matches!(shape, Shape::Tokens { .. }) {
            idle.extend((self.chat.train_on == TrainOn::All && shape.has_masks()).then_some("train_on"));
            idle.extend(self.special_tokens.is_some().then_some("special_tokens"));
            idle.extend(self.bos.is_some().then_some("bos"));
            idle.extend(self.strip_newlines.then_some("strip_newlines"));
        }
        if !idle.is_empty() {
            let held = if matches!(shape, Shape::Text(_)) { "text" } else { "ids" };
            let names = idle.join(", ");
            return Err(Error::argument(format!(
                "{names} would have no effect, as the field {:?} holds {held}. If the records are chats or pairs, name their `shape` (--shape)",
                shape.field()
            )));
        }
        if shape.is_chat() && self.strip_newlines {
            return Err(Error::argument("options such as strip_newlines are for text, and the records are chats"));
        }
        if shape.is_preference_data() && (self.chat.split_turns || self.chat.train_on == TrainOn::All) {
            let option = if self.chat.split_turns { "split_turns" } else { "train_on=\"all\"" };
            let text = format!("{option} cannot go with preference data, of which only the judged answers are trained");
            return Err(Error::argument(text));
        }
        let may_be_plain = shape.is_preference_data()
            || matches!(shape, Shape::Text(_) | Shape::PromptCompletion)
            || self.as_chat == Some(false) && matches!(shape, Shape::QuestionAnswer(_));
        if self.eos && eos_id.is_none() && may_be_plain {
            let fix = "Name one with eos=\"TOKEN\" (--eos TOKEN), or pass eos=False (--no-eos)";
            let text = format!("the tokenizer names no EOS token that it has. {fix}");
            return Err(Error::tokenizer(Reason::NeedsOption, text));
        }
        Ok(())
    }

    pub(super) fn unusable_template(&self, cause: &str) -> Error {
        let reason = if self.chat.chat_template.is_empty() { Reason::NoChatTemplate } else { Reason::Damaged };
        Error::tokenizer(reason, cause)
    }

    #[inline]
    pub(super) fn reason_to_drop(&self, length: usize) -> Option<&'static str> {
        match length {
            0 if self.drop_shorter_than > 0 => Some("empty"),
            _ if length < self.drop_shorter_than => Some("too_short"),
            _ => self.drop_longer_than.is_some_and(|max| length > max).then_some("too_long"),
        }
    }
}
