//! A reply's tool calls, wherever a data set puts them.

use tokpack_encode::chat::values::{
    entry, function_of, name_of, nested_in_function, pairs, with_entry, with_function, with_key_renamed,
};
use tokpack_encode::chat::{Message, Notes, Value, ValueKind};

use super::{Result, bad, object, objects, parse_if_json};

/// What Llama, Gemini and Anthropic call the arguments.
const OTHER_NAMES_FOR_ARGUMENTS: [&str; 3] = ["parameters", "args", "input"];

/// Reads one call or a list of them, which may be JSON in a string. Each is put inside `function`, unless it is.
pub(super) fn nested(value: Value, message: &Message) -> Result<Vec<Value>> {
    let nest = |call: Value| if entry(&call, "function").is_some() { call } else { nested_in_function(&call) };
    Ok(one_or_many(value, message)?.into_iter().map(nest).collect())
}

fn one_or_many(value: Value, message: &Message) -> Result<Vec<Value>> {
    match parse_if_json(value) {
        list if list.kind() == ValueKind::Seq => objects(list, &format!("the calls of message {}", message.number)),
        one => Ok(vec![object(one, || format!("the call in message {}", message.number))?]),
    }
}

pub(super) fn append(message: &mut Message, calls: Vec<Value>) {
    message.set("tool_calls", message.calls().chain(calls).collect());
}

/// Makes `tool_calls` a list of objects, or removes it if there are none.
pub(super) fn gather(message: &mut Message, notes: &mut Notes) -> Result<()> {
    if let Some(given) = message.get("tool_calls").cloned() {
        let calls = if given.is_true() { one_or_many(given, message)? } else { Vec::new() };
        if calls.is_empty() {
            message.remove("tool_calls");
            notes.add("empty_calls");
        } else {
            message.set("tool_calls", calls.into());
        }
    }
    // OpenAI's older form.
    if !message.has_calls()
        && let Some(call) = message.remove("function_call").filter(Value::is_true)
    {
        append(message, nested(call, message)?);
        notes.add("converted_calls");
    }
    Ok(())
}

/// Gives each call `arguments`, and fails unless it has a name.
pub(super) fn complete(message: &mut Message, notes: &mut Notes) -> Result<()> {
    if !message.has_calls() {
        return Ok(());
    }
    let complete = |call: Value| {
        if name_of(&call).is_none_or(|name| name.as_str().is_none_or(str::is_empty)) {
            return bad(format!("a call in message {} has no `name`", message.number));
        }
        let function = function_of(&call);
        let is_ours = |key: &str| matches!(key, "type" | "id" | "index" | "function" | "name" | "arguments");
        let other_name = OTHER_NAMES_FOR_ARGUMENTS.into_iter().find(|name| entry(&function, name).is_some());
        let completed = match other_name {
            _ if entry(&function, "arguments").is_some() => return Ok(call),
            Some(name) => with_key_renamed(&function, name, "arguments"),
            None if let Some((key, _)) =
                pairs(&function).find(|(key, value)| value.is_true() && !is_ours(&key.to_string())) =>
            {
                return bad(format!("a call in message {} has {key:?}, and no `arguments`", message.number));
            }
            None => with_entry(&function, "arguments", Value::from_pairs::<_, Value, Value>([])),
        };
        notes.add("converted_calls");
        Ok(with_function(&call, completed))
    };
    let calls = message.calls().map(complete).collect::<Result<Value>>()?;
    message.set("tool_calls", calls);
    Ok(())
}
