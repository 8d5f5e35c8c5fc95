//! A list of messages in any of its layouts, with the roles that templates know.

use tokpack_encode::chat::values::{entry, pairs, type_with_no_json_form};
use tokpack_encode::chat::{Message, Notes, REASONING_KEYS, Value, ValueKind};

use super::{Result, bad, calls, flags, list, object, parts, unsupported};

/// A message of this role is one or more calls, as JSON. It stands for a reply.
const CALL_ROLES: [&str; 2] = ["function_call", "tool_call"];
const RESULT_ROLES: [&str; 3] = ["tool_response", "function_response", "tool_result"];
/// ShareGPT's other speakers, and their roles.
const SPEAKERS: [(&str, &str); 8] = [
    ("human", "user"),
    ("user", "user"),
    ("gpt", "assistant"),
    ("assistant", "assistant"),
    ("system", "system"),
    ("developer", "developer"),
    ("observation", "tool"),
    ("tool", "tool"),
];
/// The keys of an entry that is a whole exchange.
const QUESTION_KEYS: [&str; 3] = ["human", "user", "input"];
const ANSWER_KEYS: [&str; 4] = ["assistant", "gpt", "bot", "output"];
/// axolotl's flags for stretches of a message.
const DETAIL_KEYS: [&str; 2] = ["train_detail", "training_detail"];

/// Reads a list of messages in any supported layout, and gives all of them OpenAI's roles and tool calls.
pub(super) fn read(given: Value, field: &str, notes: &mut Notes) -> Result<Vec<Message>> {
    let mut messages: Vec<Message> = Vec::new();
    for (item, number) in list(given, &format!("the field {field:?}"))?.zip(1..) {
        let mut message = Message::from_map(&object(item, || format!("message {number}"))?);
        message.number = number;
        if message.get("role").is_none() && message.get("from").is_none() {
            message = split_exchange(message, &mut messages, notes)?;
        }
        let joins_the_reply_before = message.role() == "tool_call";
        name_role(&mut message, notes)?;
        calls::gather(&mut message, notes)?;
        read_flags(&mut message, notes)?;
        let results = parts::read(&mut message, notes)?;
        calls::complete(&mut message, notes)?;
        check(&message)?;

        let was_only_results = !results.is_empty() && !message.get("content").is_some_and(Value::is_true);
        messages.extend(results);
        match messages.last_mut() {
            Some(reply) if joins_the_reply_before && reply.is_reply() => join_calls(reply, message, notes)?,
            _ if was_only_results => {}
            _ => messages.push(message),
        }
    }
    Ok(messages)
}

/// The message for a record's own field `system`.
pub(super) fn system(content: Value, notes: &mut Notes) -> Result<Message> {
    let mut message = Message::new("system", content);
    parts::read(&mut message, notes)?;
    match message.get("content").map(Value::kind) {
        Some(ValueKind::String | ValueKind::Seq) => Ok(message),
        _ => bad("the field \"system\" is not text"),
    }
}

/// Appends the question of a pair such as `{human, assistant}`, and returns its reply, which keeps any further keys.
fn split_exchange(mut pair: Message, messages: &mut Vec<Message>, notes: &mut Notes) -> Result<Message> {
    let key_among = |keys: &[&'static str]| keys.iter().copied().find(|key| pair.get(key).is_some());
    let (Some(question), Some(answer)) = (key_among(&QUESTION_KEYS), key_among(&ANSWER_KEYS)) else {
        return bad(format!("message {} has no `role` or `from`; {}", pair.number, its_keys(&pair)));
    };
    let system = pair.remove("system").filter(Value::is_true).map(|content| ("system", content));
    for (role, content) in system.into_iter().chain(pair.remove(question).map(|content| ("user", content))) {
        let mut message = Message::new(role, content);
        message.number = pair.number;
        parts::read(&mut message, notes)?;
        check(&message)?;
        messages.push(message);
    }
    let content = pair.remove(answer).unwrap_or_default();
    pair.set("role", "assistant".into());
    pair.set("content", content);
    notes.add("converted_roles");
    Ok(pair)
}

/// Gives the message a `role` and `content`, or calls, in place of ShareGPT's keys and the roles of other tools.
fn name_role(message: &mut Message, notes: &mut Notes) -> Result<()> {
    let is_sharegpt = message.get("role").is_none();
    let given = if is_sharegpt { message.remove("from") } else { message.get("role").cloned() }.unwrap_or_default();
    let number = message.number;
    let Some(name) = given.as_str().filter(|name| !name.is_empty()) else {
        return bad(format!("message {number} has no `role` or `from` that is a name"));
    };
    let is_call = CALL_ROLES.contains(&name);
    let role = match SPEAKERS.iter().find(|(speaker, _)| *speaker == name) {
        _ if is_call => "assistant",
        _ if RESULT_ROLES.contains(&name) => "tool",
        Some((_, role)) if is_sharegpt => role,
        None if is_sharegpt => {
            let known = SPEAKERS.map(|(speaker, _)| speaker);
            return bad(format!("message {number} is from {name:?}, who is none of {known:?}"));
        }
        _ if let Some(meant) = misspelled(name) => {
            return bad(format!("message {number} has the role {name:?}, where templates know {meant:?}"));
        }
        _ => return Ok(()),
    };
    notes.add_if(!is_sharegpt, "converted_roles");
    message.set("role", role.into());
    if let Some(content) = is_sharegpt.then(|| message.remove("value")).flatten() {
        message.set("content", content);
    }
    if let Some(content) = message.get("content").filter(|content| is_call && content.is_true()).cloned() {
        message.set("content", "".into());
        message.set("tool_calls", calls::nested(content, message)?.into());
    }
    Ok(())
}

/// The usual role that this one seems to stand for. A template would write it as it is, and its replies go untrained.
fn misspelled(role: &str) -> Option<&'static str> {
    if matches!(role, "user" | "assistant") {
        return None;
    }
    let letters = role.trim_matches(|character: char| !character.is_alphabetic());
    let aliases = ["model", "bot", "ai", "chatbot", "chatgpt", "agent"].map(|alias| (alias, "assistant"));
    let mut known = SPEAKERS.into_iter().chain(aliases).filter(|(_, meant)| *meant != "tool");
    known.find(|(name, _)| name.eq_ignore_ascii_case(letters)).map(|(_, meant)| meant).filter(|meant| *meant != role)
}

fn read_flags(message: &mut Message, notes: &mut Notes) -> Result<()> {
    if message.fields().all(|(key, _)| matches!(key, "role" | "content")) {
        return Ok(());
    }
    let number = message.number;
    if let Some(key) = DETAIL_KEYS.iter().find(|key| message.get(key).is_some_and(Value::is_true)) {
        let fix = "tokpack trains a message whole or not at all, so use `train` in its place";
        return unsupported(format!("message {number} has `{key}`. {fix}"));
    }
    // Only for a reply is it news that it is not trained.
    let mut of_others = Notes::default();
    let counted = if message.is_reply() { &mut *notes } else { &mut of_others };
    message.is_trained = flags::is_trained(|key| message.get(key).cloned(), || format!("message {number}"), counted)?;
    let asks_to_be_trained = message.get("train").and_then(flags::number_of).is_some_and(|flag| flag != 0.0);
    notes.add_if(asks_to_be_trained && !message.is_reply(), "unapplied_weights");
    Ok(())
}

/// ms-swift gives each call a message of its own, after the reply's text if it has one.
fn join_calls(reply: &mut Message, message: Message, notes: &mut Notes) -> Result<()> {
    if reply.is_trained != message.is_trained {
        let fix = "They make one reply, so give them the same flag";
        return unsupported(format!(
            "only one of messages {} and {} is to be trained. {fix}",
            reply.number, message.number
        ));
    }
    calls::append(reply, message.calls().collect());
    for (key, value) in message.fields().filter(|(key, _)| !matches!(*key, "role" | "content" | "tool_calls")) {
        match reply.get(key) {
            None => reply.set(key, value.clone()),
            Some(own) if own != value => notes.unread_keys.push(key.into()),
            Some(_) => {}
        }
    }
    Ok(())
}

fn check(message: &Message) -> Result<()> {
    let number = message.number;
    match message.get("content") {
        Some(content) if content.as_str().is_some() => Ok(()),
        Some(content) if let Some(name) = no_json_form(content) => unsupported(format!(
            "the content of message {number} is of the type {name}, which is not text. Make it a string"
        )),
        Some(content) if matches!(content.kind(), ValueKind::Number | ValueKind::Bool) && !message.is_result() => {
            bad(format!("the content of message {number} is not text"))
        }
        Some(_) => Ok(()),
        None if message.has_calls() || REASONING_KEYS.iter().any(|key| message.get(key).is_some()) => Ok(()),
        None => bad(format!("message {number} has no content; {}", its_keys(message))),
    }
}

fn no_json_form(content: &Value) -> Option<String> {
    let (key, _) = pairs(content).next()?;
    type_with_no_json_form(&format!("{key} {}", entry(content, key.as_str()?)?)).map(Into::into)
}

fn its_keys(message: &Message) -> String {
    let keys = message.fields().take(20).map(|(key, _)| key.chars().take(60).collect());
    format!("its keys are {:?}", keys.collect::<Vec<String>>())
}
