//! A list of messages in any of its layouts, with the roles that templates know.

use tokpack_encode::chat::values::{entry, items, pairs, type_with_no_json_form};
use tokpack_encode::chat::{LOSS_KEYS, Message, Notes, REASONING_KEYS, Value, ValueKind};

use super::{Naming, Result, bad, calls, flags, list, object, parse_if_json, parts, providers, roles, unsupported};
use crate::input::names::{ROLE_KEYS, folded};

/// The keys of an entry that is a whole exchange.
const QUESTION_KEYS: [&str; 6] = ["human", "user", "input", "question", "prompt", "query"];
const ANSWER_KEYS: [&str; 6] = ["assistant", "gpt", "bot", "output", "answer", "response"];
const NO_TRANSCRIPT: &str = "the messages are one string that is no transcript, which begins with a label such as \
    \"User:\" and has one such as \"Assistant:\" too. If its speakers have other names, give them in `roles`";
/// axolotl's flags for stretches of a message.
const DETAIL_KEYS: [&str; 2] = ["train_detail", "training_detail"];

/// Reads a list of messages in any supported layout, and gives all of them OpenAI's roles and tool calls.
pub(super) fn read(given: Value, field: &str, naming: &Naming, notes: &mut Notes) -> Result<Vec<Message>> {
    if let Some(messages) = read_if_plain(&given, naming) {
        return Ok(messages);
    }
    let mut messages: Vec<Message> = Vec::new();
    // MOSS has an object of numbered turns.
    let is_a_turn = |(key, _): (Value, Value)| key.as_str().is_some_and(|key| key.starts_with("turn_"));
    let has_turns = given.kind() == ValueKind::Map && pairs(&given).all(is_a_turn);
    let given = if has_turns { in_order_of_their_numbers(&given) } else { given };
    // Nothing but `fields` says that a list of texts, or of pairs of them, is a chat.
    let takes_bare_texts = naming.places("messages");
    if takes_bare_texts && given.as_str().is_some_and(|text| !text.trim_start().starts_with('[')) {
        return bad(NO_TRANSCRIPT);
    }
    let name = format_args!("the field {field:?}");
    let turns = list(given, name)?;
    let turns = turns.flat_map(|item| {
        let is_a_pair = takes_bare_texts && item.kind() == ValueKind::Seq;
        let pair = is_a_pair.then(|| items(&item)).into_iter().flatten();
        pair.chain((!is_a_pair).then_some(item))
    });
    for (item, number) in turns.zip(1..) {
        let is_an_answer = messages.last().is_some_and(|last| last.role() == "user" || last.is_result());
        let mut message = match takes_bare_texts && is_a_bare_text(&item) {
            true => Message::new(if is_an_answer { "assistant" } else { "user" }, item),
            false => Message::from_map(&object(item, || format!("message {number}"))?),
        };
        message.number = number;
        if is_plain(&message, naming) {
            push(message, false, &mut messages, notes)?;
            continue;
        }
        let has_fixed_roles = message.get("role").is_none() && message.get("from").is_some();
        let is_an_item = message.get("role").is_none() && message.get("type").is_some();
        providers::read_item(&mut message, notes)?;
        providers::read_parts(&mut message);
        providers::read_response_keys(&mut message);
        let result = providers::split_call_from_observation(&mut message);
        if !roles::name_keys(&mut message, naming) {
            message = split_exchange(message, naming, &mut messages, notes)?;
        }
        let given_role = roles::name_role(&mut message, has_fixed_roles, naming, notes)?;
        let is_a_call = message.role() == roles::CALL;
        if is_a_call {
            calls::read_from_content(&mut message)?;
        }
        let later = if message.is_reply() { providers::split_at_results(&mut message, notes)? } else { Vec::new() };
        // ShareGPT's function_call is a turn of its own.
        let goes_on = is_an_item && message.is_reply() && (is_a_call || message.get("content").is_none());
        add(message, goes_on || given_role == "tool_call", &mut messages, notes)?;
        later.into_iter().chain(result).try_for_each(|message| add(message, false, &mut messages, notes))?;
    }
    messages.retain(|message| {
        !is_only_reasoning(message) || message.fields().any(|(key, value)| key != "role" && value.is_true())
    });
    Ok(messages)
}

/// Whether an entry of a chat is what was said, and not a message as JSON.
fn is_a_bare_text(item: &Value) -> bool {
    let names_a_role = |message: Value| ROLE_KEYS.iter().any(|key| entry(&message, key).is_some());
    item.as_str().is_some() && !names_a_role(parse_if_json(item.clone()))
}

fn in_order_of_their_numbers(turns: &Value) -> Value {
    let mut turns: Vec<_> = pairs(turns).map(|(key, turn)| (key.to_string(), turn)).collect();
    turns.sort_by_key(|(key, _)| (key.len(), key.clone()));
    turns.into_iter().map(|(_, turn)| turn).filter(|turn| !turn.is_none()).collect()
}

/// Whether it is what most messages are: a usual role and a string, with no names of the user's to look for.
fn is_plain(message: &Message, naming: &Naming) -> bool {
    message.only_text().is_some() && naming.roles.is_empty() && naming.fields.is_empty()
}

/// Returns the messages of a list that has only plain ones, which need no conversion.
fn read_if_plain(given: &Value, naming: &Naming) -> Option<Vec<Message>> {
    let items = given.downcast_object_ref::<Vec<Value>>()?;
    let mut messages = Vec::with_capacity(items.len());
    for (item, number) in items.iter().zip(1..) {
        let mut message = Some(Message::from_map(item)).filter(|message| is_plain(message, naming))?;
        message.number = number;
        messages.push(message);
    }
    Some(messages)
}

/// Reads the calls, flags and parts of a message that has its role. `goes_on` joins it to a reply before it.
fn add(mut message: Message, goes_on: bool, messages: &mut Vec<Message>, notes: &mut Notes) -> Result<()> {
    calls::gather(&mut message, notes)?;
    read_flags(&mut message, notes)?;
    let results = parts::read(&mut message, notes)?;
    calls::complete(&mut message, notes)?;
    check(&message)?;

    let was_only_results = !results.is_empty() && !message.get("content").is_some_and(Value::is_true);
    messages.extend(results);
    if was_only_results { Ok(()) } else { push(message, goes_on, messages, notes) }
}

/// Appends a message, or joins it to the reply before it if the two are one turn.
fn push(message: Message, goes_on: bool, messages: &mut Vec<Message>, notes: &mut Notes) -> Result<()> {
    match messages.last_mut().filter(|last| last.is_reply() && message.is_reply()) {
        // Results are matched to the calls of one reply, so calls with no result between them must be one.
        Some(reply) if goes_on || is_only_reasoning(reply) || reply.has_calls() && message.has_calls() => {
            join_replies(reply, message, notes)
        }
        _ => {
            messages.push(message);
            Ok(())
        }
    }
}

fn is_only_reasoning(message: &Message) -> bool {
    message.is_reply() && message.get("content").is_none() && !message.has_calls()
}

/// The message for a record's own field `system`.
pub(super) fn system(content: Value, notes: &mut Notes) -> Result<Message> {
    let mut message = Message::new("system", entry(&content, "parts").unwrap_or(content));
    parts::read(&mut message, notes)?;
    match message.get("content").map(Value::kind) {
        Some(ValueKind::String | ValueKind::Seq) => Ok(message),
        _ => bad("the field \"system\" is not text"),
    }
}

/// Appends the question of a pair such as `{human, assistant}`, and returns its reply, which keeps any further keys.
fn split_exchange(
    mut pair: Message,
    naming: &Naming,
    messages: &mut Vec<Message>,
    notes: &mut Notes,
) -> Result<Message> {
    let key_of = |role: &str, usual: &[&str]| {
        let own = naming.roles.iter().filter(|(_, meant)| *meant == role).map(|(own, _)| folded(own));
        let mut names = own.chain(usual.iter().map(|&name| name.into()));
        names.find_map(|name| pair.fields().map(|(key, _)| key).find(|key| folded(key) == name).map(String::from))
    };
    let (Some(question), Some(answer)) = (key_of("user", &QUESTION_KEYS), key_of("assistant", &ANSWER_KEYS)) else {
        return bad(format!(
            "message {} has no `role` or `from`; {}. If two of them say whose it is and what it says, pass \
             fields={{\"role\": ..., \"content\": ...}}. If they are speakers, name them in `roles`",
            pair.number,
            its_keys(&pair)
        ));
    };
    let system = pair.remove("system").filter(Value::is_true).map(|content| ("system", content));
    for (role, content) in system.into_iter().chain(pair.remove(&question).map(|content| ("user", content))) {
        let mut message = Message::new(role, content);
        message.number = pair.number;
        parts::read(&mut message, notes)?;
        check(&message)?;
        messages.push(message);
    }
    let content = pair.remove(&answer).unwrap_or_default();
    pair.set("role", "assistant".into());
    pair.set("content", content);
    notes.add("converted_roles");
    Ok(pair)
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

/// ms-swift and OpenAI's Responses give a reply's reasoning, its text and each of its calls a message of their own.
fn join_replies(reply: &mut Message, message: Message, notes: &mut Notes) -> Result<()> {
    let has_flag = |message: &Message| LOSS_KEYS.iter().any(|key| message.get(key).is_some());
    if is_only_reasoning(reply) && !has_flag(reply) {
        reply.is_trained = message.is_trained;
    }
    // The flag of the first call stands for those after it.
    let inherits = !has_flag(&message) && (reply.has_calls() || is_only_reasoning(reply));
    if reply.is_trained != message.is_trained && !inherits {
        let fix = "They make one reply, so give them the same flag";
        return unsupported(format!(
            "only one of messages {} and {} is to be trained. {fix}",
            reply.number, message.number
        ));
    }
    if message.has_calls() {
        calls::append(reply, message.calls().collect());
    }
    for (key, value) in message.fields().filter(|(key, _)| !matches!(*key, "role" | "tool_calls")) {
        let is_text = key == "content" || REASONING_KEYS.contains(&key);
        match reply.get(key) {
            Some(_) if is_text && !value.is_true() => {}
            Some(own) if is_text && own.is_true() => reply.set(key, parts::joined(own, value)),
            Some(own) if !is_text => notes.unread_keys.extend((own != value).then(|| key.into())),
            _ => reply.set(key, value.clone()),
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

pub(super) fn its_keys(message: &Message) -> String {
    let keys = message.fields().take(20).map(|(key, _)| key.chars().take(60).collect());
    format!("its keys are {:?}", keys.collect::<Vec<String>>())
}
