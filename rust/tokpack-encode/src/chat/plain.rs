//! Follows the control strings that a chat quotes through its template, so that they can stay plain text.
//!
//! A flag, made of letters and digits, goes after the first character of each. It is taken out of the rendered text again.

use aho_corasick::AhoCorasick;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::layout::absent_word;
use super::samples::{OTHER, says};
use super::template::Template;
use super::values::{entry, items, pairs, text_part};
use super::{Conversation, Message, Notes, Rendered, adapt};
use crate::{AddedToken, Error, Result, Tokenizer};

/// A tag with one of these words is for reasoning or calls, and marks no turn.
const NO_MARKERS: [&str; 7] = ["think", "thought", "reason", "channel", "call", "tool", "function"];

pub(super) struct ControlEscaper(AhoCorasick);

impl ControlEscaper {
    /// Some tokenizers, such as DeepSeek's, do not call their turn markers special. So the added tokens that a template
    /// writes count too, apart from the tags for reasoning, which a reply's own text may have.
    pub fn of_all_controls(tokenizer: &Tokenizer, templates: &[&Template]) -> Result<Self> {
        let is_a_marker = |token: &str| {
            let writes_it = |template: &&Template| {
                template.writes(token) && !template.reasoning_tags.iter().any(|tag| tag == token)
            };
            token.starts_with(['<', '[']) && templates.iter().any(writes_it)
        };
        let tokens = tokenizer.added_tokens().iter().filter(|token| token.special || is_a_marker(&token.content));
        AhoCorasick::new(tokens.map(|token| &token.content)).map(Self).map_err(Error::new)
    }

    /// Takes the tokens with the ids in `strays`, and those that a template writes around plain turns.
    pub fn of_turn_markers(tokenizer: &Tokenizer, templates: &[&Template], strays: &[u32]) -> Result<Self> {
        let written: String = templates.iter().map(|template| plain_turns(template)).collect();
        let is_a_marker = |token: &AddedToken| {
            // A default system prompt may mention such tags, and an empty block of reasoning has them.
            let is_for_reasoning_or_calls =
                || NO_MARKERS.iter().any(|word| token.content.to_lowercase().contains(word));
            let looks_like_one =
                token.special && !token.content.trim().is_empty() || token.content.starts_with(['<', '[']);
            looks_like_one && written.contains(&token.content) && !is_for_reasoning_or_calls()
        };
        let tokens = tokenizer.added_tokens().iter().filter(|token| strays.contains(&token.id) || is_a_marker(token));
        AhoCorasick::new(tokens.map(|token| &token.content)).map(Self).map_err(Error::new)
    }

    /// Flags each special token in the chat. Returns the flag, or None if there is none.
    pub fn flag(&self, chat: &mut Conversation) -> Option<String> {
        for message in &mut chat.messages {
            self.join_parts_that_spell_one(message);
        }
        if !has_string(chat, &|text| text.len() >= self.0.min_pattern_len() && self.0.is_match(text)) {
            return None;
        }
        let flag = absent_word("Yp4Wj", |word| has_string(chat, &|text| text.contains(word)));
        for message in &mut chat.messages {
            let fields: Vec<(String, Value)> =
                message.fields().map(|(key, value)| (key.into(), value.clone())).collect();
            for (key, value) in fields {
                message.set(&key, self.flagged(&value, &flag));
            }
        }
        chat.tools = chat.tools.as_ref().map(|tools| self.flagged(tools, &flag));
        for (_, value) in &mut chat.variables {
            *value = self.flagged(value, &flag);
        }
        Some(flag)
    }

    fn join_parts_that_spell_one(&self, message: &mut Message) {
        let Some(parts) = message.parts().filter(|parts| parts.len() > 1) else { return };
        let (texts, others): (Vec<_>, Vec<_>) = parts.into_iter().partition(|part| entry(part, "text").is_some());
        let texts: Vec<String> =
            texts.iter().filter_map(|part| entry(part, "text")).map(|text| text.to_string()).collect();
        let count = |text: &str| self.0.find_overlapping_iter(text).count();
        if count(&texts.concat()) > texts.iter().map(|text| count(text)).sum() {
            message.set("content", others.into_iter().chain([text_part(texts.concat().into())]).collect());
        }
    }

    fn flagged(&self, value: &Value, flag: &str) -> Value {
        match (value.kind(), value.as_str()) {
            (ValueKind::Seq, _) => items(value).map(|item| self.flagged(&item, flag)).collect(),
            (ValueKind::Map, _) => {
                Value::from_pairs(pairs(value).map(|(key, item)| (self.flagged(&key, flag), self.flagged(&item, flag))))
            }
            (_, Some(text)) => {
                let after_first_character = |found: aho_corasick::Match| text.ceil_char_boundary(found.start() + 1);
                let mut cuts: Vec<usize> = self.0.find_overlapping_iter(text).map(after_first_character).collect();
                cuts.extend([0, text.len()]);
                cuts.sort_unstable();
                cuts.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect::<Vec<_>>().join(flag).into()
            }
            _ => value.clone(),
        }
    }
}

/// What the template writes for short chats with no reasoning and no tools.
fn plain_turns(template: &Template) -> String {
    let messages = ["system", "user", "assistant", "user", "assistant"].map(|role| says(role, OTHER));
    let render = |messages: &[Message]| {
        let mut chat = Conversation { messages: messages.into(), ..Conversation::default() };
        adapt::to_template(&mut chat, template, &mut Notes::default());
        template.render(&chat, &[]).unwrap_or_default()
    };
    // Some templates refuse a system message.
    render(&messages) + &render(&messages[1..])
}

fn has_string(chat: &Conversation, is_wanted: &dyn Fn(&str) -> bool) -> bool {
    fn within(value: &Value, is_wanted: &dyn Fn(&str) -> bool) -> bool {
        if let Some(text) = value.as_str() {
            return is_wanted(text);
        }
        items(value).any(|item| within(&item, is_wanted))
            || pairs(value).any(|(key, item)| within(&key, is_wanted) || within(&item, is_wanted))
    }
    let fields = chat.messages.iter().flat_map(Message::fields).map(|(_, value)| value);
    fields.chain(&chat.tools).chain(chat.variables.iter().map(|(_, value)| value)).any(|value| within(value, is_wanted))
}

/// Takes the flags out of the text, and lists the character before each as plain.
pub(super) fn unflag(rendered: Rendered, flag: &str) -> Rendered {
    let places: Vec<usize> = rendered.text.match_indices(flag).map(|(at, _)| at).collect();
    let moved = |offset: usize| offset - flag.len() * places.partition_point(|&at| at + flag.len() <= offset);
    let text = rendered.text.replace(flag, "");
    Rendered {
        trained: rendered.trained.iter().map(|span| moved(span.start)..moved(span.end)).collect(),
        plain: places.iter().map(|&at| text.floor_char_boundary(moved(at).saturating_sub(1))..moved(at)).collect(),
        text,
    }
}
