//! What records can leave open: each has two sensible readings, so the user must choose one with an option.

use std::fmt;

/// Beside `text`, any of these may hold what is meant to be trained.
pub const COMPETING_FIELDS: [&str; 13] = [
    "messages",
    "conversations",
    "conversation",
    "chosen",
    "rejected",
    "completion",
    "answer",
    "response",
    "output",
    "labels",
    "completion_mask",
    "assistant_masks",
    "loss_mask",
];

/// Whether the JSON under one of [`COMPETING_FIELDS`] would have something else trained than the whole text.
pub(super) fn competes_with_text(key: &str, json: &str) -> bool {
    match key {
        // Without that mark they are classes.
        "labels" => json.contains("-100"),
        "completion_mask" | "assistant_masks" | "loss_mask" => json.starts_with('[') && json.contains(['0', 'f']),
        _ => !matches!(json, "null" | "NaN" | "\"\"" | "[]" | "{}"),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ambiguity {
    /// The record has `text`, and this one of [`COMPETING_FIELDS`].
    TextBeside(&'static str),
    /// It has a prompt, and this field with more of the question.
    BesideThePrompt(&'static str),
    /// Its prompt and answers are strings, and there is a chat template.
    PlainStrings,
    LabelOfZero,
    UnappliedWeights,
    /// So many of the first records have a control string, such as this one.
    ControlStrings {
        records: u64,
        among: u64,
        example: String,
    },
}

impl fmt::Display for Ambiguity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::TextBeside(rival) => {
                let other_reading = match *rival {
                    "messages" | "conversation" | "conversations" => format!("for the chat, field={rival:?}"),
                    "chosen" | "rejected" => "for pairs whose prompt is the text, shape=\"preference\" and field=\"text\"".into(),
                    "labels" | "completion_mask" | "assistant_masks" | "loss_mask" => "for its input_ids with that mask, shape=\"tokens\"".into(),
                    "output" => "if it also has an \"instruction\" for that output, shape=\"alpaca\"".into(),
                    _ => "to train the answer, name the fields \"prompt\" and \"completion\", and pass shape=\"prompt-completion\"".into(),
                };
                write!(
                    out,
                    "the record has both \"text\" and {rival:?}. For the text alone, pass field=\"text\" (--field text); {other_reading}"
                )
            }
            Self::BesideThePrompt(name) => write!(
                out,
                "the record's {name:?} is not in its prompt, and would be lost. To have it read, rename \"prompt\" to \
                 \"instruction\" and \"completion\" to \"output\"; to train without it, pass shape=\"prompt-completion\""
            ),
            Self::PlainStrings => out.write_str(
                "the prompt and its answer are plain strings, and there is a chat template. \
                 To have the template write them, pass as_chat=True (--as-chat); \
                 to join them as they are, as_chat=False (--no-as-chat)",
            ),
            Self::LabelOfZero => out.write_str(
                "the record's \"label\" is 0 or false. \
                 If it is a class, pass fields={\"label\": None} (--fields label=) to train every record; \
                 if it marks a bad answer, fields={\"weight\": \"label\"} (--fields weight=label) to leave those out, \
                 or shape=\"unpaired\" to keep them for KTO",
            ),
            Self::UnappliedWeights => out.write_str(
                "the record has a weight other than 0 and 1, or asks to train a message that is no reply, \
                 and a loss mask cannot say that. To train its replies in full, pass on_discard=\"warn\" (--on-discard warn); \
                 to apply a record's weight in your own loss, keep=[\"weight\"] or its field's own name; to train every message, train_on=\"all\"",
            ),
            Self::ControlStrings { records, among, example } => write!(
                out,
                "{records} of the first {among} records have a control string, such as {example:?}. \
                 If they are formatted on purpose, pass special_tokens=\"match\" (--special-tokens match) to make tokens of those; \
                 if they only quote them, special_tokens=\"text\""
            ),
        }
    }
}
