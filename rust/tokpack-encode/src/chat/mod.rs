//! A conversation to text, and the stretches of it that are trained.
//!
//! 1. `adapt` puts the chat in the forms that `capabilities` has found its template to take.
//! 2. `template` renders it as transformers does, with `python` supplying what Jinja inherits from Python.
//! 3. `layout` renders it again with marks around its `pieces`, which shows where each is, and the `discards`.
//!    A plain chat is spared that if its text fits a `stencil`.
//! 4. `spans` finds the replies: in generation `tags`, or in the `gaps` between the other messages, whose edges
//!    `probe` has learned. `edges` corrects their two ends.
//! 5. `check` holds those spans against the places of the replies' own pieces.
//!
//! [`Encoder::encode_masked`](crate::Encoder::encode_masked) then turns the text and those stretches into tokens.

mod adapt;
mod blame;
mod capabilities;
mod check;
mod controls;
mod conversation;
mod discards;
mod edges;
mod gaps;
mod keys;
mod layout;
mod modelopt;
mod notes;
mod pattern;
mod pieces;
mod plain;
mod probe;
mod python;
mod samples;
mod spans;
mod stencil;
mod tags;
mod template;
pub mod values;

use std::collections::BTreeMap;
use std::ops::Range;

pub use minijinja::value::{Value, ValueKind};
use serde::{Deserialize, Serialize};

pub use self::conversation::{Conversation, LOSS_KEYS, Message, REASONING_KEYS};
pub use self::notes::Notes;
use self::plain::ControlEscaper;
pub use self::probe::ProbeCache;
use self::probe::Prober;
use self::template::Template;
use crate::{Error, SpecialTokens, Tokenizer};

type Result<T> = std::result::Result<T, ChatRejection>;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChatOptions {
    /// Sources by name. A row with tools takes `tool_use` if there is one, and any other `default`.
    pub chat_template: BTreeMap<String, String>,
    pub template_vars: serde_json::Map<String, serde_json::Value>,
    pub train_on: TrainOn,
    pub reasoning_content: Reasoning,
    pub split_turns: bool,
    pub reply_header: Option<String>,
    pub reply_terminator: Option<String>,
    pub on_discard: OnDiscard,
    /// Whether a reply's likelihood is compared with others, so that all after its generation prompt must count.
    #[serde(skip)]
    pub scores_replies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrainOn {
    Assistant,
    Last,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reasoning {
    Native,
    Inline,
    Strip,
}

/// What becomes of a chat of which the template leaves something out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnDiscard {
    /// The reasoning of earlier turns is counted, and any other loss is an error.
    Auto,
    Warn,
    Drop,
    Error,
}

/// Why one conversation gives no document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChatRejection {
    /// The template raised this.
    Template(String),
    /// The replies cannot be told from the rest, for this reason.
    Uncertain(String),
    /// The spans that were found fail this check.
    WrongMask(String),
    /// The template leaves this out, and `on_discard` does not allow that. It also says how to keep it.
    Discarded(String),
    /// The chat has this, which has no right form in text.
    Unsupported(String),
}

/// A conversation's text. Both lists are in order.
pub struct Rendered {
    pub text: String,
    pub trained: Vec<Range<usize>>,
    /// An added token that overlaps one of these is quoted by a message, and is to be encoded as plain text.
    pub plain: Vec<Range<usize>>,
}

pub struct ChatRenderer {
    options: ChatOptions,
    default: Option<Template>,
    tool_use: Option<Template>,
    quotes: Option<ControlEscaper>,
}

impl ChatRenderer {
    /// `special` says what becomes of the special tokens that a message quotes. Without it, those among `strays` and
    /// the markers of a turn are plain text.
    /// `date` is the moment that templates see, in seconds since 1970.
    pub fn new(
        options: ChatOptions,
        tokenizer: &Tokenizer,
        special: Option<SpecialTokens>,
        strays: &[u32],
        date: i64,
    ) -> crate::Result<Self> {
        let special_tokens = tokenizer.added_tokens().iter().filter(|token| token.special);
        let special_tokens: Vec<String> = special_tokens.map(|token| token.content.clone()).collect();
        let compile = |name| {
            let source = options.chat_template.get(name);
            source.map(|source| Template::new(source, &options.template_vars, &special_tokens, date)).transpose()
        };
        let default = compile("default")?;
        let tool_use = compile("tool_use")?;
        if default.is_none() && tool_use.is_none() {
            return Err(Error::new(match options.chat_template.keys().collect::<Vec<_>>()[..] {
                [] => "the records are chats, and the tokenizer has no chat template. Pass chat_template (--chat-template)".into(),
                ref names => format!("the tokenizer has no default chat template. Choose one of {names:?} with chat_template"),
            }));
        }
        let templates: Vec<&Template> = default.iter().chain(&tool_use).collect();
        let quotes = match special {
            None => Some(ControlEscaper::of_turn_markers(tokenizer, &templates, strays)?),
            Some(SpecialTokens::Text) => Some(ControlEscaper::of_all_controls(tokenizer, &templates)?),
            Some(SpecialTokens::Match) => None,
        };
        Ok(Self { options, default, tool_use, quotes })
    }

    fn template_for(&self, chat: &Conversation) -> Result<&Template> {
        let template = self.tool_use.as_ref().filter(|_| chat.tools.is_some()).or(self.default.as_ref());
        template.ok_or(ChatRejection::Template("the only template is for chats with tools".into()))
    }

    /// The text alone, after ModelOpt's own changes to the messages.
    pub fn render_as_modelopt(&self, mut chat: Conversation, notes: &mut Notes) -> Result<String> {
        if self.options.reasoning_content != Reasoning::Native {
            for message in &mut chat.messages {
                modelopt::prepare(message, self.options.reasoning_content, notes);
            }
        }
        let text = self.template_for(&chat)?.render(&chat, &[]);
        let text = text.map_err(|failure| ChatRejection::Template(failure.to_string()))?;
        refuse_what_has_no_json_form(&text).map(|()| text)
    }

    /// One text for the conversation or, with `split_turns`, one for each reply that is trained.
    pub fn render(&self, mut chat: Conversation, cache: &mut ProbeCache, notes: &mut Notes) -> Result<Vec<Rendered>> {
        let template = self.template_for(&chat)?;
        refuse_objects_that_are_not_read(&chat, template)?;
        for message in &mut chat.messages {
            adapt::apply_reasoning(message, self.options.reasoning_content, notes);
        }
        adapt::to_template(&mut chat, template, notes);
        keys::note_unread(&chat, template, notes);
        let flag = self.quotes.as_ref().and_then(|quotes| quotes.flag(&mut chat));

        let mut prober = Prober::new(template, &chat, cache);
        let trained = self.trained_messages(&chat);
        let documents = if self.options.split_turns {
            self.render_each_turn(&chat, &trained, &mut prober, notes)?
        } else {
            vec![spans::render(&chat, trained, &self.options, &mut prober, 0, notes)?]
        };
        Ok(match flag {
            Some(flag) => documents.into_iter().map(|document| plain::unflag(document, &flag)).collect(),
            None => documents,
        })
    }

    fn trained_messages(&self, chat: &Conversation) -> Vec<bool> {
        let last_reply = chat.messages.iter().rposition(Message::is_reply);
        // One message of the record may have become several replies.
        let last_number = last_reply.map(|last| chat.messages[last].number).filter(|&number| number > 0);
        let is_last = |index, message: &Message| {
            Some(index) == last_reply || message.is_reply() && Some(message.number) == last_number
        };
        let is_trained = |(index, message): (usize, &Message)| match self.options.train_on {
            TrainOn::Assistant => message.is_trained && message.is_reply(),
            TrainOn::Last => message.is_trained && is_last(index, message),
            TrainOn::All => message.is_trained,
        };
        chat.messages.iter().enumerate().map(is_trained).collect()
    }

    fn render_each_turn(
        &self,
        chat: &Conversation,
        trained: &[bool],
        prober: &mut Prober,
        notes: &mut Notes,
    ) -> Result<Vec<Rendered>> {
        let mut documents = Vec::new();
        // Earlier replies are context, and are accounted for where they are the last.
        let mut first_noted = 0;
        for last in (0..trained.len()).filter(|&index| trained[index]) {
            let head = chat.with_messages(chat.messages[..=last].into());
            let only_last = (0..=last).map(|index| index == last).collect();
            documents.push(spans::render(&head, only_last, &self.options, prober, first_noted, notes)?);
            first_noted = last + 1;
        }
        Ok(documents)
    }
}

fn refuse_what_has_no_json_form(text: &str) -> Result<()> {
    match values::type_with_no_json_form(text) {
        Some(name) => Err(ChatRejection::Unsupported(format!(
            "the template would write a value of the type {name}, which has no form in JSON. Make it a string"
        ))),
        None => Ok(()),
    }
}

/// Some templates take content as an object with keys of their own. Any other would print it as Python does.
fn refuse_objects_that_are_not_read(chat: &Conversation, template: &Template) -> Result<()> {
    for message in chat.messages.iter().filter(|message| !message.is_result()) {
        if message.get("function_calls").is_some_and(Value::is_true) && !template.has_word("function_calls") {
            let fix = "Pass a chat_template that does, such as OLMo 3's, or put the calls in `tool_calls`";
            let fault = format!("{} has `function_calls`, which the template does not write. {fix}", message.title());
            return Err(ChatRejection::Unsupported(fault));
        }
        let Some(content) = message.get("content").filter(|content| content.kind() == ValueKind::Map) else { continue };
        refuse_what_has_no_json_form(&content.to_string())?;
        let is_read = |(key, _): (Value, Value)| template.has_word(&key.to_string());
        if !template.has_word("mapping") || !content.is_true() || !values::pairs(content).all(is_read) {
            let fault = format!("the content of {} is an object. Make it a string, such as its JSON", message.title());
            return Err(ChatRejection::Unsupported(fault));
        }
    }
    Ok(())
}
