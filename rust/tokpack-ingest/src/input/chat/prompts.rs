//! A prompt and its answer that are fields of their own, and the check that no part of a prompt is left out.

use std::ops::Range;

use tokpack_encode::chat::values::{entry, items, pairs};
use tokpack_encode::chat::{Conversation, Message, Notes, Value, ValueKind};

use super::placing::as_text;
use super::{Result, Row, bad, calls, list, messages, numbered, parse_if_json, refuse_printed_python, transcripts};
use crate::input::names::{
    self, ANSWER_FIELDS, LOG_FIELDS, MEDIA_FIELDS, QUESTION_FIELDS, REASONING_FIELDS, ROLE_KEYS, SYSTEM_FIELDS,
};
use crate::input::{Ambiguity, RecordError};

/// A prompt and a completion.
pub enum Exchange {
    /// Two strings, which no template touches.
    Plain(String, String),
    /// A text that is formatted already, and its trained parts.
    Segments(String, Vec<Range<usize>>),
    Chat(Conversation),
}

impl Exchange {
    /// All that it holds.
    pub fn values(&self) -> Vec<Value> {
        match self {
            Self::Plain(prompt, completion) => vec![prompt.into(), completion.into()],
            Self::Segments(text, _) => vec![text.into()],
            Self::Chat(chat) => values_of(chat),
        }
    }
}

pub(super) fn values_of(chat: &Conversation) -> Vec<Value> {
    chat.messages
        .iter()
        .flat_map(Message::fields)
        .filter(|(key, _)| *key != "role")
        .map(|(_, value)| value.clone())
        .collect()
}

/// A prompt or an answer, as a record has it.
pub(super) enum Given {
    Text(String),
    Messages(Vec<Message>),
}

impl Given {
    pub fn read(value: Value, field: &str, row: &Row, notes: &mut Notes) -> Result<Self> {
        let value = json_messages(&value).unwrap_or(value);
        match value.kind() {
            ValueKind::String => refuse_printed_python(&value, format_args!("the field {field:?}"))
                .map(|()| Self::Text(value.to_string())),
            ValueKind::Number => Ok(Self::Text(value.to_string())),
            ValueKind::Map => messages::read(vec![value].into(), field, row.naming, notes).map(Self::Messages),
            ValueKind::Seq if value.is_true() && as_text(&value).is_some() => match value.len() {
                Some(1) => Ok(Self::Text(as_text(&value).unwrap_or_default())),
                _ => bad(format!(
                    "the field {field:?} has several texts. To take the first, add \".0\" to its name in `fields`. \
                     For a pair, place `chosen` and `rejected` so, and pass None for {field:?}"
                )),
            },
            ValueKind::Seq => messages::read(value, field, row.naming, notes).map(Self::Messages),
            _ => bad(format!("the field {field:?} is neither text nor messages")),
        }
    }

    pub fn into_messages(self, role: &str) -> Vec<Message> {
        match self {
            Self::Text(text) => vec![Message::new(role, text.into())],
            Self::Messages(messages) => messages,
        }
    }
}

/// Whether a value is a list of messages, in a layout that nothing else has.
pub fn are_messages(list: &Value) -> bool {
    let is_message = |item: Value| {
        let has = |key| entry(&item, key).is_some();
        has("role") && (has("content") || has("tool_calls") || has("parts"))
            || has("from") && has("value")
            || has("type") && (has("call_id") || has("summary"))
    };
    list.kind() == ValueKind::Seq && list.is_true() && items(list).all(is_message)
}

/// The messages that a string holds as JSON: a list, or one reply. Any other string is text, even if it is JSON.
pub fn json_messages(value: &Value) -> Option<Value> {
    value.as_str().filter(|text| text.trim_ascii_start().starts_with(['[', '{']))?;
    let parsed = parse_if_json(value.clone());
    let is_a_reply = entry(&parsed, "role").is_some_and(|role| role.as_str() == Some("assistant"));
    Some(if is_a_reply { vec![parsed].into() } else { parsed }).filter(are_messages)
}

impl Row<'_> {
    /// The likeliest field for the record's question.
    pub fn question_field(&self) -> Option<&'static str> {
        let candidates = || QUESTION_FIELDS.into_iter().filter(|name| self.has_key(name));
        // A table's first row may lack its question, and its context is none for that.
        let is_filled = |name: &&str| *name != "context" && self.optional(name).is_some();
        candidates().find(is_filled).or(candidates().next())
    }

    /// The field with the record's answer, if it has one. Fails if it has two.
    pub(super) fn answer_field(&self) -> Result<Option<&'static str>> {
        // A record that lacks the placed prompt too has a layout of its own.
        let is_of_another_layout = self.naming.places("prompt") && !self.has_key("prompt");
        if self.has_key("completion") || self.naming.places("completion") && !is_of_another_layout {
            return Ok(Some("completion"));
        }
        let mut filled = ANSWER_FIELDS.into_iter().filter(|name| self.optional(name).is_some());
        let first = filled.next();
        match (first, filled.find(|other| first.and_then(|first| self.get(first)) != self.get(other))) {
            (Some(first), Some(other)) => Err(RecordError::NeedsOption(Ambiguity::TwoAnswers(first, other))),
            _ => Ok(first.or(ANSWER_FIELDS.into_iter().find(|name| self.has_key(name)))),
        }
    }

    /// The prompt in `field`. As a chat, it is the history and then one question, with any context and input.
    pub(super) fn prompt(&self, field: &str, as_chat: bool, notes: &mut Notes) -> Result<Given> {
        // In a table, an empty instruction is a null.
        let has_only_input = field == "instruction" && self.get(field).is_none() && self.optional("input").is_some();
        let value = if has_only_input { "".into() } else { self.required(field)? };
        let lines = as_text(&value).filter(|_| value.kind() == ValueKind::Seq && value.is_true());
        let turns = value.as_str().filter(|_| as_chat).and_then(|text| transcripts::read_prompt(text, self.naming));
        let value = turns.map(Value::from).or(lines.map(Value::from)).unwrap_or(value);
        let given = Given::read(value, field, self, notes)?;
        let mut question = match given {
            Given::Text(question) if as_chat => question,
            given => return Ok(given),
        };
        let further = |name: &str, question: &str| {
            let text = as_text(&self.optional(name).filter(|_| name != field)?)?;
            // Alpaca's input follows its instruction whatever that says.
            (!text.is_empty() && (field, name) == ("instruction", "input") || !question.contains(text.trim()))
                .then_some(text)
        };
        if let Some(input) = further("input", &question) {
            question = if has_only_input { input } else { format!("{question}\n{input}") };
        }
        if let Some(context) = further("context", &question) {
            question = format!("{context}\n\n{question}");
        }
        let mut all = self.history(notes)?;
        all.push(Message::new("user", question.into()));
        Ok(Given::Messages(all))
    }

    /// The turns before the question, which are pairs of texts or messages.
    fn history(&self, notes: &mut Notes) -> Result<Vec<Message>> {
        let Some(history) = self.optional("history") else { return Ok(Vec::new()) };
        let entries: Vec<Value> = list(history, "history")?.collect();
        if entries.first().is_some_and(|first| first.kind() == ValueKind::Map) {
            return messages::read(entries.into(), "history", self.naming, notes);
        }
        let mut all = Vec::new();
        for pair in entries {
            match &list(pair, "an entry of history")?.collect::<Vec<_>>()[..] {
                [question, answer] if question.as_str().is_some() && answer.as_str().is_some() => {
                    all.extend([Message::new("user", question.clone()), Message::new("assistant", answer.clone())])
                }
                _ => return bad("an entry of history is not a pair of texts"),
            }
        }
        Ok(all)
    }

    pub(super) fn has_transcript_as_prompt(&self, field: &str) -> bool {
        self.get(field).is_some_and(|prompt| {
            prompt.as_str().and_then(|text| transcripts::read_prompt(text, self.naming)).is_some()
        })
    }

    /// The prompt in `field` and the answer in `answer`, or in whichever field has one.
    pub fn exchange(&self, field: &str, answer: Option<&str>, as_chat: bool, notes: &mut Notes) -> Result<Exchange> {
        let is_a_transcript = as_chat && self.has_transcript_as_prompt(field);
        let is_written_as_messages = is_a_transcript
            || self.get(field).is_some_and(|prompt| prompt.as_str().is_none() || json_messages(&prompt).is_some());
        let prompt = self.prompt(field, as_chat, notes)?;
        let name = match answer {
            Some(name) => name,
            None => self.answer_field()?.unwrap_or("answer"),
        };
        let given = if answer.is_none() { self.optional(name) } else { self.get(name) };
        let given = given.map_or_else(|| self.missing(name), Ok)?;
        let given = if is_a_transcript { as_last_turn(given) } else { given };
        let mut reply = self.answer(given.clone(), name, notes)?;
        // The answer to a plain question may be a whole chat as JSON, which the model is to write.
        if let (Given::Messages(messages), Some(text), false) = (&reply, given.as_str(), is_written_as_messages)
            && !messages.first().is_some_and(Message::is_reply)
        {
            reply = Given::Text(text.into());
        }
        self.check_preference(true, notes)?;
        let (prompt, reply) = match (prompt, reply) {
            (Given::Text(prompt), Given::Text(reply)) => {
                return self.check_no_system().map(|()| Exchange::Plain(prompt, reply));
            }
            (prompt, reply) => (prompt.into_messages("user"), reply.into_messages("assistant")),
        };
        let mut all = prompt;
        // A history is trained, as in LLaMA-Factory, and the replies within a prompt are not, as in TRL.
        for earlier in all.iter_mut().filter(|message| is_written_as_messages && message.is_reply()) {
            earlier.is_trained = false;
        }
        all.extend(reply);
        self.add_reasoning(&mut all);
        self.conversation(numbered(all), notes).map(Exchange::Chat)
    }

    /// Reads an answer. An object or a list that only calls the record's own tools is a reply with those calls.
    pub(super) fn answer(&self, given: Value, field: &str, notes: &mut Notes) -> Result<Given> {
        let tools = if given.as_str().is_none() { self.tools(None, &mut Notes::default())? } else { None };
        let Some(calls) = tools.and_then(|tools| calls::of_tools(&given, &tools)) else {
            return Given::read(given, field, self, notes);
        };
        notes.add("converted_calls");
        let reply = Value::from_pairs([("role", "assistant".into()), ("content", "".into()), ("tool_calls", calls)]);
        Given::read(reply, field, self, notes)
    }

    /// Gives the last reply the reasoning that the record has beside it.
    pub(super) fn add_reasoning(&self, messages: &mut [Message]) {
        let reasoning =
            REASONING_FIELDS.iter().find_map(|name| as_text(&self.optional(name)?).filter(|text| !is_a_setting(text)));
        if let (Some(reasoning), Some(reply)) = (reasoning, messages.last_mut().filter(|last| last.is_reply()))
            && !reply.fields().any(|(_, value)| has_text(value, reasoning.trim()))
            && reply.get("reasoning_content").is_none()
        {
            reply.set("reasoning_content", reasoning.into());
        }
    }

    /// Returns the fields that hold a part of the prompt, and whose text is in none of the values that are `read`.
    pub fn parts_left_out(&self, field: &str, beside: Beside, read: impl Fn() -> Vec<Value>) -> Vec<String> {
        let is_a_part = |name: &str| match beside {
            // A log's own `choices` have the reply.
            _ if name == "choices" && self.get("choices.0.message").is_some() => false,
            _ if SYSTEM_FIELDS.contains(&name) || matches!(name, "context" | "history" | "instructions") => true,
            Beside::Chat => name == "instruction",
            _ if name == "source" => self.has_key("target"),
            // The earlier replies from which both sides go on.
            Beside::Pair if name == "tgt" => true,
            Beside::Question if REASONING_FIELDS.contains(&name) => true,
            // These are as likely to name a person, or where the record is from.
            _ => {
                names::is_part_of_a_prompt(name)
                    || QUESTION_FIELDS.contains(&name) && !matches!(name, "user" | "human" | "src")
            }
        };
        let is_left_out = |(key, value): &(Value, Value)| match key.as_str().unwrap_or_default() {
            name if name == field || !value.is_true() || self.naming.paths_into(name).next().is_some() => false,
            name if REASONING_FIELDS.contains(&name) && value.as_str().is_some_and(is_a_setting) => false,
            // H2O's rows are single turns, and each names the one before it.
            "parent_id" => beside != Beside::Chat && self.optional("parent_id").is_some(),
            name if MEDIA_FIELDS.contains(&name) => !is_within(value, &[]),
            name => is_a_part(name) && !is_within(value, &read()),
        };
        pairs(&self.members).filter(is_left_out).map(|(key, _)| key.to_string()).collect()
    }

    /// The fields that hold prose which is in none of the values that are `read`, and is not plainly about the record.
    pub fn unread_prose(&self, read: &[Value]) -> Vec<String> {
        const ABOUT_THE_RECORD: [&str; 11] = [
            "meta", "metadata", "note", "notes", "comment", "comments", "remarks", "source", "license", "citation",
            "title",
        ];
        let is_unread = |(key, value): &(Value, Value)| {
            let name = key.as_str().unwrap_or_default();
            let is_a_label = ABOUT_THE_RECORD.contains(&name) || name == "id" || name.ends_with("_id");
            let is_known = names::is_usual(name) || super::SIDE_FIELDS.contains(&name) || LOG_FIELDS.contains(&name);
            let is_checked = match self.naming.paths_into(name).next() {
                // Whoever picks one entry of a list means to leave the others.
                Some(path) => !path.split('.').any(|step| step == "*" || step.parse::<usize>().is_ok()),
                None => !is_a_label && !is_known,
            };
            is_checked && path_of_unread_prose(value, read).is_some()
        };
        pairs(&self.members).filter(is_unread).map(|(key, _)| key.to_string()).collect()
    }

    /// What to write in `fields` for the text in a field, which for an object is the path to its prose.
    pub fn path_to_text(&self, name: &str) -> String {
        let inner = self.get(name).and_then(|value| path_of_unread_prose(&value, &[]));
        format!("{name}{}", inner.unwrap_or_default())
    }
}

/// An answer that goes on from a transcript is written like that transcript's turns.
pub(super) fn as_last_turn(answer: Value) -> Value {
    answer.as_str().map(|text| transcripts::unmarked(text).into()).unwrap_or(answer)
}

/// The steps from a value to its first sentences that are in none of those that are `read`, if it has any.
fn path_of_unread_prose(value: &Value, read: &[Value]) -> Option<String> {
    const FEWEST_WORDS: usize = 6;
    if let Some(text) = as_text(value) {
        // Chinese and Japanese have no spaces.
        let ideographs = text.chars().filter(|&character| character >= '\u{3040}').count();
        let is_prose = text.split_whitespace().count() + ideographs / 2 >= FEWEST_WORDS;
        return (is_prose && !is_within(value, read)).then(String::new);
    }
    let mut inner = items(value).map(|item| ("*".into(), item)).chain(pairs(value));
    inner.find_map(|(key, inner)| Some(format!(".{key}{}", path_of_unread_prose(&inner, read)?)))
}

/// Whether what stands in a field for reasoning only says how much of it there is.
fn is_a_setting(text: &str) -> bool {
    let settings = ["on", "off", "true", "false", "none", "low", "medium", "high"];
    settings.iter().any(|setting| text.trim().eq_ignore_ascii_case(setting))
}

/// What a record's other fields stand beside, which decides which of them would be a part of its prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Beside {
    Chat,
    Question,
    Pair,
}

/// Whether each text within `part` is within one of the values that are `read`.
pub(super) fn is_within(part: &Value, read: &[Value]) -> bool {
    let is_a_label = |key: &Value| key.as_str().is_some_and(|key| key == "type" || ROLE_KEYS.contains(&key));
    match part.as_str().map(str::trim) {
        Some(text) if text.is_empty() || read.iter().any(|value| has_text(value, text)) => true,
        Some(_) => Some(parse_if_json(part.clone()))
            .is_some_and(|inner| inner.len().is_some() && inner.as_str().is_none() && is_within(&inner, read)),
        None => {
            let members = pairs(part).filter(|(key, _)| !is_a_label(key)).map(|(_, value)| value);
            items(part).chain(members).all(|inner| is_within(&inner, read))
        }
    }
}

fn has_text(value: &Value, text: &str) -> bool {
    match value.as_str() {
        Some(own) => own.contains(text),
        None => items(value).chain(pairs(value).map(|(_, inner)| inner)).any(|inner| has_text(&inner, text)),
    }
}
