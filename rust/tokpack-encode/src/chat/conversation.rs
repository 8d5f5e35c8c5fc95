//! Messages as transformers hands them to a template.

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};

use super::{Notes, Reasoning, python};

const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<Value>,
    /// The row's own template variables.
    pub variables: Vec<(Value, Value)>,
    /// The size of the record, by which the work allowed to a template grows.
    pub bytes: usize,
}

#[derive(Clone)]
pub struct Message {
    /// In their order, without the null ones.
    fields: Vec<(Value, Value)>,
    /// False for `weight: 0`, and for the messages of a prompt.
    pub is_trained: bool,
}

/// The forms in which a template writes a call's arguments as they are meant.
#[derive(Clone, Copy)]
pub(super) struct ArgumentForms {
    pub object: bool,
    pub string: bool,
}

pub(super) fn pairs(map: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    map.as_object().filter(|_| map.kind() == ValueKind::Map).and_then(|map| map.try_iter_pairs()).into_iter().flatten()
}

/// The map with one entry's value changed.
pub(super) fn with_entry(map: &Value, key: &str, value: Value) -> Value {
    Value::from_pairs(
        pairs(map).map(|(name, old)| if name.as_str() == Some(key) { (name, value.clone()) } else { (name, old) }),
    )
}

fn entry(map: &Value, key: &str) -> Option<Value> {
    map.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// The name of a tool or a call.
fn name_of(call: Value) -> Option<Value> {
    entry(&entry(&call, "function").unwrap_or(call), "name")
}

impl Message {
    pub fn new(role: &str, content: Value) -> Self {
        Self { fields: vec![("role".into(), role.into()), ("content".into(), content)], is_trained: true }
    }

    pub fn from_map(map: &Value) -> Self {
        let mut message = Self { fields: pairs(map).filter(|(_, value)| !value.is_none()).collect(), is_trained: true };
        message.is_trained = message
            .get("weight")
            .is_none_or(|weight| weight.as_str().map_or(weight.is_true(), |text| text.parse() != Ok(0.0)));
        message
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.fields.iter().find(|(name, _)| name.as_str() == Some(key)).map(|(_, value)| value)
    }

    pub fn set(&mut self, key: &str, value: Value) {
        match self.fields.iter_mut().find(|(name, _)| name.as_str() == Some(key)) {
            Some((_, old)) => *old = value,
            None => self.fields.push((key.into(), value)),
        }
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let at = self.fields.iter().position(|(name, _)| name.as_str() == Some(key))?;
        Some(self.fields.remove(at).1)
    }

    pub fn role(&self) -> &str {
        self.get("role").and_then(Value::as_str).unwrap_or_default()
    }

    pub fn is_reply(&self) -> bool {
        self.role() == "assistant"
    }

    /// The first that is not empty, whichever the template will be given.
    pub(super) fn any_reasoning(&self) -> Option<&str> {
        REASONING_KEYS.iter().filter_map(|key| self.get(key)?.as_str()).find(|text| !text.is_empty())
    }

    pub(super) fn has_parts(&self) -> bool {
        self.get("content").is_some_and(|content| content.kind() == ValueKind::Seq)
    }

    pub(super) fn has_calls(&self) -> bool {
        self.get("tool_calls").is_some_and(Value::is_true)
    }

    pub(super) fn reasoning(&self) -> Option<&Value> {
        REASONING_KEYS.iter().find_map(|key| self.get(key))
    }

    /// The content, or the texts of its parts.
    pub(super) fn texts(&self) -> Vec<Value> {
        match self.get("content") {
            Some(parts) if parts.kind() == ValueKind::Seq => {
                parts.try_iter().into_iter().flatten().filter_map(|part| entry(&part, "text")).collect()
            }
            content => content.into_iter().cloned().collect(),
        }
    }

    fn calls(&self) -> impl Iterator<Item = Value> + use<> {
        self.get("tool_calls")
            .filter(|calls| calls.kind() == ValueKind::Seq)
            .and_then(|calls| calls.try_iter().ok())
            .into_iter()
            .flatten()
    }

    pub(super) fn call_names(&self) -> impl Iterator<Item = Value> + use<> {
        self.calls().chain(self.get("function_call").cloned()).filter_map(name_of)
    }

    /// The names and ids that a template may write in the header of a tool's result.
    pub(super) fn labels(&self) -> impl Iterator<Item = Value> {
        let own = ["name", "tool_call_id"].into_iter().filter_map(|key| self.get(key).cloned());
        own.chain(self.call_names()).chain(self.calls().filter_map(|call| entry(&call, "id")))
    }

    /// With `content` in place of its own, if given.
    pub(super) fn to_value(&self, content: Option<Value>) -> Value {
        let mut message = self.clone();
        if let Some(content) = content {
            message.set("content", content);
        }
        if let Some(reasoning) = self.reasoning() {
            let thinking = message.remove("thinking").unwrap_or(reasoning.clone());
            message.fields.insert(0, ("thinking".into(), thinking));
            message.set("reasoning_content", reasoning.clone());
        }
        Value::from_pairs(message.fields)
    }
}

impl Conversation {
    pub(super) fn tool_names(&self) -> impl Iterator<Item = Value> {
        self.tools.iter().filter_map(|tools| tools.try_iter().ok()).flatten().filter_map(name_of)
    }

    pub(super) fn apply_reasoning(&mut self, mode: Reasoning) {
        for message in self.messages.iter_mut().filter(|_| mode != Reasoning::Native) {
            let reasoning = REASONING_KEYS.map(|key| message.remove(key)).into_iter().flatten().find(Value::is_true);
            if let Some(reasoning) = reasoning.filter(|_| mode == Reasoning::Inline) {
                let block = format!("<think>\n{reasoning}\n</think>\n");
                let content = match message.get("content") {
                    Some(parts) if parts.kind() == ValueKind::Seq => {
                        let first = Value::from_pairs([("type", "text"), ("text", &block)]);
                        std::iter::once(first).chain(parts.try_iter().into_iter().flatten()).collect()
                    }
                    content => format!("{block}{}", content.unwrap_or(&Value::UNDEFINED)).into(),
                };
                message.set("content", content);
            }
        }
    }

    /// Puts each call's arguments in a form that the template takes. Returns how many were changed.
    pub(super) fn convert_arguments(&mut self, forms: ArgumentForms) -> u64 {
        let mut changed = 0;
        let convert = |function: &Value| {
            let arguments = entry(function, "arguments")?;
            let converted = match arguments.as_str() {
                Some("") if forms.object && !forms.string => Value::from_pairs::<_, Value, Value>([]),
                Some(text) if forms.object && !forms.string => {
                    Serde(serde_json::from_str::<serde_json::Map<_, _>>(text).ok()?).into()
                }
                None if forms.string && !forms.object => {
                    python::dumps(&arguments, &python::Layout::default()).ok()?.into()
                }
                _ => return None,
            };
            changed += 1;
            Some(with_entry(function, "arguments", converted))
        };
        self.change_calls(convert);
        changed
    }

    /// `convert` gets each call's function, and returns it anew if it changes.
    fn change_calls(&mut self, mut convert: impl FnMut(&Value) -> Option<Value>) {
        for message in self.messages.iter_mut().filter(|message| message.calls().next().is_some()) {
            let calls = message.calls().map(|call| match entry(&call, "function") {
                Some(function) => {
                    convert(&function).map_or(call.clone(), |function| with_entry(&call, "function", function))
                }
                None => convert(&call).unwrap_or(call),
            });
            let calls = calls.collect();
            message.set("tool_calls", calls);
        }
    }

    /// ModelOpt knows only `reasoning_content`, and makes an object of any call's arguments.
    pub(super) fn prepare_as_modelopt(&mut self, mode: Reasoning, notes: &mut Notes) {
        for message in &mut self.messages {
            if let Some(reasoning) =
                message.remove("reasoning_content").filter(|reasoning| mode == Reasoning::Inline && reasoning.is_true())
            {
                notes.null_contents += u64::from(message.get("content").is_none());
                let content = message
                    .get("content")
                    .and_then(|content| python::text_of(content).ok())
                    .unwrap_or_default()
                    .into_owned();
                message.set("content", format!("<think>\n{reasoning}\n</think>\n{content}").into());
            }
        }
        self.change_calls(|function| {
            let arguments = function
                .get_attr("arguments")
                .ok()
                .filter(|found| !matches!(found.kind(), ValueKind::Undefined | ValueKind::Map))?;
            let parsed = arguments.as_str().and_then(|text| serde_json::from_str::<serde_json::Map<_, _>>(text).ok());
            notes.emptied_arguments += u64::from(parsed.is_none() && arguments.is_true());
            Some(with_entry(function, "arguments", Serde(parsed.unwrap_or_default()).into()))
        });
    }
}
