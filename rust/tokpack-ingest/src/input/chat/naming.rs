//! Gives a record's fields their usual names: by the option `fields`, and from other spellings and synonyms.

use std::collections::BTreeMap;

use serde::Deserialize;
use tokpack_encode::chat::values::{entry, items, map_of, pairs};
use tokpack_encode::chat::{Value, ValueKind};

use super::placing::{fields_in, placed};
use super::{Result, Row, bad, name_bit, parse_if_json, transcripts, verdicts};
use crate::input::names::{self, CHAT_FIELDS, CHOSEN_FIELDS, REJECTED_FIELDS, SYSTEM_FIELDS, folded};

/// The caller's own names for fields and roles.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Naming {
    /// For a usual name, the record's own fields that are joined to make it. With none, that field is ignored.
    pub fields: BTreeMap<String, Vec<String>>,
    pub roles: BTreeMap<String, String>,
}

/// What `fields` can place within each message.
const MESSAGE_KEYS: [&str; 2] = ["role", "content"];

pub(super) static NO_NAMING: Naming = Naming { fields: BTreeMap::new(), roles: BTreeMap::new() };

impl Naming {
    /// Whether `fields` says where that field is.
    pub fn places(&self, usual: &str) -> bool {
        self.fields.get(usual).is_some_and(|own| !own.is_empty())
    }

    /// The records' own names for the fields that are placed.
    pub fn own_fields(&self) -> impl Iterator<Item = &str> {
        self.of_records().flat_map(|(_, own)| own).flat_map(|path| fields_in(path))
    }

    /// The paths in `fields` that reach into one of a record's own fields.
    pub(super) fn paths_into(&self, name: &str) -> impl Iterator<Item = &String> {
        let reaches_in = move |path: &&String| path.split_once('.').is_some_and(|(outer, _)| folded(outer) == name);
        self.of_records().flat_map(|(_, own)| own).filter(reaches_in)
    }

    /// The usual name of a member, unless `fields` takes that name away from it.
    pub fn usual_name(&self, key: &str) -> Option<String> {
        let key = folded(key);
        match self.fields.iter().find(|(_, own)| own.iter().any(|own| folded(own) == key)) {
            Some((usual, _)) => Some(usual.clone()),
            None => (!self.fields.contains_key(&*key)).then(|| key.into()),
        }
    }

    fn of_records(&self) -> impl Iterator<Item = (&String, &Vec<String>)> {
        self.fields.iter().filter(|(usual, own)| own.is_empty() || !MESSAGE_KEYS.contains(&usual.as_str()))
    }

    /// `fields` as the caller wrote it.
    pub fn fields_as_json(&self) -> serde_json::Value {
        let json = |own: &[String]| match own {
            [] | [_] => serde_json::json!(own.first()),
            _ => serde_json::json!(own),
        };
        self.fields.iter().map(|(usual, own)| (usual.clone(), json(own))).collect()
    }
}

/// The members of a record, whose keys are folded.
pub(super) struct Members(pub Vec<(Value, Value)>);

impl<'a> Row<'a> {
    /// The record with its fields under their usual names, and without those that are ignored.
    pub fn named(given: Value, bytes: usize, naming: &'a Naming) -> Result<Self> {
        let is_a_plain_chat = |messages: Value| verdicts::candidates(&messages).is_none();
        if given.len() == Some(1) && naming.fields.is_empty() && entry(&given, "messages").is_some_and(is_a_plain_chat)
        {
            return Ok(Self { members: given, bytes, naming, name_bits: name_bit("messages") });
        }
        let mut members = Members::folded(&given)?;
        let is_named = |key: &str| {
            naming.of_records().any(|(usual, _)| usual == key) || naming.own_fields().any(|own| folded(own) == key)
        };
        members.0.retain(|(key, _)| !key.as_str().is_some_and(is_named));
        for (usual, own) in naming.of_records() {
            members.0.extend(placed(&given, usual, own)?.map(|value| (usual.as_str().into(), value)));
        }
        members.unwrap_log(&given, naming);
        members.rename_synonyms(naming);
        members.read_transcript(naming);
        members.zip_turns();
        members.apply_verdict(naming)?;
        members.name_lone_rejected_message();
        members.unwrap_chats();
        let name_bits = members.0.iter().filter_map(|(key, _)| key.as_str()).fold(0, |bits, key| bits | name_bit(key));
        let entries = members.0.into_iter().filter_map(|(key, value)| Some((key.as_str()?.into(), value)));
        Ok(Self { members: map_of(entries.collect()), bytes, naming, name_bits })
    }
}

impl Members {
    fn folded(given: &Value) -> Result<Self> {
        let mut members = Self(Vec::with_capacity(given.len().unwrap_or(0)));
        for (key, value) in pairs(given) {
            let name = folded(key.as_str().unwrap_or_default());
            // The search is kept from a record's metadata, of which there may be thousands.
            let earlier = names::is_usual(&name).then(|| members.get(&name)).flatten();
            match earlier.filter(|earlier| earlier.is_true()) {
                Some(earlier) if value.is_true() && *earlier != value => {
                    return bad(format!("two fields are named {name:?}, apart from case and spaces"));
                }
                Some(_) => {}
                None if Some(&*name) == key.as_str() => members.0.push((key, value)),
                None => members.0.push((name.as_ref().into(), value)),
            }
        }
        Ok(members)
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().rfind(|(key, _)| key.as_str() == Some(name)).map(|(_, value)| value)
    }

    pub fn is_filled(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value.is_true() && value.len().is_some())
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.0.retain(|(key, _)| key.as_str() != Some(name));
        self.0.push((name.into(), value));
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        if from != to {
            self.0.retain(|(key, _)| key.as_str() != Some(to));
            self.0.iter_mut().filter(|(key, _)| key.as_str() == Some(from)).for_each(|(key, _)| *key = to.into());
        }
    }

    fn rename_synonyms(&mut self, naming: &Naming) {
        let first_filled = |members: &Self, names: &[&'static str]| {
            let is_open = !naming.places(names[0]);
            names.iter().copied().take(if is_open { names.len() } else { 1 }).find(|name| members.is_filled(name))
        };
        if let Some(system) = first_filled(self, &SYSTEM_FIELDS) {
            self.rename(system, "system");
        } else if self.is_filled("instructions") && self.has_messages() && !naming.places("system") {
            // OpenAI's Responses have it so.
            self.rename("instructions", "system");
        }
        // Without a chosen side, the rejected one goes with the record's chat, and keeps its name.
        if let (Some(chosen), Some(rejected)) =
            (first_filled(self, &CHOSEN_FIELDS), first_filled(self, &REJECTED_FIELDS))
        {
            self.rename(chosen, "chosen");
            self.rename(rejected, "rejected");
        }
    }

    /// Makes messages of a chat that is one string with a label before each turn.
    fn read_transcript(&mut self, naming: &Naming) {
        let read = |field: &'static str| Some((field, transcripts::read(self.get(field)?.as_str()?, naming)?));
        // Some corpora keep plain text in `contents`.
        let Some((field, messages)) = CHAT_FIELDS.into_iter().filter(|field| *field != "contents").find_map(read)
        else {
            return;
        };
        self.set(field, messages.into());
        if let Some(system) = self.get("system").and_then(Value::as_str) {
            self.set("system", transcripts::without_label(system, naming).into());
        }
    }

    /// OpenPipe has the rejected reply so, beside the chosen chat.
    fn name_lone_rejected_message(&mut self) {
        if self.is_filled("rejected_message") {
            self.rename("rejected_message", "rejected_response");
        }
    }

    /// Makes one chat of a list of questions and a list of as many answers. ERNIE may have a `label` for each,
    /// and in its preference data the last question has no answer there.
    fn zip_turns(&mut self) {
        let texts = |name: &str| {
            let list = self.get(name).filter(|list| list.kind() == ValueKind::Seq)?;
            items(list).map(|item| item.as_str().is_some().then_some(item)).collect::<Option<Vec<_>>>()
        };
        let both = |names: [&'static str; 2]| Some((names, texts(names[0])?, texts(names[1])?));
        let found = both(["prompt", "completion"]).or_else(|| both(["src", "tgt"]));
        let unanswered = usize::from(self.get("sort").is_some());
        let take_turns = |questions: &[Value], answers: &[Value]| questions.len() == answers.len() + unanswered;
        let Some((names, questions, answers)) =
            found.filter(|(_, one, other)| !one.is_empty() && take_turns(one, other))
        else {
            return;
        };
        let labels =
            self.get("label").filter(|list| list.kind() == ValueKind::Seq && list.len() == Some(answers.len()));
        let mut weights = items(labels.unwrap_or(&Value::UNDEFINED));
        let mut messages = Vec::new();
        let mut answers = answers.into_iter();
        for question in questions {
            messages.push(Value::from_pairs([("role", "user".into()), ("content", question)]));
            let Some(answer) = answers.next() else { break };
            let reply = [("role", "assistant".into()), ("content", answer)].into_iter();
            messages.push(Value::from_pairs(reply.chain(weights.next().map(|weight| ("weight", weight)))));
        }
        let used = [names[0], names[1], if labels.is_some() { "label" } else { names[0] }];
        self.0.retain(|(key, _)| !key.as_str().is_some_and(|key| used.contains(&key)));
        self.set("messages", messages.into());
    }

    pub fn has_messages(&self) -> bool {
        let is_a_list = |name: &str| self.get(name).is_some_and(|value| value.kind() == ValueKind::Seq);
        CHAT_FIELDS.iter().any(|name| self.is_filled(name)) || is_a_list("input") || is_a_list("output")
    }

    /// A prompt or a side may be a whole record, with its messages and tools, and that may be JSON in a string.
    fn unwrap_chats(&mut self) {
        let mut beside = Vec::new();
        for (key, value) in &mut self.0 {
            let may_be_a_record = value.kind() == ValueKind::Map
                || value.as_str().is_some_and(|text| text.starts_with('{') && text.contains("\"messages\""));
            if !may_be_a_record || !matches!(key.as_str(), Some("prompt" | "input" | "chosen" | "rejected")) {
                continue;
            }
            let record = parse_if_json(value.clone());
            if let Some(messages) = entry(&record, "messages").filter(super::prompts::are_messages) {
                let names = ["system", "tools", "functions"].into_iter();
                beside.extend(names.filter_map(|name| Some((name, entry(&record, name)?))));
                *value = messages;
            }
        }
        for (name, value) in beside {
            if value.is_true() && !self.is_filled(name) {
                self.0.push((name.into(), value));
            }
        }
    }
}
