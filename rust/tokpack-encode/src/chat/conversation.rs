//! The one form that every record's chat is given before a template sees it.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::values::{SmallMap, entry, items, map_of, name_of, pairs};

pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The keys by which data sets say whether to train something. All but `masked` are true where it is trained.
pub const LOSS_KEYS: [&str; 10] = [
    "weight",
    "loss",
    "train",
    "trainable",
    "training",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
    "masked",
];

pub(super) const USUAL_ROLES: [&str; 3] = ["system", "user", "assistant"];

#[derive(Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Not an empty list.
    pub tools: Option<Value>,
    /// The row's own template variables.
    pub variables: Vec<(Value, Value)>,
    /// The size of the record, by which the work allowed to a template grows.
    pub bytes: usize,
}

/// Its `content` is a string or a list of text and reasoning parts. A tool's may be any value.
#[derive(Clone)]
pub struct Message {
    /// In their order, without the null ones. Until one changes, the record and the template share them.
    fields: Arc<SmallMap>,
    /// Its role, if that is one of [`USUAL_ROLES`]. It is asked for often.
    usual_role: Option<&'static str>,
    is_reply: bool,
    /// False where a loss flag says so, and for the replies within a prompt.
    pub is_trained: bool,
    /// Its place in the record's list, from 1, or 0 if it is from another field.
    pub number: usize,
}

pub(super) fn is_tool(role: &str) -> bool {
    matches!(role, "tool" | "ipython" | "function" | "observation" | "environment")
}

impl Message {
    pub fn new(role: &str, content: Value) -> Self {
        Self::with_fields(SmallMap(vec![("role".into(), role.into()), ("content".into(), content)]).into())
    }

    fn with_fields(fields: Arc<SmallMap>) -> Self {
        let mut message = Self { fields, usual_role: None, is_reply: false, is_trained: true, number: 0 };
        message.note_role();
        message
    }

    fn note_role(&mut self) {
        let role = self.fields.get("role").and_then(Value::as_str);
        self.usual_role = USUAL_ROLES.into_iter().find(|&usual| Some(usual) == role);
        self.is_reply = role == Some("assistant");
    }

    pub fn from_map(map: &Value) -> Self {
        let has_no_null = |map: &Arc<SmallMap>| map.0.iter().all(|(_, value)| !value.is_none());
        let fields = map.downcast_object().filter(has_no_null).unwrap_or_else(|| {
            let present = pairs(map).filter(|(_, value)| !value.is_none());
            SmallMap(present.filter_map(|(name, value)| Some((name.as_str()?.into(), value))).collect()).into()
        });
        Self::with_fields(fields)
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.fields.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    #[inline(always)]
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.fields.get(key)
    }

    pub fn set(&mut self, key: &str, value: Value) {
        let SmallMap(fields) = Arc::make_mut(&mut self.fields);
        match fields.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value,
            None => fields.push((key.into(), value)),
        }
        if key == "role" {
            self.note_role();
        }
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let at = self.fields().position(|(name, _)| name == key)?;
        self.usual_role.take_if(|_| key == "role");
        Some(Arc::make_mut(&mut self.fields).0.remove(at).1)
    }

    #[inline]
    pub fn role(&self) -> &str {
        self.usual_role.or_else(|| self.get("role")?.as_str()).unwrap_or_default()
    }

    /// Its text, if it has nothing but that and a usual role, as most messages do.
    #[inline]
    pub fn only_text(&self) -> Option<&str> {
        let has_no_more = self.fields.0.len() == 2 && self.usual_role.is_some();
        self.get("content").filter(|_| has_no_more)?.as_str()
    }

    /// How an error names it.
    pub fn title(&self) -> String {
        let role = self.role().escape_debug();
        match self.number {
            0 => format!("the {role} message"),
            number => format!("message {number} ({role})"),
        }
    }

    #[inline]
    pub fn is_reply(&self) -> bool {
        self.is_reply
    }

    #[inline]
    pub fn is_result(&self) -> bool {
        self.usual_role.is_none() && !self.is_reply && is_tool(self.role())
    }

    pub fn has_calls(&self) -> bool {
        self.get("tool_calls").is_some_and(Value::is_true)
    }

    pub fn calls(&self) -> impl Iterator<Item = Value> + use<> {
        self.get("tool_calls").map(items).into_iter().flatten()
    }

    /// The content's parts, if it is a list of them. A tool's result may be a list of anything.
    pub(super) fn parts(&self) -> Option<Vec<Value>> {
        let content = self.get("content").filter(|content| content.kind() == ValueKind::Seq)?;
        let is_part = |part: &Value| entry(part, "type").is_some_and(|kind| kind.as_str() == Some("text"));
        let parts: Vec<Value> = items(content).collect();
        (!self.is_result() || !parts.is_empty() && parts.iter().all(is_part)).then_some(parts)
    }

    /// What templates get, even if it is empty.
    pub(super) fn first_reasoning(&self) -> Option<&Value> {
        let has_any = self.fields().any(|(key, _)| REASONING_KEYS.contains(&key));
        has_any.then(|| REASONING_KEYS.iter().find_map(|key| self.get(key)))?
    }

    /// The first that is not empty, or else the first.
    pub(super) fn reasoning(&self) -> Option<&Value> {
        let first = self.first_reasoning()?;
        REASONING_KEYS.iter().filter_map(|key| self.get(key)).find(|reasoning| reasoning.is_true()).or(Some(first))
    }

    /// The names and ids that a template may write around a tool's result.
    pub(super) fn labels(&self) -> impl Iterator<Item = Value> {
        let own = ["name", "tool_call_id"].into_iter().filter_map(|key| self.get(key).cloned());
        own.chain(self.calls().flat_map(|call| [name_of(&call), entry(&call, "id")]).flatten())
    }

    /// As transformers hands it to a template, with its reasoning under both of the usual keys.
    pub(super) fn to_value(&self) -> Value {
        let Some(reasoning) = self.first_reasoning() else {
            return match self.fields.0.len() {
                ..=SmallMap::MAX_ENTRIES => Value::from_dyn_object(self.fields.clone()),
                _ => map_of(self.fields.0.clone()),
            };
        };
        let mut message = self.clone();
        let thinking = message.remove("thinking").unwrap_or(reasoning.clone());
        message.set("reasoning_content", reasoning.clone());
        let SmallMap(mut fields) = Arc::unwrap_or_clone(message.fields);
        fields.insert(0, ("thinking".into(), thinking));
        map_of(fields)
    }

    pub(super) fn change_calls(&mut self, change: impl FnMut(Value) -> Value) {
        if self.calls().next().is_some() {
            self.set("tool_calls", self.calls().map(change).collect());
        }
    }
}

impl Conversation {
    pub(super) fn tools(&self) -> impl Iterator<Item = Value> + use<> {
        self.tools.as_ref().map(items).into_iter().flatten()
    }

    /// The same setting, with other messages.
    pub(super) fn with_messages(&self, messages: Vec<Message>) -> Self {
        Self { messages, tools: self.tools.clone(), variables: self.variables.clone(), bytes: self.bytes }
    }
}
