//! Finds the message at which a template fails, and the likely cause.

use super::template::{Failure, Template};
use super::values::{entry, function_of};
use super::{ChatRejection, Conversation, Message};

pub(super) fn explain(failure: Failure, template: &Template, chat: &Conversation) -> ChatRejection {
    let place = if failure.is_the_templates_own { None } else { find_cause(&failure, template, chat) };
    ChatRejection::Template(match place {
        Some(place) => format!("{failure}. It fails at {place}"),
        None => failure.to_string(),
    })
}

/// Names what makes the template fail on a chat, for the error message, by rendering ever smaller chats.
fn find_cause(failure: &Failure, template: &Template, chat: &Conversation) -> Option<String> {
    let fails_alike = |chat: &Conversation| template.render(chat, &[]).err().as_ref() == Some(failure);
    let greeting = ["user", "assistant"].map(|role| Message::new(role, "Hello".into()));
    let mut simplest = chat.with_messages(greeting.into());
    super::adapt::to_template(&mut simplest, template, &mut super::Notes::default());
    if fails_alike(&simplest) {
        let is_the_tools = chat.tools.is_some() && !fails_alike(&Conversation { tools: None, ..simplest });
        return Some(match is_the_tools {
            true => "the tools. It may want a JSON schema in which each parameter has a type and a description".into(),
            false => "any chat, so it may need a variable from template_vars".into(),
        });
    }
    let lengths: Vec<usize> = (1..=chat.messages.len()).collect();
    let index = lengths.partition_point(|&length| !fails_alike(&chat.with_messages(chat.messages[..length].into())));
    let message = chat.messages.get(index)?;
    let title = message.title();
    let mut with_one_call = chat.with_messages(chat.messages[..=index].into());
    with_one_call.messages[index].set("tool_calls", message.calls().take(1).collect());
    if message.calls().nth(1).is_some() && !has_broken_arguments(message) && !fails_alike(&with_one_call) {
        return Some(format!("{title}, so it may take only one call in a reply"));
    }
    Some(match likely_cause(message, index.checked_sub(1).map(|before| &chat.messages[before])) {
        Some(cause) => format!("{title}, {cause}"),
        None => title,
    })
}

fn has_broken_arguments(message: &Message) -> bool {
    let is_broken = |text: &str| serde_json::from_str::<serde_json::Map<_, _>>(text).is_err();
    let mut arguments = message.calls().filter_map(|call| entry(&function_of(&call), "arguments"));
    arguments.any(|arguments| arguments.as_str().is_some_and(is_broken))
}

fn likely_cause(message: &Message, before: Option<&Message>) -> Option<&'static str> {
    let role = message.role();
    let has_text = message.get("content").is_some_and(|content| content.is_true());
    Some(match before {
        None if role == "system" => "so it may take no system message",
        Some(_) if role == "system" => "so it may take a system message only at the start",
        None if role != "user" => "so a chat may have to begin with the user",
        _ if has_broken_arguments(message) => "whose arguments are not a JSON object",
        _ if message.has_calls() && has_text && message.reasoning().is_some() => {
            "so it may not take both text and reasoning beside a call"
        }
        Some(before) if message.is_result() && !before.has_calls() && !before.is_result() => "which follows no call",
        _ if message.has_calls() || message.is_result() => "so it may not support tools",
        Some(before) if before.role() == role => {
            "which has the role of the one before, so the two may have to be merged"
        }
        _ if !matches!(role, "user" | "assistant") => "so it may not know that role",
        _ if message.get("content").is_none() => "which has no content",
        _ => return None,
    })
}
