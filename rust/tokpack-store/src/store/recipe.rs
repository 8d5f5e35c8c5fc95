//! What a store was made by, and how two of those compare.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokpack_io::fingerprint;

use super::{Feedback, TokenColumn};

/// Numbers the rules and the defaults by which chats become documents. It rises when the same records and options
/// come to give other ids or masks. What is older keeps its defaults, and chats of two numbers never share a store.
pub const CHAT_RULES: u64 = 4;
/// The same for texts.
pub const TEXT_RULES: u64 = 3;

/// Everything but the input that decides a store's bytes, by name. A name that is absent counts as null.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recipe(BTreeMap<String, Value>);

impl Recipe {
    pub const CHAT_RULES: &str = "chat_rules";
    pub const TEXT_RULES: &str = "text_rules";
    pub const KEEP: &str = "keep";
    /// The type that each column's first value has, from which other records may not differ.
    pub const KEEP_TYPES: &str = "keep_types";
    /// The kept or added fields that have a value for each token.
    pub const TOKEN_COLUMNS: &str = "token_columns";
    /// In a store that was saved from preference data, the shape of the records that it came from.
    pub const SAVED_SHAPE: &str = "saved_shape";
    /// In a store that was saved, its [`History`](super::History).
    pub const HISTORY: &str = "history";
    /// In a saved view, a hash of what it has.
    pub const VIEW: &str = "view";

    /// The key under which it has the number of its rules. Records of ids have none, and neither has a store that was saved.
    fn rules_key(&self) -> Option<&'static str> {
        match self.get("shape").as_str()? {
            "tokens" => None,
            "text" => Some(Self::TEXT_RULES),
            _ => Some(Self::CHAT_RULES),
        }
    }

    pub fn has_rules(&self) -> bool {
        self.rules_key().is_some()
    }

    pub fn is_for_chats(&self) -> bool {
        self.rules_key() == Some(Self::CHAT_RULES)
    }

    /// Whether it was written before the last change of its rules.
    pub fn has_older_rules(&self) -> bool {
        let current = if self.is_for_chats() { CHAT_RULES } else { TEXT_RULES };
        self.rules_key().is_some_and(|key| self.get(key).as_u64() < Some(current))
    }

    /// This recipe with `other`'s values, or lack of them, for those names.
    pub fn with_values_of(&self, other: &Self, names: &[&str]) -> Self {
        let mut recipe = self.clone();
        for &name in names {
            recipe.0.remove(name);
            recipe.extend(other.0.get(name).map(|value| (name, value.clone())));
        }
        recipe
    }

    pub fn token_columns(&self) -> Vec<TokenColumn> {
        serde_json::from_value(self.get(Self::TOKEN_COLUMNS).clone()).unwrap_or_default()
    }

    pub fn splits_turns(&self) -> bool {
        self.get("split_turns") == true
    }

    pub fn feedback(&self) -> Feedback {
        let shape = self.get("shape").as_str().or(self.get(Self::SAVED_SHAPE).as_str());
        [Feedback::Pairs, Feedback::Labels].into_iter().find(|kind| kind.shape() == shape).unwrap_or_default()
    }

    pub fn key(&self) -> String {
        fingerprint(serde_json::json!(self).to_string().as_bytes())
    }

    pub fn get(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    pub fn differences(&self, earlier: &Self) -> Vec<String> {
        let describe = |name| format!("{name} was {} and is now {}", earlier.get(name), self.get(name));
        self.changed_names(earlier).map(describe).collect()
    }

    /// Whether units made by `earlier` are what this recipe would make. That is so if it only
    /// lets through what would have stopped them.
    pub fn accepts_units_of(&self, earlier: &Self) -> bool {
        self.changed_names(earlier).all(|name| match name {
            _ if earlier.get("on_error") != "raise" => false,
            "max_record_bytes" | "max_depth" => self.get(name).as_u64() > earlier.get(name).as_u64(),
            other => other == "on_error",
        })
    }

    fn changed_names<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        let names: BTreeSet<&str> = self.0.keys().chain(other.0.keys()).map(String::as_str).collect();
        names.into_iter().filter(|name| self.get(name) != other.get(name))
    }
}

/// Two recipes are equal exactly if no difference can be named.
impl PartialEq for Recipe {
    fn eq(&self, other: &Self) -> bool {
        self.changed_names(other).next().is_none()
    }
}

impl<'a> Extend<(&'a str, Value)> for Recipe {
    fn extend<I: IntoIterator<Item = (&'a str, Value)>>(&mut self, entries: I) {
        self.0.extend(entries.into_iter().map(|(name, value)| (name.into(), value)));
    }
}

impl<const N: usize> From<[(&str, Value); N]> for Recipe {
    fn from(entries: [(&str, Value); N]) -> Self {
        Self(entries.map(|(name, value)| (name.into(), value)).into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_option_that_one_side_lacks_differs_only_if_it_is_set() {
        let earlier = Recipe::from([("eos", json!(true))]);
        assert_eq!(Recipe::from([("eos", json!(true)), ("keep", Value::Null)]), earlier);
        let later = Recipe::from([("eos", json!(true)), ("keep", json!(["url"]))]);
        assert_ne!(later, earlier);
        assert_eq!(later.differences(&earlier), [r#"keep was null and is now ["url"]"#]);
    }
}
