//! Cuts a chat into the pieces that a template should write, and puts marks around them.

use minijinja::Value;
use minijinja::value::ValueKind;
use smallvec::SmallVec;

use super::conversation::REASONING_KEYS;
use super::python::is_space;
use super::values::{entry, function_of, items, pairs, with_entry, with_function, with_key_renamed};
use super::{Conversation, Message};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FragmentKind {
    Text,
    Reasoning,
    /// Reasoning within a reply's text.
    InlineReasoning,
    /// One string within a result that is an object or a list.
    Data,
    /// With the call's place in its message.
    CallName(usize),
    /// One string within a call's arguments.
    Arguments(usize),
    /// A name in the list of tools.
    Tool,
}

pub(super) struct Fragment {
    pub kind: FragmentKind,
    /// For a tool, the number of messages.
    pub message: usize,
    /// Only the text of a reply's neighbour can be.
    pub is_empty: bool,
    /// A piece that could not be marked has the end of its text here, as far back as no quoting would change it.
    pub unmarked: Option<String>,
    /// Where the template wrote its two marks, each time that it did.
    pub starts: SmallVec<[usize; 1]>,
    pub ends: SmallVec<[usize; 1]>,
}

impl Fragment {
    /// A piece that has marks and some text, and has not been found yet.
    pub fn new(kind: FragmentKind, message: usize) -> Self {
        Self { kind, message, is_empty: false, unmarked: None, starts: SmallVec::new(), ends: SmallVec::new() }
    }
}

/// Which pieces get marks.
#[derive(Clone, Copy)]
pub(super) struct Scope {
    /// The messages next to a reply, and the further ones that are no replies.
    pub neighbours: bool,
    pub others: bool,
    /// The texts and reasoning of replies.
    pub replies: bool,
    pub names: bool,
    pub arguments: bool,
    pub tools: bool,
}

/// Marks are letters and digits, so that they survive any quoting: the stem, `s` or `e`, the piece's number, and `z`.
pub(super) struct Marker<'a> {
    pub stem: &'a str,
    pub scope: Scope,
    /// The tags at which the template may cut a reply's text.
    pub reasoning_tags: &'a [String],
    pub pieces: Vec<Fragment>,
}

pub(super) fn is_blank(text: &str) -> bool {
    text.chars().all(is_space)
}

/// The white space that a text begins with, what follows, and the white space that it ends with.
pub(super) fn cut_off_spaces(text: &str) -> [&str; 3] {
    let body = text.trim_start_matches(is_space);
    let inner = body.trim_end_matches(is_space);
    [&text[..text.len() - body.len()], inner, &body[inner.len()..]]
}

/// Each of these tags in the text, with its place.
pub(super) fn find_tags<'a>(text: &str, tags: &'a [String]) -> impl Iterator<Item = (usize, &'a str)> {
    let tag_at = |at: usize| tags.iter().find(|tag| text[at..].starts_with(tag.as_str()));
    memchr::memchr2_iter(b'<', b'[', text.as_bytes()).filter_map(move |at| Some((at, tag_at(at)?.as_str())))
}

fn needle(text: &str) -> &str {
    let is_changed = |character: char| character.is_control() || "\"'\\".contains(character);
    let mut lines = text.rsplit(is_changed).map(|line| line.trim_matches(is_space));
    let line = lines.find(|line| !line.is_empty()).unwrap_or_default();
    &line[line.ceil_char_boundary(line.len().saturating_sub(48))..]
}

impl Marker<'_> {
    /// Returns the chat with marks, and lists its pieces in the order of the messages.
    pub fn mark(&mut self, chat: &Conversation) -> Conversation {
        let is_reply = |index: usize| chat.messages.get(index).is_some_and(Message::is_reply);
        let mut marked = chat.with_messages(chat.messages.clone());
        for (index, message) in marked.messages.iter_mut().enumerate() {
            if is_reply(index) {
                self.mark_reply(index, message);
            } else {
                self.mark_other(index, message, is_reply(index + 1) || is_reply(index.wrapping_sub(1)));
            }
        }
        if chat.tools.is_some() {
            let mark = |tool| self.mark_name(&tool, chat.messages.len(), FragmentKind::Tool, self.scope.tools);
            marked.tools = Some(chat.tools().map(mark).collect());
        }
        marked
    }

    /// Lists a piece, and appends its text. Marks go inside the outer white space, which many templates trim.
    fn push(&mut self, out: &mut String, text: &str, message: usize, kind: FragmentKind, is_wanted: bool) {
        use std::fmt::Write;
        let [before, inner, after] = cut_off_spaces(text);
        let (stem, number) = (self.stem, self.pieces.len());
        out.reserve(text.len() + 32);
        let _ = match is_wanted {
            true => write!(out, "{before}{stem}s{number}z{inner}{stem}e{number}z{after}"),
            false => out.write_str(text),
        };
        let unmarked = (!is_wanted).then(|| needle(text).into());
        let is_empty = inner.is_empty() && kind == FragmentKind::Text;
        self.pieces.push(Fragment { is_empty, unmarked, ..Fragment::new(kind, message) });
    }

    fn piece(&mut self, text: &str, message: usize, kind: FragmentKind, is_wanted: bool) -> Value {
        let mut out = String::new();
        self.push(&mut out, text, message, kind, is_wanted);
        out.into()
    }

    fn mark_other(&mut self, index: usize, message: &mut Message, is_neighbour: bool) {
        let is_wanted = if is_neighbour { self.scope.neighbours } else { self.scope.others };
        // Even an empty neighbour shows where a reply starts or ends.
        let mut mark = |text: &Value| match text.as_str() {
            Some(text) if is_neighbour || !is_blank(text) => self.piece(text, index, FragmentKind::Text, is_wanted),
            _ => text.clone(),
        };
        let mut mark_part = |part: &Value| match entry(part, "text") {
            Some(text) => with_entry(part, "text", mark(&text)),
            None => part.clone(),
        };
        let content = match (message.parts(), message.get("content")) {
            (Some(parts), _) => Some(parts.iter().map(&mut mark_part).collect()),
            (None, Some(text)) if text.as_str().is_some() => Some(mark(text)),
            (None, Some(data)) => self.mark_inside(data, index, FragmentKind::Data, is_wanted),
            (None, None) => None,
        };
        if let Some(content) = content {
            message.set("content", content);
        }
    }

    /// Puts marks around a reply's reasoning, text and tool calls, so that each can be found once it is rendered.
    fn mark_reply(&mut self, index: usize, reply: &mut Message) {
        // Keys with the same reasoning are one piece, since a template writes only one of them.
        let mut seen: Vec<(Value, Value)> = Vec::new();
        for key in REASONING_KEYS {
            let Some(given) = reply.get(key).cloned() else { continue };
            let known = seen.iter().find(|(text, _)| *text == given).map(|(_, marked)| marked.clone());
            let marked = known.unwrap_or_else(|| self.mark_reasoning(&given, index));
            reply.set(key, marked.clone());
            seen.push((given, marked));
        }
        let content = match (reply.parts(), reply.get("content")) {
            (Some(parts), _) => Some(parts.iter().map(|part| self.mark_reply_part(part, index)).collect()),
            (None, Some(text)) if text.as_str().is_some() => Some(self.mark_reply_text(text, index)),
            (None, Some(blocks)) => self.mark_inside(blocks, index, FragmentKind::Text, self.scope.replies),
            (None, None) => None,
        };
        if let Some(content) = content {
            reply.set("content", content);
        }
        let mut places = 0..;
        reply.change_calls(|call| {
            let place = places.next().unwrap_or_default();
            let call = self.mark_name(&call, index, FragmentKind::CallName(place), self.scope.names);
            let function = function_of(&call);
            let arguments = entry(&function, "arguments").filter(|arguments| arguments.as_str() != Some("{}"));
            let mark =
                |arguments| self.mark_inside(&arguments, index, FragmentKind::Arguments(place), self.scope.arguments);
            match arguments.and_then(mark) {
                Some(marked) => with_function(&call, with_entry(&function, "arguments", marked)),
                None => call,
            }
        });
    }

    fn mark_reasoning(&mut self, reasoning: &Value, index: usize) -> Value {
        self.mark_inside(reasoning, index, FragmentKind::Reasoning, self.scope.replies).unwrap_or(reasoning.clone())
    }

    fn mark_reply_part(&mut self, part: &Value, index: usize) -> Value {
        match (entry(part, "text"), entry(part, "thinking")) {
            (Some(text), _) => with_entry(part, "text", self.mark_reply_text(&text, index)),
            (_, Some(reasoning)) => with_entry(part, "thinking", self.mark_reasoning(&reasoning, index)),
            _ => part.clone(),
        }
    }

    /// Each stretch between reasoning tags is a piece, since the template may keep one and drop another.
    fn mark_reply_text(&mut self, text: &Value, index: usize) -> Value {
        let text = text.as_str().unwrap_or_default();
        let tags: Vec<(usize, &str)> = find_tags(text, self.reasoning_tags).collect();
        let closes = |tag: &str| tag.contains('/') || tag.ends_with("|>") && !tag.starts_with("<|");
        let answer_start = tags.iter().rfind(|(_, tag)| closes(tag)).map_or(0, |(at, _)| at + 1);

        let mut out = String::new();
        let mut from = 0;
        for (at, tag) in tags.into_iter().chain([(text.len(), "")]) {
            let Some(stretch) = text.get(from..at) else { continue };
            let kind = if at < answer_start { FragmentKind::InlineReasoning } else { FragmentKind::Text };
            match is_blank(stretch) {
                true => out += stretch,
                false => self.push(&mut out, stretch, index, kind, self.scope.replies),
            }
            out += tag;
            from = at + tag.len();
        }
        out.into()
    }

    fn mark_name(&mut self, tool: &Value, index: usize, kind: FragmentKind, is_wanted: bool) -> Value {
        let function = function_of(tool);
        match entry(&function, "name").and_then(|name| self.mark_inside(&name, index, kind, is_wanted)) {
            Some(name) => with_function(tool, with_entry(&function, "name", name)),
            None => tool.clone(),
        }
    }

    /// Marks the last string in a value or, failing that, the last key. Returns None if it has neither.
    fn mark_inside(&mut self, value: &Value, index: usize, kind: FragmentKind, is_wanted: bool) -> Option<Value> {
        match value.kind() {
            ValueKind::Seq => {
                let mut items: Vec<Value> = items(value).collect();
                let mut places = (0..items.len()).rev();
                let (at, marked) =
                    places.find_map(|at| Some((at, self.mark_inside(&items[at], index, kind, is_wanted)?)))?;
                items[at] = marked;
                Some(items.into())
            }
            ValueKind::Map => {
                let entries: Vec<(Value, Value)> = pairs(value).collect();
                // Templates act on a `type`, and do not write it.
                for (key, inner) in entries.iter().rev().filter(|(key, _)| key.as_str() != Some("type")) {
                    if let Some(marked) = self.mark_inside(inner, index, kind, is_wanted) {
                        return Some(with_entry(value, key.as_str()?, marked));
                    }
                }
                let key = entries.last()?.0.as_str()?;
                if !is_wanted {
                    self.piece(key, index, kind, false);
                    return Some(value.clone());
                }
                // With both marks at its end, the key keeps its place when a template sorts the keys.
                let marks = self.piece("", index, kind, true);
                Some(with_key_renamed(value, key, &format!("{key}{marks}")))
            }
            _ => value.as_str().filter(|text| !is_blank(text)).map(|text| self.piece(text, index, kind, is_wanted)),
        }
    }
}
