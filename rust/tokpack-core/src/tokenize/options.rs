//! The options that say how a record becomes a document.

use serde::{Deserialize, Serialize};
use tokpack_encode::SpecialTokens;
use tokpack_encode::chat::{ChatOptions, TrainOn};

use super::shape::{Shape, ShapeName};
use crate::digest::Digest;
use crate::input::chat::preference::{MARGIN, QUESTION_FIELDS};
use crate::input::{ReadOptions, Record};
use crate::{Error, Reason, Result};

/// As Python sends them. `recipe` says which of them a store is compared by.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordOptions {
    pub field: Option<String>,
    pub shape: Option<ShapeName>,
    /// Whether to end each text with EOS.
    pub eos: bool,
    pub drop_shorter_than: usize,
    pub drop_longer_than: Option<usize>,
    pub on_error: OnError,
    pub special_tokens: SpecialTokens,
    pub strip_newlines: bool,
    pub max_record_bytes: usize,
    pub max_depth: usize,
    /// The fields to store as columns.
    pub keep: Vec<String>,
    /// Set only by the drop-ins for Megatron and ModelOpt.
    pub sequences: Option<super::drop_ins::SequenceOptions>,
    pub chat: ChatOptions,
    /// Whether a prompt that is a string becomes a user's message.
    pub as_chat: bool,
    /// Whether `special_tokens` is the caller's own choice, and not the tokenizer's default.
    pub special_tokens_given: bool,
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
    /// These options without the column that the shape fills itself, should `keep` name that too.
    pub(super) fn for_shape(&self, shape: &Shape) -> Self {
        let mut options = self.clone();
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
        // Of several shapes, the ones that the first release knew decide which columns a table of text is hashed by.
        let is_early = |shape: &&Shape| shapes.len() <= 2 || !shape.is_a_last_resort();
        let fields = shapes.iter().filter(is_early).flat_map(Shape::fields).map(Into::into).collect();
        let mut reading = ReadOptions::new(fields, self.max_record_bytes, self.on_error == OnError::Skip, unit_bytes);
        let of_late_shapes = shapes.iter().filter(|shape| !is_early(shape)).map(Shape::field);
        reading.later_fields =
            shapes.iter().flat_map(Shape::later_fields).chain(of_late_shapes).map(Into::into).collect();
        if self.shape.is_none() && self.field.is_none() && shapes.len() > 1 {
            reading.pair_fields = QUESTION_FIELDS.into_iter().chain([MARGIN]).map(Into::into).collect();
        }
        reading.kept_fields = self.keep.clone();
        reading.may_be_text = matches!(shapes.first(), Some(Shape::Text(_)));
        reading
    }

    /// Control strings in a chat or a prompt are meant as such, whatever the tokenizer's default for text is.
    pub fn special_tokens_for(&self, shape: &Shape) -> SpecialTokens {
        if shape.is_chat() && !self.special_tokens_given { SpecialTokens::Match } else { self.special_tokens }
    }

    /// How much of an oversized record is read depends on where blocks end, so only its head is hashed.
    #[inline]
    pub fn hash_record(&self, record: Record, digest: &mut Digest) {
        let bytes = record.bytes();
        digest.push_record(bytes.get(..=self.max_record_bytes).unwrap_or(bytes));
    }

    /// Fails if an option would do nothing to records of that shape, or cannot be honoured for them.
    pub fn check(&self, shape: &Shape, eos_id: Option<u32>) -> Result<()> {
        let mut idle: Vec<&str> = Vec::new();
        if !shape.takes_a_template() {
            idle.extend(self.chat_options_given.iter().map(String::as_str));
        }
        if matches!(shape, Shape::Tokens { .. }) {
            idle.extend((self.chat.train_on == TrainOn::All && shape.has_masks()).then_some("train_on"));
            idle.extend(self.special_tokens_given.then_some("special_tokens"));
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
        if shape.judges_answers() && (self.chat.split_turns || self.chat.train_on == TrainOn::All) {
            let option = if self.chat.split_turns { "split_turns" } else { "train_on=\"all\"" };
            let text = format!("{option} cannot go with preference data, of which only the judged answers are trained");
            return Err(Error::argument(text));
        }
        let may_be_plain = shape.judges_answers() || matches!(shape, Shape::Text(_) | Shape::PromptCompletion);
        if self.eos && eos_id.is_none() && may_be_plain {
            let fix = "Name one with eos=\"TOKEN\" (--eos TOKEN), or pass eos=False (--no-eos)";
            return Err(Error::tokenizer(
                Reason::NeedsOption,
                format!("the tokenizer names no EOS token that it has. {fix}"),
            ));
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
