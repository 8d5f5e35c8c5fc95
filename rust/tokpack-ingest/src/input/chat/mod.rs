//! The shapes in which data sets hold chats, each turned into one [`Conversation`].
//!
//! Nothing here depends on the template. `naming` gives a record's fields their usual names, with the values
//! that `placing` finds. `logs` unwraps an API's log, `transcripts` a chat in one string, and this file and `prompts` read the fields.
//! `messages` reads each message, `roles` its role, `parts` its content, `calls` its tool calls,
//! `flags` whether it is trained, and `providers` what particular APIs have. `preference` reads pairs and labels,
//! and `verdicts` votes and scores.

mod calls;
mod flags;
mod logs;
mod messages;
mod naming;
mod parts;
mod placing;
pub mod preference;
mod prompts;
mod providers;
mod roles;
mod segments;
mod transcripts;
mod verdicts;

use std::fmt::Display;

use tokpack_encode::chat::values::{entry, function_of, items, pairs, with_function, with_key_renamed};
use tokpack_encode::chat::{ChatRejection, Conversation, LOSS_KEYS, Message, Notes, Value, ValueKind};

pub use self::naming::Naming;
pub use self::placing::{one_for_each_entry, value_at};
use self::prompts::Given;
pub use self::prompts::{Beside, Exchange, are_messages, json_messages};
use super::names::{
    ANSWER_FIELDS, CHOSEN_FIELDS, LOG_FIELDS, MEDIA_FIELDS, REASONING_FIELDS, REJECTED_FIELDS, SYSTEM_FIELDS,
    TOOLBENCH_STEP,
};
use super::{RecordError, json};

type Result<T> = std::result::Result<T, RecordError>;

/// The fields beside the messages that any shape may have.
pub const SIDE_FIELDS: [&str; 4] = ["system", "tools", "documents", "chat_template_kwargs"];
/// The fields that hold the answers of preference data.
pub const PREFERENCE_FIELDS: [&str; 4] = ["chosen", "rejected", "rejected_response", "rejected_messages"];
/// They are false for an answer that is an example of what not to say.
const LABEL_FIELDS: [&str; 2] = ["label", "kto_tag"];
/// These go to the template as variables.
const VARIABLE_FIELDS: [&str; 2] = ["enable_thinking", "reasoning_effort"];
/// Other tools put these into the chat or its mask, each in its own way. They are reported, and not read.
const FOREIGN_FIELDS: [&str; 4] = ["mask", "weights", "completions", "safer_response_id"];
pub const PLAIN_SYSTEM: &str = "a plain prompt has no place for a system message; pass as_chat=True (--as-chat)";

/// Whether a text is a chat with a label such as `Human:` before each turn.
pub fn is_a_transcript(text: &str) -> bool {
    transcripts::read(text, &naming::NO_NAMING).is_some()
}

/// The fields that a chat of any shape is looked at for, beyond its own.
pub fn inspected_fields<'a>() -> impl Iterator<Item = &'a str> {
    let groups: [&[&str]; 12] = [
        &LOSS_KEYS,
        &LABEL_FIELDS,
        &CHOSEN_FIELDS,
        &REJECTED_FIELDS,
        &VARIABLE_FIELDS,
        &FOREIGN_FIELDS,
        &SYSTEM_FIELDS,
        &MEDIA_FIELDS,
        &LOG_FIELDS,
        &ANSWER_FIELDS,
        &REASONING_FIELDS,
        &[
            "functions",
            "toolconfig",
            "history",
            "context",
            "instruction",
            "instructions",
            "unmask",
            "rejected_message",
            "input_text",
            "id",
            "parent_id",
        ],
    ];
    groups.into_iter().flatten().copied().chain(verdicts::fields())
}

/// The members of one record.
#[derive(Clone)]
pub struct Row<'a> {
    pub members: Value,
    pub bytes: usize,
    naming: &'a Naming,
    /// The [`name_bit`] of each member. Dozens of names are looked for in every record, and few are there.
    name_bits: u128,
}

fn name_bit(name: &str) -> u128 {
    let edge = |byte: Option<&u8>| usize::from(*byte.unwrap_or(&0));
    1 << ((name.len() * 31 + edge(name.as_bytes().first()) * 7 + edge(name.as_bytes().last())) % 128)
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

fn list<N: Display + Copy>(value: Value, name: N) -> Result<impl Iterator<Item = Value> + use<N>> {
    let value = parse_if_json(value);
    refuse_printed_python(&value, name)?;
    if value.kind() == ValueKind::Seq { Ok(items(&value)) } else { bad(format!("{name} is not a list")) }
}

/// Whether a string is messages as Python prints them, which is what pandas writes to a CSV file.
pub fn is_printed_python(text: &str) -> bool {
    let keys = ["'role': '", "'from': '"];
    let start = text.trim_start_matches(['[', '{']);
    let begins_so = ["'role'", "'from'", "'content'", "'value'", "'messages'"].iter().any(|key| start.starts_with(key));
    begins_so && start.len() < text.len() && keys.iter().any(|key| text.contains(key))
}

fn refuse_printed_python(value: &Value, name: impl Display) -> Result<()> {
    match value.as_str().is_some_and(is_printed_python) {
        true => {
            bad(format!("{name} has messages as Python prints them, which is not JSON. Write them with json.dumps"))
        }
        false => Ok(()),
    }
}

fn objects(value: Value, name: &str) -> Result<Vec<Value>> {
    list(value, name)?.map(|item| object(item, || format!("an entry of {name}"))).collect()
}

impl Row<'_> {
    /// A record whose fields keep their names.
    pub fn as_it_is(members: Value, bytes: usize) -> Self {
        Self { members, bytes, naming: &naming::NO_NAMING, name_bits: u128::MAX }
    }

    /// Whether the record has that field, even as a null.
    pub fn has_key(&self, name: &str) -> bool {
        self.name_bits & name_bit(name) != 0 && self.members.get_attr(name).is_ok_and(|value| !value.is_undefined())
    }

    /// Returns the field of that name or, for a name with dots, the nested one. A null counts as absent.
    pub fn get(&self, path: &str) -> Option<Value> {
        let is_a_plain_name = path.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        match is_a_plain_name {
            true if self.name_bits & name_bit(path) == 0 => None,
            true => present(self.members.get_attr(path).ok()?),
            false => present(value_at(&self.members, path)?),
        }
    }

    fn required(&self, path: &str) -> Result<Value> {
        self.get(path).map_or_else(|| self.missing(path), Ok)
    }

    fn missing<T>(&self, path: &str) -> Result<T> {
        let own = self.naming.fields.get(path).and_then(|own| own.first()).map_or(path, String::as_str);
        match self.has_preference_answers() {
            true => Err(RecordError::Preference),
            false => bad(format!("the field {own:?} is missing, null or empty")),
        }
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
        // InstructLab trains every message of such a record.
        let is_unmasked = self.get("unmask").as_ref().and_then(flags::number_of).is_some_and(|flag| flag != 0.0);
        // NeMo then trains the user's turns.
        let masks_replies = self.get("mask").is_some_and(|speaker| speaker.as_str() == Some("Assistant"));
        notes.add_if(is_unmasked || masks_replies, "unapplied_weights");
        self.note_unread(&FOREIGN_FIELDS, notes);
        Ok(is_trained)
    }

    fn note_unread(&self, names: &[&str], notes: &mut Notes) {
        // NeMo's `mask` names the speaker who is not trained, as a user never is.
        let says_something =
            |value: Value| value.is_true() && value.as_str() != Some("User") || value.kind() == ValueKind::Bool;
        let given = names.iter().filter(|name| self.get(name).is_some_and(says_something));
        notes.unread_keys.extend(given.map(|name| (*name).into()));
    }

    /// The chat in `field`. If it ends without a reply, an answer beside it is that reply.
    pub fn messages(&self, field: &str, notes: &mut Notes) -> Result<Conversation> {
        let mut messages = messages::read(self.required(field)?, field, self.naming, notes)?;
        let has_own_answer = messages.last().is_some_and(Message::is_reply);
        if !PREFERENCE_FIELDS.contains(&field) {
            self.check_preference(has_own_answer, notes)?;
        }
        if !has_own_answer
            && let Some(name) = self.answer_field()?.filter(|name| *name != field)
            && let Some(answer) = self.optional(name)
        {
            messages.extend(self.answer(answer, name, notes)?.into_messages("assistant"));
            messages = numbered(messages);
        }
        if self.is_one_step_of_toolbench(&messages) {
            messages.iter_mut().rev().skip(1).for_each(|earlier| earlier.is_trained = false);
        }
        if self.naming.places("reasoning") {
            self.add_reasoning(&mut messages);
        }
        if !messages.iter().any(Message::is_reply)
            && let Some(stranger) = messages.iter().rfind(|message| !roles::is_known(message))
            && !self.naming.roles.values().any(|role| role == stranger.role())
        {
            return Err(roles::unknown(stranger));
        }
        self.conversation(messages, notes)
    }

    /// ToolBench has a record for each step of a task, with the steps before it, and trains only that step.
    fn is_one_step_of_toolbench(&self, messages: &[Message]) -> bool {
        let has_an_action = |reply: &Message| {
            reply.get("content").and_then(Value::as_str).is_some_and(|text| text.contains("\nAction Input:"))
        };
        self.get("id").is_some_and(|id| id.as_str().is_some_and(|id| id.starts_with(TOOLBENCH_STEP)))
            && messages.last().is_some_and(has_an_action)
    }

    /// The text of a list that has just one message, if that is how xtuner or ms-swift keep text for pre-training.
    /// Among chats, a lone reply is more likely a broken one.
    pub fn lone_text(&self, field: &str, is_among_chats: bool) -> Option<Value> {
        let messages = self.get(field).filter(|list| list.kind() == ValueKind::Seq && list.len() == Some(1))?;
        let message = Message::from_map(&items(&messages).next()?);
        let is_empty = |key| message.get(key).is_some_and(|value| !value.is_true());
        if is_empty("input") && !message.get("system").is_some_and(Value::is_true) {
            return message.get("output").filter(|text| text.as_str().is_some()).cloned();
        }
        let is_text = message.role() == roles::PRETRAINING || message.is_reply() && !is_among_chats;
        message.get("content").filter(|text| is_text && text.as_str().is_some() && !message.has_calls()).cloned()
    }

    fn check_no_system(&self) -> Result<()> {
        if self.optional("system").is_some() { bad(PLAIN_SYSTEM) } else { Ok(()) }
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

    fn conversation(&self, mut messages: Vec<Message>, notes: &mut Notes) -> Result<Conversation> {
        // GLM-4 has the tools in its system message.
        let in_a_message =
            messages.first_mut().filter(|first| first.role() == "system").and_then(|first| first.remove("tools"));
        if self.members.len() == Some(1) && in_a_message.is_none() {
            return Ok(Conversation { messages, bytes: self.bytes, ..Conversation::default() });
        }
        if let Some(system) = self.optional("system").filter(|system| system.len() != Some(0))
            && messages.first().is_some_and(|first| first.role() != "system")
        {
            messages.insert(0, messages::system(system, notes)?);
        }
        let mut variables = Vec::new();
        let own = self.optional("chat_template_kwargs").map(|own| object(own, || "chat_template_kwargs".into()));
        let own = own.transpose()?.unwrap_or_default();
        variables.extend(pairs(&own));
        for name in VARIABLE_FIELDS.into_iter().filter(|name| entry(&own, name).is_none()) {
            // A table has a boolean as text, which a template would take for true.
            let as_boolean = |value: Value| match flags::number_of(&value) {
                Some(number) if name == "enable_thinking" => (number != 0.0).into(),
                _ => value,
            };
            variables.extend(self.optional(name).map(|value| (name.into(), as_boolean(value))));
        }
        // A column of that name may just as well hold something else.
        if let Some(documents) = self.optional("documents").and_then(|list| objects(list, "documents").ok()) {
            variables.push(("documents".into(), documents.into()));
        }
        let tools = self.tools(in_a_message, notes)?.filter(|tools| !spells_out_tools(&messages, tools));
        if let Some(tools) = &tools {
            messages.iter_mut().try_for_each(|message| calls::read_from_text(message, tools, notes))?;
        }
        Ok(Conversation { messages, tools, variables, bytes: self.bytes })
    }

    fn tools(&self, in_a_message: Option<Value>, notes: &mut Notes) -> Result<Option<Value>> {
        let given = self
            .optional("tools")
            .or(in_a_message.filter(Value::is_true))
            .or_else(|| entry(&self.get("toolconfig")?, "tools"));
        let mut tools: Vec<Value> = match (given, self.optional("functions")) {
            // LMFlow has one empty string for no tools.
            (Some(tools), _) if tools.kind() == ValueKind::Seq && !items(&tools).any(|tool| tool.is_true()) => {
                Vec::new()
            }
            (Some(tools), _) => objects(tools, "tools")?.into_iter().flat_map(providers::declared_tools).collect(),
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

/// Whether the system message has the tools' whole definitions, as in Hermes' data. The template would add them again.
fn spells_out_tools(messages: &[Message], tools: &Value) -> bool {
    let system = messages.first().filter(|first| first.role() == "system").and_then(|first| first.get("content"));
    let has_schemas = |system: &&Value| system.as_str().is_some_and(|text| text.contains("properties"));
    system.filter(has_schemas).is_some_and(|system| prompts::is_within(tools, std::slice::from_ref(system)))
}

fn numbered(mut messages: Vec<Message>) -> Vec<Message> {
    for (message, number) in messages.iter_mut().zip(1..) {
        message.number = number;
    }
    messages
}
