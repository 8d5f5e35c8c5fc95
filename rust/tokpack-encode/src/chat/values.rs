//! Reads and changes the maps and lists that templates work on. A value is never changed in place.

use std::sync::{Arc, LazyLock};

use compact_str::CompactString;
use memchr::memmem::Finder;
use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectExt, ValueKind};

/// The only key of the map that stands for a value with no form in JSON, such as a timestamp. It holds the type's name.
pub const NO_JSON_FORM: &str = "tokpack_no_json_form";

/// A map with a few string keys. It hashes nothing, so it is quicker to make than minijinja's own.
#[derive(Clone, Debug)]
pub(super) struct SmallMap(pub Vec<(CompactString, Value)>);

impl SmallMap {
    /// A map with more entries is too slow to search.
    pub const MAX_ENTRIES: usize = 8;

    /// Where this is inlined with a literal key, the comparison needs no call.
    #[inline(always)]
    pub fn get(&self, key: &str) -> Option<&Value> {
        for (name, value) in &self.0 {
            if key == name.as_str() {
                return Some(value);
            }
        }
        None
    }
}

impl Object for SmallMap {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.mapped_key_value_enumerator(|map| {
            Box::new(map.0.iter().map(|(name, value)| (name.as_str().into(), value.clone())))
        })
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.0.len())
    }
}

/// A map of entries whose keys are strings. Of two equal keys, the last one's value counts.
pub fn map_of(entries: Vec<(CompactString, Value)>) -> Value {
    let is_new = |(at, (key, _)): (usize, &(CompactString, Value))| entries[..at].iter().all(|(other, _)| other != key);
    if entries.len() <= SmallMap::MAX_ENTRIES && entries.iter().enumerate().all(is_new) {
        Value::from_object(SmallMap(entries))
    } else {
        Value::from_pairs(entries.into_iter().map(|(name, value)| (Value::from(name.as_str()), value)))
    }
}

/// The entries of a map. Any other value has none.
pub fn pairs(map: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    map.as_object().filter(|_| map.kind() == ValueKind::Map).and_then(|map| map.try_iter_pairs()).into_iter().flatten()
}

/// The items of a list. Any other value has none.
pub fn items(list: &Value) -> impl Iterator<Item = Value> + use<> {
    (list.kind() == ValueKind::Seq).then(|| list.try_iter().ok()).flatten().into_iter().flatten()
}

/// A map's entry, unless it is absent or null.
pub fn entry(map: &Value, key: &str) -> Option<Value> {
    map.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// The map with one entry changed, or added at its end.
pub fn with_entry(map: &Value, key: &str, value: Value) -> Value {
    Value::from_pairs(pairs(map).chain([(key.into(), value)]))
}

/// The map with one key under another name, in its place.
pub fn with_key_renamed(map: &Value, key: &str, new: &str) -> Value {
    let rename = |name: Value| if name.as_str() == Some(key) { new.into() } else { name };
    Value::from_pairs(pairs(map).map(|(name, value)| (rename(name), value)))
}

/// What has the name of a tool or a call: its `function`, or itself if it is bare.
pub fn function_of(tool: &Value) -> Value {
    entry(tool, "function").filter(|function| function.kind() == ValueKind::Map).unwrap_or(tool.clone())
}

pub fn is_bare(tool: &Value) -> bool {
    entry(tool, "function").is_none_or(|function| function.kind() != ValueKind::Map)
}

/// A bare tool or call inside `function`. Its id stays outside.
pub fn nested_in_function(bare: &Value) -> Value {
    let is_inner = |(key, _): &(Value, Value)| !matches!(key.as_str(), Some("id" | "type"));
    let function = Value::from_pairs(pairs(bare).filter(is_inner));
    let nested = Value::from_pairs([("type", "function".into()), ("function", function)]);
    with_id_of(bare, nested)
}

/// `value` with the id of `other`, if that has one.
pub(super) fn with_id_of(other: &Value, value: Value) -> Value {
    match entry(other, "id") {
        Some(id) => with_entry(&value, "id", id),
        None => value,
    }
}

/// The tool or the call with this in place of its [`function_of`].
pub fn with_function(tool: &Value, function: Value) -> Value {
    if is_bare(tool) { function } else { with_entry(tool, "function", function) }
}

pub fn name_of(tool: &Value) -> Option<Value> {
    entry(&function_of(tool), "name")
}

pub fn text_part(text: Value) -> Value {
    Value::from_pairs([("type", "text".into()), ("text", text)])
}

pub fn reasoning_part(text: Value) -> Value {
    Value::from_pairs([("type", "thinking".into()), ("thinking", text)])
}

/// The name of the first type with no form in JSON that stands in a text, however it was printed.
pub fn type_with_no_json_form(text: &str) -> Option<&str> {
    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(NO_JSON_FORM));
    let at = FINDER.find(text.as_bytes())?;
    let name = text[at + NO_JSON_FORM.len()..].trim_start_matches(|character: char| !character.is_alphanumeric());
    name.split(|character: char| !character.is_alphanumeric() && !"._- ".contains(character)).next()
}

/// What stands between each pair of tags, if a text has one or more such pairs and only space around them.
pub fn only_tagged<'t>(text: &'t str, (open, close): (&str, &str)) -> Option<Vec<&'t str>> {
    let blocks = text.trim().strip_suffix(close)?.split(close);
    blocks.map(|block| Some(block.trim_start().strip_prefix(open)?.trim())).collect()
}
