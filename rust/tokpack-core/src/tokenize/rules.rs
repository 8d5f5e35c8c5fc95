//! Lets what was made earlier keep the defaults that it was made with.

use serde::Deserialize;
use tokpack_encode::chat::OnDiscard;

use super::Encoding;
use crate::store::Recipe;

impl Encoding {
    /// This encoding, with `earlier`'s value for each option that was left out and whose default has changed.
    pub fn with_defaults_of(&self, earlier: &Recipe) -> Self {
        let mut encoding = self.clone();
        let options = &mut encoding.settings.records;
        if earlier.has_rules() && options.special_tokens.is_none() {
            options.special_tokens = Deserialize::deserialize(earlier.get("special_tokens")).ok();
        }
        if earlier.is_for_chats() && options.chat.on_discard == OnDiscard::Auto {
            options.chat.on_discard = Deserialize::deserialize(earlier.get("on_discard")).unwrap_or(OnDiscard::Warn);
        }
        encoding
    }
}
