//! What the records of a job hold, as the options or the first record say.

use serde::{Deserialize, Serialize};
use tokpack_io::{Error, Reason, Result};
use tokpack_store::{ColumnType, Feedback, MARGIN, Recipe};

use super::RecordOptions;
use super::drop_ins::SequenceOptions;
use crate::input::chat::preference::{CHAT_FIELDS, PROMPT, QUESTION_FIELDS};
use crate::input::chat::{self, Row, SIDE_FIELDS};
use crate::input::{Record, RecordError, json, offer_fields, tokens};

/// The choices for the option `shape`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ShapeName {
    Text,
    Messages,
    Sharegpt,
    PromptCompletion,
    Alpaca,
    Tokens,
    Preference,
    Unpaired,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    Text(String),
    /// A list of messages in this field, with roles or in ShareGPT's form.
    Messages(String),
    PromptCompletion,
    Alpaca,
    /// Ids in this field. Either all records say which are trained, or none does.
    Tokens {
        field: String,
        has_masks: bool,
    },
    Sequences(SequenceOptions),
    /// A chosen and a rejected answer. The prompt is in this field, or else in one of the usual places.
    Preference(String),
    /// An answer with a label. The prompt or the chat is in this field, or else in one of the usual places.
    Unpaired(String),
}

impl Shape {
    /// In order of preference.
    fn usual() -> [Self; 7] {
        [
            Self::Text("text".into()),
            Self::Messages("messages".into()),
            Self::Messages("conversations".into()),
            Self::PromptCompletion,
            Self::Alpaca,
            Self::Messages("conversation".into()),
            Self::Tokens { field: "input_ids".into(), has_masks: false },
        ]
    }

    /// The main field.
    pub fn field(&self) -> &str {
        match self {
            Self::Text(field) | Self::Messages(field) | Self::Tokens { field, .. } => field,
            Self::Preference(field) | Self::Unpaired(field) => field,
            Self::PromptCompletion => "prompt",
            Self::Alpaca => "instruction",
            Self::Sequences(options) => options.keys.first().map_or("", String::as_str),
        }
    }

    pub fn name(&self) -> ShapeName {
        match self {
            Self::Text(_) | Self::Sequences(_) => ShapeName::Text,
            Self::Messages(_) => ShapeName::Messages,
            Self::PromptCompletion => ShapeName::PromptCompletion,
            Self::Alpaca => ShapeName::Alpaca,
            Self::Tokens { .. } => ShapeName::Tokens,
            Self::Preference(_) => ShapeName::Preference,
            Self::Unpaired(_) => ShapeName::Unpaired,
        }
    }

    pub fn is_chat(&self) -> bool {
        matches!(self, Self::Messages(_) | Self::PromptCompletion | Self::Alpaca) || self.is_preference_data()
    }

    pub fn feedback(&self) -> Feedback {
        match self {
            Self::Preference(_) => Feedback::Pairs,
            Self::Unpaired(_) => Feedback::Labels,
            _ => Feedback::None,
        }
    }

    pub fn is_preference_data(&self) -> bool {
        self.feedback() != Feedback::None
    }

    /// The column that the shape fills without being asked to.
    pub fn own_column(&self) -> Option<(&'static str, ColumnType)> {
        match self.feedback() {
            Feedback::Pairs => Some((MARGIN, ColumnType::Float)),
            Feedback::Labels => Some(("label", ColumnType::Boolean)),
            Feedback::None => None,
        }
    }

    pub fn takes_a_template(&self) -> bool {
        self.is_chat() || matches!(self, Self::Sequences(_))
    }

    pub fn has_masks(&self) -> bool {
        self.is_chat() || matches!(self, Self::Tokens { has_masks: true, .. })
    }

    /// The further fields that a record must have, and those that it may have.
    fn other_fields(&self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Text(_) | Self::Messages(_) | Self::Tokens { .. } => (&[], &[]),
            Self::Sequences(_) => (&[], &["tools"]),
            Self::PromptCompletion => (&["completion"], &["label", "input"]),
            Self::Alpaca => (&["output"], &["input", "history"]),
            Self::Preference(_) => (&[], &["chosen", "rejected", "instruction", MARGIN]),
            Self::Unpaired(_) => (&[], &["completion", "instruction", "input", "output"]),
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        let (required, optional) = self.other_fields();
        let sides = if self.is_chat() { &SIDE_FIELDS[..] } else { &[] };
        let keys = if let Self::Sequences(options) = self { &options.keys[..] } else { &[] };
        let chats = if self.is_preference_data() { &CHAT_FIELDS[..] } else { &[] };
        let questions = if self.feedback() == Feedback::Pairs { &QUESTION_FIELDS[..] } else { &[] };
        std::iter::once(self.field())
            .chain(keys.iter().map(String::as_str))
            .chain(required.iter().chain(optional).chain(sides).chain(chats).chain(questions).copied())
    }

    /// The fields beyond [`Self::fields`] that are looked at if they are there.
    pub fn side_fields(&self) -> impl Iterator<Item = &str> {
        let of_chats = chat::inspected_fields().filter(|_| self.is_chat());
        of_chats.chain(tokens::fields().filter(|_| matches!(self, Self::Tokens { .. })))
    }

    /// The shapes that the options leave open.
    pub fn candidates(options: &RecordOptions) -> Vec<Self> {
        let field = |usual: &str| options.field.clone().unwrap_or(usual.into());
        match (options.shape, &options.field) {
            _ if let Some(sequences) = &options.sequences => vec![Self::Sequences(sequences.clone())],
            (None, None) => Self::usual().into(),
            (None, Some(field)) => vec![Self::Text(field.clone()), Self::Messages(field.clone())],
            (Some(ShapeName::Text), _) => vec![Self::Text(field("text"))],
            (Some(ShapeName::Messages), _) => vec![Self::Messages(field("messages"))],
            (Some(ShapeName::Sharegpt), _) => vec![Self::Messages(field("conversations"))],
            (Some(ShapeName::PromptCompletion), _) => vec![Self::PromptCompletion],
            (Some(ShapeName::Alpaca), _) => vec![Self::Alpaca],
            (Some(ShapeName::Tokens), _) => vec![Self::Tokens { field: field("input_ids"), has_masks: false }],
            (Some(ShapeName::Preference), _) => vec![Self::Preference(field(PROMPT))],
            (Some(ShapeName::Unpaired), _) => vec![Self::Unpaired(field(PROMPT))],
        }
    }

    /// The shape of a store's records, if a job made it from records.
    pub fn in_recipe(recipe: &Recipe) -> Option<Self> {
        let field = recipe.get("field").as_str()?.into();
        Some(match serde_json::from_value(recipe.get("shape").clone()).ok()? {
            ShapeName::Text => Self::Text(field),
            ShapeName::Messages | ShapeName::Sharegpt => Self::Messages(field),
            ShapeName::PromptCompletion => Self::PromptCompletion,
            ShapeName::Alpaca => Self::Alpaca,
            ShapeName::Tokens => Self::Tokens { field, has_masks: recipe.get("has_masks") == true },
            ShapeName::Preference => Self::Preference(field),
            ShapeName::Unpaired => Self::Unpaired(field),
        })
    }

    /// For input that is empty, or whose first record is broken, which is then reported in its turn.
    pub fn assumed(options: &RecordOptions) -> Self {
        Self::candidates(options).remove(0)
    }

    /// The shape that a record shows, or None if it is broken. An error says why it fits no shape.
    pub fn of(record: Record, options: &RecordOptions) -> Option<Result<Self>> {
        let shape = Self::by_its_fields(record, options)?;
        let (Ok(Self::Tokens { field, .. }), Record::Line(bytes) | Record::Json(bytes)) = (&shape, record) else {
            return Some(shape);
        };
        let members = json::members(str::from_utf8(bytes).ok()?, options.max_depth).ok()?;
        let has_ids = members.iter().any(|(name, value)| name == field && value.starts_with('['));
        has_ids.then(|| Ok(Self::Tokens { field: field.clone(), has_masks: tokens::has_mask(&members) }))
    }

    /// Tells from a record's fields whether it is text, a chat or a pair. `None` if it cannot, so the next decides.
    fn by_its_fields(record: Record, options: &RecordOptions) -> Option<Result<Self>> {
        let mut candidates = Self::candidates(options);
        let (Record::Line(bytes) | Record::Json(bytes), 2..) = (record, candidates.len()) else {
            return Some(Ok(candidates.remove(0)));
        };
        let record = str::from_utf8(bytes).ok()?;
        if let Some(field) = &options.field {
            return match json::read_text(record, field, options.max_depth, &mut json::Text::default()) {
                Err(RecordError::NotText(json::A_LIST)) => Some(Ok(candidates.remove(1))),
                found => found.ok().map(|()| Ok(candidates.remove(0))),
            };
        }
        if json::is_list_of_objects(record) {
            return Some(Ok(candidates.remove(1)));
        }
        let members = json::members(record, options.max_depth).ok()?;
        let names: Vec<String> = members.iter().map(|(name, _)| name.clone()).collect();
        let fits = |shape: &Self, has: &dyn Fn(&str) -> bool| {
            has(shape.field()) && shape.other_fields().0.iter().all(|name| has(name))
        };
        candidates.retain(|shape| fits(shape, &|name| names.iter().any(|present| present == name)));
        // A table that has been through JSON has every column in every row.
        let is_filled = |shape: &Self| {
            fits(shape, &|name| members.iter().any(|(present, value)| present == name && *value != "null"))
        };
        if !candidates.is_empty() && !candidates.iter().any(is_filled) {
            return None;
        }
        candidates.retain(is_filled);
        let is_only_a_pair = |chat| {
            let members = json::read_values(record, options.max_depth, |_| true, &mut json::Text::default());
            members.is_ok_and(|members| Row { members, bytes: record.len() }.is_only_a_pair(chat))
        };
        Some(match &candidates[..] {
            [] if is_only_a_pair(None) => Ok(Self::Preference(PROMPT.into())),
            [Self::Messages(field), ..] if is_only_a_pair(Some(field)) => Ok(Self::Preference(PROMPT.into())),
            [] => Err(Error::input(
                Reason::Record("missing_field"),
                format!(
                    "the record has no field \"text\" and is not a chat; {}, or rename fields to fit a `shape`",
                    offer_fields(&names, "text")
                ),
            )),
            [first, ..] => Ok(first.clone()),
        })
    }
}
