//! Contents as strings or as parts, and reasoning as the options want it.

use minijinja::Value;

use crate::chat::capabilities::TemplateCapabilities;
use crate::chat::conversation::{LOSS_KEYS, REASONING_KEYS};
use crate::chat::template::Template;
use crate::chat::values::{entry, pairs, reasoning_part, text_part};
use crate::chat::{Message, Notes, Reasoning, python};

/// Converts a message's content to the form that the template reads: a string, a list of parts, or JSON text.
pub(super) fn adapt(
    message: &mut Message,
    template: &Template,
    capabilities: &TemplateCapabilities,
    notes: &mut Notes,
) {
    let wants_parts = capabilities.wants_parts(message.role());
    if !wants_parts && message.only_text().is_some() {
        return;
    }
    let forms = capabilities.content(message.role());
    let mut is_converted = !capabilities.writes_reasoning_parts && move_reasoning_to_its_key(message);
    if capabilities.writes_reasoning_parts && !capabilities.writes_reasoning {
        is_converted |= move_reasoning_to_a_part(message);
    }
    is_converted |= settle_missing_text(message, capabilities);
    if let Some(parts) = message.parts() {
        let keys = parts.iter().flat_map(pairs).filter(|(_, value)| !value.is_none()).map(|(key, _)| key.to_string());
        let is_ours = |key: &str| matches!(key, "type" | "text" | "thinking") || LOSS_KEYS.contains(&key);
        let is_read = |key: &str| is_ours(key) || forms.nested && template.has_word(key);
        notes.unread_keys.extend(keys.filter(|key| !is_read(key)));
        let is_only_text = |part: &Value| {
            pairs(part).all(|(key, _)| key.as_str().is_some_and(|key| key != "thinking" && is_ours(key)))
        };
        let is_one_text = forms.simple && parts.len() == 1 && is_only_text(&parts[0]);
        if is_one_text || !(forms.nested || wants_parts && parts.len() == 1) {
            let text = joined(&parts, "text");
            message.set("content", text.into());
            is_converted = true;
        }
    } else if let Some(content) = message.get("content") {
        let is_data = message.is_result() && content.as_str().is_none();
        // A number has no place for a mark, and reads the same as a string.
        let is_kept = capabilities.takes_result_objects && content.len().is_some_and(|len| len > 0);
        if is_data && !is_kept {
            let json = python::dumps(content, &python::Layout::default());
            message.set("content", json.map_or(content.clone(), Value::from));
            is_converted = true;
        }
    }
    if let Some(text) = message.get("content").filter(|content| wants_parts && content.as_str().is_some()) {
        message.set("content", [text_part(text.clone())].into());
        is_converted = true;
    }
    // Templates get the first of the keys, which may be an empty one.
    if let Some(reasoning) =
        message.reasoning().filter(|reasoning| Some(*reasoning) != message.first_reasoning()).cloned()
    {
        message.remove("thinking");
        message.set("reasoning_content", reasoning);
        is_converted = true;
    }
    if capabilities.needs_reasoning_key
        && let Some(reasoning) = message.reasoning().filter(|&reasoning| Some(reasoning) != message.get("reasoning"))
    {
        message.set("reasoning", reasoning.clone());
        is_converted = true;
    }
    notes.add_if(is_converted, "converted_contents");
}

/// Gives a reply that has calls and no text the one empty content that the template takes best. Returns whether it did.
fn settle_missing_text(message: &mut Message, capabilities: &TemplateCapabilities) -> bool {
    if !message.has_calls() || message.get("content").is_some_and(Value::is_true) {
        return false;
    }
    if capabilities.writes_empty_text {
        return message.remove("content").is_some();
    }
    let was_a_string = message.get("content").is_some_and(|content| content.as_str().is_some());
    message.set("content", "".into());
    !was_a_string
}

/// The texts under `key` in the parts. A blank line parts two that have no white space between them.
fn joined(parts: &[Value], key: &str) -> String {
    let mut all = String::new();
    for text in parts.iter().filter_map(|part| entry(part, key)).map(|text| text.to_string()) {
        let is_filled = |edge: Option<char>| edge.is_some_and(|edge| !edge.is_whitespace());
        if is_filled(all.chars().next_back()) && is_filled(text.chars().next()) {
            all += "\n\n";
        }
        all += &text;
    }
    all
}

/// Returns whether the message had reasoning parts.
fn move_reasoning_to_its_key(message: &mut Message) -> bool {
    let Some(parts) = message.parts() else { return false };
    let (reasoning, texts): (Vec<_>, Vec<_>) = parts.into_iter().partition(|part| entry(part, "thinking").is_some());
    if reasoning.is_empty() {
        return false;
    }
    let under_a_key = message.reasoning().map(Value::to_string).unwrap_or_default();
    let in_parts = joined(&reasoning, "thinking");
    let all = if under_a_key == in_parts { in_parts } else { under_a_key + &in_parts };
    for key in REASONING_KEYS {
        message.remove(key);
    }
    message.set("reasoning_content", all.into());
    message.set("content", texts.into());
    true
}

/// Returns whether the message had reasoning under a key.
fn move_reasoning_to_a_part(message: &mut Message) -> bool {
    let Some(reasoning) = message.reasoning().filter(|reasoning| reasoning.is_true()).cloned() else { return false };
    let text = message.get("content").filter(|text| text.is_true()).map(|text| text_part(text.clone()));
    let mut parts = message.parts().unwrap_or(text.into_iter().collect());
    let part = reasoning_part(reasoning);
    if !parts.contains(&part) {
        parts.insert(0, part);
    }
    for key in REASONING_KEYS {
        message.remove(key);
    }
    message.set("content", parts.into());
    true
}

fn has_inline_reasoning(message: &Message) -> bool {
    let text = message.parts().map(|parts| joined(&parts, "text").into()).or(message.get("content").cloned());
    let before_the_tag = text.as_ref().and_then(|text| Some(text.as_str()?.split_once("</think>")?.0));
    message.is_reply() && before_the_tag.is_some_and(|before| !matches!(before.trim(), "" | "<think>"))
}

/// Removes a message's reasoning, or writes it before the text in `<think>` tags.
pub(in crate::chat) fn apply_reasoning(message: &mut Message, mode: Reasoning, notes: &mut Notes) {
    if mode == Reasoning::Native {
        return;
    }
    move_reasoning_to_its_key(message);
    let is_contradicted = mode == Reasoning::Strip || message.reasoning().is_some_and(Value::is_true);
    notes.add_if(is_contradicted && has_inline_reasoning(message), "kept_inline_reasoning");
    let Some(reasoning) = message.reasoning().cloned() else { return };
    for key in REASONING_KEYS {
        message.remove(key);
    }
    let block = match mode {
        Reasoning::Inline if reasoning.is_true() => format!("<think>\n{reasoning}\n</think>\n"),
        _ if message.get("content").is_some() || message.has_calls() => return,
        // A reply that was only reasoning has nothing left to learn.
        _ => {
            message.is_trained = false;
            String::new()
        }
    };
    let content = match message.parts() {
        Some(parts) => std::iter::once(text_part(block.into())).chain(parts).collect(),
        None => format!("{block}{}", message.get("content").unwrap_or(&Value::UNDEFINED)).into(),
    };
    message.set("content", content);
}
