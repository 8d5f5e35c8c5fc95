//! Finds the keys of a chat that neither tokpack nor the template reads.

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object};
use parking_lot::Mutex;

use super::conversation::{LOSS_KEYS, REASONING_KEYS};
use super::samples::{self, LABEL, OTHER, says};
use super::template::Template;
use super::values::pairs;
use super::{Conversation, Message, Notes, adapt};

/// A key that no template knows. One that reads it writes whole messages.
const UNKNOWN: &str = "Punknown";

/// The keys that a template looks up in messages, each with the message's role.
#[derive(Debug, Default)]
pub(super) struct KeysRead(BTreeSet<(String, String)>);

/// A message that records what is looked up in it.
#[derive(Debug)]
struct Watched {
    role: String,
    fields: Value,
    read: Arc<Mutex<KeysRead>>,
}

impl Object for Watched {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.read.lock().0.insert((self.role.clone(), key.to_string()));
        self.fields.get_item(key).ok().filter(|value| !value.is_undefined())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(pairs(&self.fields).map(|(key, _)| key).collect())
    }
}

impl KeysRead {
    /// Finds which keys of a message the template reads, by rendering sample chats that record each access.
    pub fn detect(template: &Template) -> Self {
        let read = Arc::new(Mutex::new(Self::default()));
        let (question, reply) = (says("user", OTHER), says("assistant", OTHER));
        let call = samples::calls(&samples::call(LABEL));
        let chats = [
            vec![question.clone(), reply.clone()],
            vec![says("system", OTHER), question.clone(), reply.clone(), question.clone(), reply.clone()],
            vec![question, call, says("tool", OTHER), reply],
        ];
        for messages in chats {
            let has_calls = messages.iter().any(Message::has_calls);
            let tools = has_calls.then(|| samples::tools(&samples::tool()));
            let mut chat = Conversation { messages, tools, ..Conversation::default() };
            adapt::to_template(&mut chat, template, &mut Notes::default());
            let watch = |message: &Message| {
                let mut message = message.clone();
                message.set(UNKNOWN, OTHER.into());
                Value::from_object(Watched {
                    role: message.role().into(),
                    fields: message.to_value(),
                    read: read.clone(),
                })
            };
            // A template that fails has still shown what it read until then.
            let _ = template.render_values(&chat, chat.messages.iter().map(watch).collect(), &[]);
        }
        std::mem::take(&mut read.lock())
    }

    fn has(&self, role: &str, key: &str) -> bool {
        // The samples do not have every role. For the others, what is read in any message counts.
        let is_sampled = matches!(role, "system" | "user" | "assistant" | "tool");
        self.0.iter().any(|(with, read)| (with == role || !is_sampled) && (read == key || read == UNKNOWN))
    }

    pub fn has_reasoning(&self) -> bool {
        REASONING_KEYS.iter().any(|key| self.has("assistant", key))
    }
}

pub(super) fn note_unread(chat: &Conversation, template: &Template, notes: &mut Notes) {
    for message in &chat.messages {
        let is_ours = |key: &str| match key {
            "role" | "content" => true,
            "name" | "tool_call_id" => message.is_result(),
            "tool_calls" => message.is_reply(),
            _ => LOSS_KEYS.contains(&key) || REASONING_KEYS.contains(&key) && message.is_reply(),
        };
        let keys = message.fields().map(|(key, _)| key);
        let unread = keys.filter(|key| !is_ours(key) && !template.keys_read().has(message.role(), key));
        notes.unread_keys.extend(unread.map(Into::into));
    }
    let variables = chat.variables.iter().map(|(name, _)| name.to_string());
    notes.unread_keys.extend(variables.filter(|name| !template.has_word(name)));
}
