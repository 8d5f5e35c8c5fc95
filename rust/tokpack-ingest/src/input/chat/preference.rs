//! Preference data in its many layouts: a chosen and a rejected answer to one prompt, or one answer with a label.

use tokpack_encode::chat::values::{entry, items, pairs};
use tokpack_encode::chat::{Conversation, Message, Notes, Value, ValueKind};
use tokpack_store::MARGIN;

use super::{
    CONTEXT_FIELDS, Exchange, FOREIGN_FIELDS, LABEL_FIELDS, PLAIN_SYSTEM, Result, Row, bad, flags, messages, numbered,
    parse_if_json,
};
use crate::input::RecordError;

/// Where the prompt is, unless `field` names another place.
pub const PROMPT: &str = "prompt";
/// The usual fields for a list of messages.
pub const CHAT_FIELDS: [&str; 3] = ["messages", "conversations", "conversation"];
/// Data sets have their prompts here too, each in its own way, so they are read only if `field` names one.
pub const QUESTION_FIELDS: [&str; 4] = ["question", "query", "problem", "input"];
/// Two mere answers often begin alike, but seldom for this many bytes.
const SHORT_PROMPT_BYTES: usize = 32;

/// The chosen side, and then the rejected one.
pub enum Pair {
    /// Strings, which no template touches.
    Plain { prompt: String, replies: [String; 2] },
    /// Whole chats, in which the messages that they share are not trained.
    Chats([Conversation; 2]),
}

/// A prompt or an answer, as a record has it.
enum Given {
    Text(String),
    Messages(Vec<Message>),
}

impl Given {
    fn read(value: Value, field: &str, notes: &mut Notes) -> Result<Self> {
        let value = json_messages(&value).unwrap_or(value);
        match (value.as_str(), value.kind()) {
            (Some(text), _) => Ok(Self::Text(text.into())),
            (None, ValueKind::Map) => messages::read(vec![value].into(), field, notes).map(Self::Messages),
            (None, ValueKind::Seq) => messages::read(value, field, notes).map(Self::Messages),
            _ => bad(format!("the field {field:?} is neither text nor messages")),
        }
    }

    /// Whether `question` is a part of it, as far as can be told.
    fn contains(&self, question: &Value) -> bool {
        let Some(question) = question.as_str().map(str::trim) else { return false };
        match self {
            Self::Text(text) => text.contains(question),
            Self::Messages(messages) => {
                let mut contents = messages.iter().filter_map(|message| message.get("content"));
                contents.any(|content| content.as_str().is_none_or(|text| text.contains(question)))
            }
        }
    }

    fn into_messages(self, role: &str) -> Vec<Message> {
        match self {
            Self::Text(text) => vec![Message::new(role, text.into())],
            Self::Messages(messages) => messages,
        }
    }
}

/// The messages that a string holds as JSON. Any other string is text, even if it is JSON.
fn json_messages(value: &Value) -> Option<Value> {
    let is_message = |item: Value| {
        let has = |key| entry(&item, key).is_some();
        has("role") && (has("content") || has("tool_calls")) || has("from") && has("value")
    };
    value.as_str().filter(|text| text.starts_with('['))?;
    let list = parse_if_json(value.clone());
    (list.kind() == ValueKind::Seq && list.is_true() && items(&list).all(is_message)).then_some(list)
}

/// Whether two messages have the same fields, in any order.
fn are_equal(one: &Message, other: &Message) -> bool {
    one.fields().count() == other.fields().count() && one.fields().all(|(key, value)| other.get(key) == Some(value))
}

fn say_the_same(one: &Message, other: &Message) -> bool {
    one.role() == other.role() && one.get("content") == other.get("content")
}

/// Where the answer to the last question begins.
fn start_of_last_answer(messages: &[Message]) -> usize {
    messages.iter().rposition(|message| !message.is_reply() && !message.is_result()).map_or(0, |question| question + 1)
}

fn leave_untrained(messages: &mut [Message]) {
    for message in messages {
        message.is_trained = false;
    }
}

/// The length of the prompt that two texts begin with. As in TRL, a space before the fork goes to the replies,
/// and each keeps at least one character.
fn common_start(chosen: &str, rejected: &str) -> usize {
    let mut last = 0;
    for ((at, one), other) in chosen.char_indices().zip(rejected.chars()) {
        if one != other {
            return chosen[..at].strip_suffix(' ').map_or(at, str::len);
        }
        last = at;
    }
    last
}

impl Row {
    /// Whether the record is a pair that can be read in no other way. `chat` is the field of its messages, if any.
    pub fn is_only_a_pair(&self, chat: Option<&str>) -> bool {
        let has_answer = |name| self.get(name).is_some_and(|answer| answer.len().is_some());
        let ends_in_a_question = |field| {
            let messages = self.get(field).and_then(|list| messages::read(list, field, &mut Notes::default()).ok());
            messages.is_some_and(|messages| !messages.last().is_some_and(Message::is_reply))
        };
        has_answer("chosen") && has_answer("rejected") && chat.is_none_or(ends_in_a_question)
    }

    /// Whether the record's loss flags let it be trained. A label is no such flag here.
    pub fn is_trained_whatever_its_label(&self, notes: &mut Notes) -> Result<bool> {
        self.note_unread(&FOREIGN_FIELDS, notes);
        self.loss_flags_allow_training(notes)
    }

    /// This record with a user's message in place of the string in `field`, if it has one there.
    pub fn with_prompt_as_message(&self, field: &str) -> Option<Self> {
        let text = self.get(field).filter(|prompt| prompt.as_str().is_some() && json_messages(prompt).is_none())?;
        let message = Value::from_pairs([("role", Value::from("user")), ("content", text)]);
        let others = pairs(&self.members).filter(|(key, _)| key.as_str() != Some(field));
        let members = Value::from_pairs(others.chain([(Value::from(field), Value::from(vec![message]))]));
        Some(Self { members, bytes: self.bytes })
    }

    pub fn margin(&self) -> Result<Option<f64>> {
        let Some(margin) = self.optional(MARGIN) else { return Ok(None) };
        match flags::number_of(&margin).filter(|number| number.is_finite() && margin.kind() != ValueKind::Bool) {
            Some(number) => Ok(Some(number)),
            None => bad("the field \"margin\" is not a finite number"),
        }
    }

    /// Whether the answer of an unpaired record is a good one.
    pub fn label(&self) -> Result<bool> {
        let labels: Vec<_> = LABEL_FIELDS.iter().filter_map(|name| Some((name, self.optional(name)?))).collect();
        let Some((name, label)) = labels.first() else { return Err(RecordError::MissingKey("label".into())) };
        match flags::number_of(label) {
            first if labels.iter().any(|(_, other)| flags::number_of(other) != first) => {
                bad("the fields \"label\" and \"kto_tag\" disagree")
            }
            Some(0.0) => Ok(false),
            Some(1.0) => Ok(true),
            _ => bad(format!("the field {name:?} is none of true, false, 1 and 0")),
        }
    }

    /// The prompt and answer of an unpaired record. Its label judges the last answer, so no earlier one is trained.
    pub fn labelled_answer(&self, field: &str, notes: &mut Notes) -> Result<Exchange> {
        let has = |name: &str| self.get(name).is_some();
        let chat_field = if field == PROMPT { CHAT_FIELDS.into_iter().find(|name| has(name)) } else { Some(field) };
        let mut chat = match chat_field {
            _ if has(field) && has("completion") => return self.prompt_and_completion(field, notes),
            Some(field) => self.messages(field, notes)?,
            None if has("instruction") => self.alpaca(notes)?,
            None => return self.prompt_and_completion(field, notes),
        };
        let start = start_of_last_answer(&chat.messages);
        leave_untrained(&mut chat.messages[..start]);
        Ok(Exchange::Chat(chat))
    }

    /// `field` is where the prompt is.
    pub fn pair(&self, field: &str, notes: &mut Notes) -> Result<Pair> {
        // Some data sets say with a label which side is the better one.
        let labels = LABEL_FIELDS.iter().filter(|name| self.optional(name).is_some());
        notes.unread_keys.extend(labels.map(|name| (*name).into()));
        self.note_unread(&CONTEXT_FIELDS, notes);
        if self.get("chosen").is_none()
            && let Some(sides) = self.chat_and_rejected_one(notes)?
        {
            return self.pair_of_chats(sides, 0, notes);
        }

        let mut side =
            |name: &str| Given::read(self.get(name).ok_or(RecordError::MissingKey(name.into()))?, name, notes);
        let sides = [side("chosen")?, side("rejected")?];
        match (self.prompt(field, notes)?, sides) {
            (Some((_, Given::Text(prompt))), [Given::Text(chosen), Given::Text(rejected)]) => {
                self.plain_pair(prompt, [chosen, rejected])
            }
            (None, [Given::Text(chosen), Given::Text(rejected)]) => {
                let (prompt, reply) = chosen.split_at(common_start(&chosen, &rejected));
                self.check_implicit_prompt(prompt)?;
                notes.add_if(prompt.len() < SHORT_PROMPT_BYTES, "short_prompts");
                self.plain_pair(prompt.into(), [reply.into(), rejected[prompt.len()..].into()])
            }
            (prompt, sides) => self.pair_after(prompt, sides.map(|side| side.into_messages("assistant")), notes),
        }
    }

    /// The record's prompt and the field that has it, unless it is only in the two sides.
    fn prompt<'a>(&self, field: &'a str, notes: &mut Notes) -> Result<Option<(&'a str, Given)>> {
        if field != PROMPT && self.get(field).is_none() {
            return Err(RecordError::MissingKey(field.into()));
        }
        let places = [field].into_iter().chain(CHAT_FIELDS).chain(["instruction"]);
        let mut filled = places.filter_map(|name| Some((name, self.get(name)?)));
        // An empty prompt beside a chat says nothing.
        let first = filled.clone().find(|(_, value)| value.is_true()).or_else(|| filled.next());
        let Some((name, value)) = first else { return Ok(None) };
        if name == "instruction" {
            return Ok(Some((name, Given::Messages(self.alpaca_prompt()?))));
        }
        // UltraFeedback has the chosen chat once more.
        let is_news = |value: &Value| value.is_true() && self.get("chosen").as_ref() != Some(value);
        let others = CHAT_FIELDS.into_iter().chain(["history"]).filter(|other| *other != name);
        notes.unread_keys.extend(others.filter(|other| self.get(other).as_ref().is_some_and(is_news)).map(Into::into));
        let prompt = Given::read(value, name, notes)?;
        let is_left_out = |other: &&str| self.optional(other).is_some_and(|question| !prompt.contains(&question));
        let questions = QUESTION_FIELDS.into_iter().filter(|other| *other != name);
        notes.unread_keys.extend(questions.filter(is_left_out).map(Into::into));
        Ok(Some((name, prompt)))
    }

    /// Fails if two sides that have no prompt beside them seem to be mere answers.
    fn check_implicit_prompt(&self, common_start: &str) -> Result<()> {
        let is_left_out = |name: &&str| {
            let question = self.optional(name);
            question.is_some_and(|question| !question.as_str().is_some_and(|text| common_start.contains(text.trim())))
        };
        match QUESTION_FIELDS.into_iter().find(is_left_out) {
            Some(name) => Err(RecordError::NoPrompt(Some(name))),
            None if common_start.is_empty() => Err(RecordError::NoPrompt(None)),
            None => Ok(()),
        }
    }

    fn plain_pair(&self, prompt: String, replies: [String; 2]) -> Result<Pair> {
        if self.optional("system").is_some() { bad(PLAIN_SYSTEM) } else { Ok(Pair::Plain { prompt, replies }) }
    }

    /// ms-swift's layout: the chosen chat is whole, and beside it is another chat or another last answer.
    fn chat_and_rejected_one(&self, notes: &mut Notes) -> Result<Option<[Vec<Message>; 2]>> {
        let Some(chat) = self.get("messages") else { return Ok(None) };
        let chosen = messages::read(chat, "messages", notes)?;
        let rejected = match (self.optional("rejected_messages"), self.get("rejected_response")) {
            (Some(chat), _) => messages::read(chat, "rejected_messages", notes)?,
            (None, Some(answer)) => {
                let mut rejected = chosen[..start_of_last_answer(&chosen)].to_vec();
                rejected.extend(Given::read(answer, "rejected_response", notes)?.into_messages("assistant"));
                numbered(rejected)
            }
            (None, None) => return Ok(None),
        };
        Ok(Some([chosen, rejected]))
    }

    /// Puts the prompt before each side, unless they have it already.
    fn pair_after(&self, prompt: Option<(&str, Given)>, sides: [Vec<Message>; 2], notes: &mut Notes) -> Result<Pair> {
        let begins_with_a_question = |side: &Vec<Message>| side.first().is_some_and(|first| !first.is_reply());
        let are_whole = sides.iter().any(begins_with_a_question);
        let Some((name, prompt)) = prompt else {
            if !are_whole {
                self.check_implicit_prompt("")?;
            }
            return self.pair_of_chats(sides, 0, notes);
        };
        let is_text = matches!(prompt, Given::Text(_));
        let mut prompt = prompt.into_messages("user");
        let is_in_chosen = |message: &Message| sides[0].iter().any(|own| say_the_same(own, message));
        let is_repeated = prompt.iter().filter(|message| !message.is_reply()).all(is_in_chosen);
        if are_whole && (is_repeated || is_text) {
            if sides.iter().any(|side| side.first().is_some_and(Message::is_reply)) {
                return bad("one of \"chosen\" and \"rejected\" is a whole chat, and the other only an answer");
            }
            notes.unread_keys.extend((!is_repeated).then(|| name.into()));
            return self.pair_of_chats(sides, 0, notes);
        }
        let is_question = |message: &Message| message.role() == "user";
        if are_whole && prompt.last().is_some_and(is_question) && sides.iter().flatten().any(is_question) {
            return bad(format!(
                "{name:?} ends in a question, and the sides are whole chats that do not have it word for word. \
                 Keep the prompt in one place"
            ));
        }
        // A chat that is meant for fine-tuning too ends in the chosen answer.
        prompt.pop_if(|last| last.is_reply() && sides[0].first().is_some_and(|first| say_the_same(first, last)));
        let sides = sides.map(|side| numbered([prompt.clone(), side].concat()));
        self.pair_of_chats(sides, prompt.len(), notes)
    }

    /// The first `prompt` messages are not trained, and neither are any further ones that the sides share.
    fn pair_of_chats(&self, mut sides: [Vec<Message>; 2], prompt: usize, notes: &mut Notes) -> Result<Pair> {
        let [chosen, rejected] = &sides;
        let shared = chosen.iter().zip(rejected).take_while(|(one, other)| are_equal(one, other)).count();
        // As in TRL, a side that the other only goes on from keeps its last message.
        let fork = shared.min(chosen.len().min(rejected.len()).saturating_sub(1)).max(prompt);
        for side in &mut sides {
            leave_untrained(&mut side[..fork]);
        }
        let [chosen, rejected] = sides;
        Ok(Pair::Chats([self.conversation(chosen, notes)?, self.conversation(rejected, &mut Notes::default())?]))
    }
}
