//! The shapes in which data sets hold chats, each turned into one [`Conversation`].
//!
//! Nothing here depends on the template. This file reads a record's fields, `messages` each message and its role,
//! `parts` its content, `calls` its tool calls, and `flags` whether it is trained. `preference` reads pairs and labels.

mod calls;
mod flags;
mod messages;
mod parts;
pub mod preference;

use std::collections::BTreeMap;

use tokpack_encode::chat::values::{entry, function_of, items, pairs, with_function, with_key_renamed};
use tokpack_encode::chat::{ChatRejection, Conversation, LOSS_KEYS, Message, Notes, Value, ValueKind};

use super::{RecordError, json};

type Result<T> = std::result::Result<T, RecordError>;

/// The fields beside the messages that any shape may have.
pub const SIDE_FIELDS: [&str; 4] = ["system", "tools", "documents", "chat_template_kwargs"];
/// The fields that hold the answers of preference data.
pub const PREFERENCE_FIELDS: [&str; 4] = ["chosen", "rejected", "rejected_response", "rejected_messages"];
/// They are false for an answer that is an example of what not to say.
const LABEL_FIELDS: [&str; 2] = ["label", "kto_tag"];
/// Other tools put these into the chat or its mask, each in its own way. They are reported, and not read.
const FOREIGN_FIELDS: [&str; 12] = [
    "system_prompt",
    "systemInstruction",
    "system_instruction",
    "enable_thinking",
    "mask",
    "weights",
    "image",
    "images",
    "video",
    "videos",
    "audio",
    "audios",
];
/// These are reported beside a list of messages: an answer if the list ends without one, and a history always.
const ANSWER_FIELDS: [&str; 4] = ["completion", "response", "output", "answer"];
/// These are reported beside a question and its answer.
const CONTEXT_FIELDS: [&str; 4] = ["context", "reasoning", "reasoning_content", "thinking"];
const PLAIN_SYSTEM: &str = "a plain prompt has no place for the field \"system\"; pass as_chat=True (--as-chat)";

/// The fields that say whether a chat is trained, and those that are reported if they are not read.
pub fn inspected_fields<'a>() -> impl Iterator<Item = &'a str> {
    let groups: [&[&str]; 7] = [
        &LOSS_KEYS,
        &LABEL_FIELDS,
        &PREFERENCE_FIELDS,
        &FOREIGN_FIELDS,
        &ANSWER_FIELDS,
        &CONTEXT_FIELDS,
        &["functions", "history"],
    ];
    groups.into_iter().flatten().copied()
}

/// Where the fields of a record are, by their usual names. None ignores a field.
pub type FieldNames = BTreeMap<String, Option<String>>;

/// The members of one record.
pub struct Row {
    pub members: Value,
    pub bytes: usize,
}

/// A prompt and a completion.
pub enum Exchange {
    /// Two strings, which no template touches.
    Plain(Value, Value),
    Chat(Conversation),
}

fn bad<T>(cause: impl Into<String>) -> Result<T> {
    Err(RecordError::BadChat(cause.into()))
}

fn unsupported<T>(cause: String) -> Result<T> {
    Err(RecordError::Refused(ChatRejection::Unsupported(cause)))
}

/// pandas writes NaN for what is missing.
fn present(value: Value) -> Option<Value> {
    let is_nan = value.is_number() && f64::try_from(value.clone()).is_ok_and(f64::is_nan);
    (!value.is_undefined() && !value.is_none() && !is_nan).then_some(value)
}

/// Tables hold values of mixed types as JSON in strings.
fn parse_if_json(value: Value) -> Value {
    value.as_str().and_then(|text| json::read_value(text).ok()).unwrap_or(value)
}

fn object(value: Value, name: impl FnOnce() -> String) -> Result<Value> {
    let value = parse_if_json(value);
    if value.kind() == ValueKind::Map { Ok(value) } else { bad(format!("{} is not an object", name())) }
}

fn list(value: Value, name: &str) -> Result<impl Iterator<Item = Value> + use<>> {
    let value = parse_if_json(value);
    if value.kind() == ValueKind::Seq { Ok(items(&value)) } else { bad(format!("{name} is not a list")) }
}

fn objects(value: Value, name: &str) -> Result<Vec<Value>> {
    list(value, name)?.map(|item| object(item, || format!("an entry of {name}"))).collect()
}

impl Row {
    /// Returns the field of that name or, for a name with dots, the nested one. A null counts as absent.
    pub fn get(&self, path: &str) -> Option<Value> {
        let nested = || path.split('.').try_fold(self.members.clone(), |value, key| present(value.get_attr(key).ok()?));
        self.members.get_attr(path).ok().and_then(present).or_else(|| path.contains('.').then(nested)?)
    }

    fn required(&self, path: &str) -> Result<Value> {
        match self.get(path) {
            Some(value) => Ok(value),
            None if self.has_preference_answers() => Err(RecordError::Preference),
            None => bad(format!("the field {path:?} is missing or null")),
        }
    }

    fn text(&self, name: &str) -> Result<Value> {
        let value = self.required(name)?;
        if value.as_str().is_some() { Ok(value) } else { bad(format!("the field {name:?} is not text")) }
    }

    /// A field that is absent, null or empty counts as not there.
    fn optional(&self, name: &str) -> Option<Value> {
        self.get(name).filter(|value| value.as_str() != Some(""))
    }

    /// Whether `chosen` or `rejected` holds an answer, and is not just a flag or empty.
    fn has_preference_answers(&self) -> bool {
        let mut answers = PREFERENCE_FIELDS.iter().filter_map(|name| self.get(name));
        answers.any(|answer| answer.len().is_some_and(|length| length > 0))
    }

    /// This record with its fields under their usual names, and without those that are ignored.
    pub fn with_usual_names(&self, names: &FieldNames) -> Self {
        let is_named = |key: &str| names.iter().any(|(usual, own)| usual == key || own.as_deref() == Some(key));
        let others = pairs(&self.members).filter(|(key, _)| !key.as_str().is_some_and(is_named));
        let renamed = names.iter().filter_map(|(usual, own)| Some((usual.as_str().into(), self.get(own.as_ref()?)?)));
        Self { members: Value::from_pairs(others.chain(renamed)), bytes: self.bytes }
    }

    /// Whether its `label` is 0 or false, which may be a class or may mark a bad answer.
    pub fn has_label_of_zero(&self) -> bool {
        self.optional("label").as_ref().and_then(flags::number_of) == Some(0.0)
    }

    /// Whether the record's own loss flags let it be trained.
    pub fn loss_flags_allow_training(&self, notes: &mut Notes) -> Result<bool> {
        flags::is_trained(|key| self.get(key), || "the record".into(), notes)
    }

    /// Whether anything of the record may be trained, going by its own loss flags and labels.
    pub fn is_trained(&self, notes: &mut Notes) -> Result<bool> {
        if self.members.len() == Some(1) {
            return Ok(true);
        }
        let mut is_trained = self.loss_flags_allow_training(notes)?;
        for (name, label) in LABEL_FIELDS.iter().filter_map(|name| Some((name, self.optional(name)?))) {
            match flags::number_of(&label) {
                Some(0.0) if is_trained => {
                    notes.add("labelled_bad");
                    is_trained = false;
                }
                Some(0.0 | 1.0) => {}
                _ => notes.unread_keys.push((*name).into()),
            }
        }
        self.note_unread(&FOREIGN_FIELDS, notes);
        Ok(is_trained)
    }

    fn note_unread(&self, names: &[&str], notes: &mut Notes) {
        let says_something = |value: Value| value.is_true() || value.kind() == ValueKind::Bool;
        let given = names.iter().filter(|name| self.get(name).is_some_and(says_something));
        notes.unread_keys.extend(given.map(|name| (*name).into()));
    }

    pub fn messages(&self, field: &str, notes: &mut Notes) -> Result<Conversation> {
        let messages = messages::read(self.required(field)?, field, notes)?;
        let has_own_answer = messages.last().is_some_and(Message::is_reply);
        if !PREFERENCE_FIELDS.contains(&field) {
            self.check_preference(has_own_answer, notes)?;
        }
        if !has_own_answer {
            self.note_unread(&ANSWER_FIELDS, notes);
        }
        if field != "history" {
            self.note_unread(&["history"], notes);
        }
        self.conversation(messages, notes)
    }

    /// A record with chosen and rejected answers is fine-tuning data only if it also has an answer of its own.
    fn check_preference(&self, has_own_answer: bool, notes: &mut Notes) -> Result<()> {
        if self.members.len() == Some(1) || !self.has_preference_answers() {
            return Ok(());
        }
        notes.add("unread_preferences");
        if has_own_answer { Ok(()) } else { Err(RecordError::Preference) }
    }

    /// With no conversion, and with nothing from the row but its tools.
    pub fn messages_as_they_are(&self, field: &str) -> Result<Conversation> {
        let messages: Vec<_> = objects(self.required(field)?, field)?.iter().map(Message::from_map).collect();
        let tools = self.get("tools").filter(Value::is_true).map(|tools| objects(tools, "tools")).transpose()?;
        if messages.is_empty() {
            return bad("the chat is empty");
        }
        Ok(Conversation { messages, tools: tools.map(Value::from), variables: Vec::new(), bytes: self.bytes })
    }

    /// Alpaca's fields for further parts of a question, where the prompt in `field` does not have them.
    pub fn parts_outside_the_prompt(&self, field: &str) -> impl Iterator<Item = &'static str> {
        let is_in_the_prompt = move |part: &Value| {
            let prompt = self.get(field);
            prompt.as_ref().and_then(Value::as_str).zip(part.as_str()).is_some_and(|(all, part)| all.contains(part))
        };
        let is_lost = move |name: &&str| self.get(name).is_some_and(|part| part.is_true() && !is_in_the_prompt(&part));
        ["input", "history"].into_iter().filter(move |name| *name != field).filter(is_lost)
    }

    /// `field` is where the prompt is.
    pub fn prompt_and_completion(&self, field: &str, notes: &mut Notes) -> Result<Exchange> {
        let prompt = self.required(field)?;
        let completion = self.required("completion")?;
        self.check_preference(true, notes)?;
        self.note_unread(&CONTEXT_FIELDS, notes);
        notes.unread_keys.extend(self.parts_outside_the_prompt(field).map(Into::into));
        if prompt.as_str().is_some() && completion.as_str().is_some() {
            if self.optional("system").is_some() {
                return bad(PLAIN_SYSTEM);
            }
            return Ok(Exchange::Plain(prompt, completion));
        }
        let mut listed = |value: Value, name, role| match value.as_str() {
            Some(_) => Ok(vec![Message::new(role, value)]),
            None => messages::read(value, name, notes),
        };
        let mut all = listed(prompt, field, "user")?;
        for reply in all.iter_mut().filter(|message| message.is_reply()) {
            reply.is_trained = false;
        }
        all.extend(listed(completion, "completion", "assistant")?);
        self.conversation(numbered(all), notes).map(Exchange::Chat)
    }

    pub fn alpaca(&self, notes: &mut Notes) -> Result<Conversation> {
        let mut all = self.alpaca_prompt()?;
        all.push(Message::new("assistant", self.text("output")?));
        self.check_preference(true, notes)?;
        self.note_unread(&CONTEXT_FIELDS, notes);
        self.conversation(numbered(all), notes)
    }

    /// The history, and then the question.
    fn alpaca_prompt(&self) -> Result<Vec<Message>> {
        let mut all = Vec::new();
        let history = self.optional("history").map(|history| list(history, "history")).transpose()?;
        for pair in history.into_iter().flatten() {
            let pair: Vec<Value> = list(pair, "an entry of history")?.collect();
            match &pair[..] {
                [question, answer] if question.as_str().is_some() && answer.as_str().is_some() => {
                    all.extend([Message::new("user", question.clone()), Message::new("assistant", answer.clone())])
                }
                _ => return bad("an entry of history is not a pair of texts"),
            }
        }
        let instruction = self.text("instruction")?;
        let question = match self.optional("input") {
            Some(input) if input.len().is_some() => format!("{instruction}\n{}", self.text("input")?).into(),
            Some(number) => format!("{instruction}\n{number}").into(),
            None => instruction,
        };
        all.push(Message::new("user", question));
        Ok(all)
    }

    fn conversation(&self, mut messages: Vec<Message>, notes: &mut Notes) -> Result<Conversation> {
        if self.members.len() == Some(1) {
            return Ok(Conversation { messages, bytes: self.bytes, ..Conversation::default() });
        }
        if let (Some(system), Some(first)) = (self.optional("system"), messages.first()) {
            if first.role() != "system" {
                messages.insert(0, messages::system(system, notes)?);
            } else if first.get("content") != Some(&system) {
                notes.unread_keys.push("system".into());
            }
        }
        let mut variables = Vec::new();
        if let Some(own) = self.optional("chat_template_kwargs") {
            variables.extend(pairs(&object(own, || "chat_template_kwargs".into())?));
        }
        // A column of that name may just as well hold something else.
        if let Some(documents) = self.optional("documents").and_then(|list| objects(list, "documents").ok()) {
            variables.push(("documents".into(), documents.into()));
        }
        Ok(Conversation { messages, tools: self.tools(notes)?, variables, bytes: self.bytes })
    }

    fn tools(&self, notes: &mut Notes) -> Result<Option<Value>> {
        let mut tools = match (self.optional("tools"), self.optional("functions")) {
            (Some(tools), _) => objects(tools, "tools")?,
            // OpenAI's older name for them.
            (None, Some(functions)) if let Ok(functions) = objects(functions.clone(), "functions") => {
                notes.counts.push(("converted_tools", functions.len() as u64));
                let tool = |function| Value::from_pairs([("type", "function".into()), ("function", function)]);
                functions.into_iter().map(tool).collect()
            }
            _ => return Ok(None),
        };
        for tool in &mut tools {
            let function = function_of(tool);
            // Anthropic's name for them.
            if entry(&function, "input_schema").is_some() && entry(&function, "parameters").is_none() {
                *tool = with_function(tool, with_key_renamed(&function, "input_schema", "parameters"));
                notes.add("converted_tools");
            }
        }
        // Some templates explain how to call tools even for an empty list.
        notes.add_if(tools.is_empty(), "empty_tools");
        Ok((!tools.is_empty()).then(|| tools.into()))
    }
}

fn numbered(mut messages: Vec<Message>) -> Vec<Message> {
    for (message, number) in messages.iter_mut().zip(1..) {
        message.number = number;
    }
    messages
}
