//! A chat template, rendered as transformers 5 does. It can read no file, and its work is bounded.

use std::cell::OnceCell;
use std::fmt::{self, Write};
use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use thread_local::ThreadLocal;

use super::capabilities::TemplateCapabilities;
use super::controls::Controls;
use super::keys::KeysRead;
use super::values::map_of;
use super::{Conversation, Message, python};
use crate::{Error, Result};

const NAME: &str = "template";
/// The variables that `generation` tags print.
pub(super) const GENERATION_VARIABLES: [&str; 2] = ["tokpack_generation_start", "tokpack_generation_end"];
const USUAL_REASONING_TAGS: [&str; 2] = ["<think>", "</think>"];
/// One unit of fuel is an instruction, or 64 bytes of text made.
const MIN_FUEL: u64 = 1 << 22;
const FUEL_TIERS: usize = 16;

pub(super) struct Template {
    /// Each has twice the fuel of the one before, for ever larger chats. Threads that shared them would fight over
    /// the lock on the template and over the reference counts of its strings.
    environments: ThreadLocal<[OnceCell<Environment<'static>>; FUEL_TIERS]>,
    source: String,
    variables: serde_json::Map<String, serde_json::Value>,
    date: i64,
    pub has_generation_tags: bool,
    /// Whether what a `generation` tag prints may become a value, on which the template can then act.
    pub may_capture_generation_tags: bool,
    pub controls: Controls,
    /// The tags that may enclose reasoning within a reply's text.
    pub reasoning_tags: Vec<String>,
    /// For chats without tools, and with them.
    capabilities: [OnceLock<TemplateCapabilities>; 2],
    keys_read: OnceLock<KeysRead>,
}

/// What a template raised.
#[derive(PartialEq, Eq)]
pub(super) struct Failure {
    cause: String,
    line: usize,
    /// It is at fault itself, whichever message it had come to.
    pub is_the_templates_own: bool,
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} (line {} of the template)", self.cause, self.line)
    }
}

impl Template {
    /// Compiles a Jinja chat template with the settings and functions that transformers gives it.
    pub fn new(
        source: &str,
        variables: &serde_json::Map<String, serde_json::Value>,
        special_tokens: &[String],
        date: i64,
    ) -> Result<Self> {
        let unusable = |error| {
            Error::new(format!("the chat template cannot be used: {error}. Fix it, or pass another chat_template"))
        };
        let (source, has_generation_tags) = rewrite_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        let controls = Controls::new(&source, variables.get("eos_token").and_then(|eos| eos.as_str()), special_tokens);
        let template = Self {
            environments: ThreadLocal::new(),
            reasoning_tags: reasoning_tags(&source, &controls),
            may_capture_generation_tags: may_capture_generation_tags(&source),
            source,
            variables: variables.clone(),
            date,
            has_generation_tags,
            controls,
            capabilities: Default::default(),
            keys_read: OnceLock::new(),
        };
        template.environment(0).map_err(unusable)?;
        let greeting = ["user", "assistant"].map(|role| Message::new(role, "Hello".into()).to_value());
        match template.run(Value::from_pairs([("messages", greeting)]), 0) {
            Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                Err(unusable(python::invalid("it does not come to an end")))
            }
            _ => Ok(template),
        }
    }

    pub fn capabilities(&self, has_tools: bool) -> &TemplateCapabilities {
        self.capabilities[usize::from(has_tools)].get_or_init(|| TemplateCapabilities::detect(self, has_tools))
    }

    pub fn keys_read(&self) -> &KeysRead {
        self.keys_read.get_or_init(|| KeysRead::detect(self))
    }

    pub fn writes(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    /// Whether its source has the word as a string of its own.
    pub fn quotes(&self, word: &str) -> bool {
        self.occurrences(word).any(|(before, after)| before.ends_with(['"', '\'']) && after.starts_with(['"', '\'']))
    }

    /// Whether its source has the word, and not only as a part of a longer name.
    pub fn has_word(&self, word: &str) -> bool {
        let is_in_a_name = |character: char| character.is_alphanumeric() || character == '_';
        self.occurrences(word)
            .any(|(before, after)| !before.ends_with(is_in_a_name) && !after.starts_with(is_in_a_name))
    }

    /// The source before and after each.
    fn occurrences<'t>(&'t self, word: &'t str) -> impl Iterator<Item = (&'t str, &'t str)> {
        self.source.match_indices(word).map(|(at, _)| (&self.source[..at], &self.source[at + word.len()..]))
    }

    /// Whether it has tags for reasoning, and `<think>` is not among them.
    pub fn has_own_reasoning_tags(&self) -> bool {
        self.reasoning_tags.len() > USUAL_REASONING_TAGS.len() && !self.source.contains("think>")
    }

    /// Renders a chat with its tools and variables, and with `extra` variables.
    pub fn render(&self, chat: &Conversation, extra: &[(&str, Value)]) -> std::result::Result<String, Failure> {
        self.render_values(chat, chat.messages.iter().map(Message::to_value).collect(), extra)
    }

    /// Like [`Self::render`], with `messages` in place of the chat's own.
    pub fn render_values(
        &self,
        chat: &Conversation,
        messages: Vec<Value>,
        extra: &[(&str, Value)],
    ) -> std::result::Result<String, Failure> {
        // Some templates look back over all messages, or copy all text so far, at each message.
        let count = messages.len() as u64;
        let fuel = chat.bytes as u64 * (8 + count / 8) + 64 * count * count;
        let own =
            [("messages", Value::from(messages))].into_iter().chain(chat.tools.clone().map(|tools| ("tools", tools)));
        let variables = chat.variables.iter().filter_map(|(name, value)| Some((name.as_str()?, value.clone())));
        let context = variables.chain(own).chain(extra.iter().cloned()).map(|(name, value)| (name.into(), value));
        self.run(map_of(context.collect()), fuel).map_err(|error| Failure {
            cause: error.detail().map_or(error.kind().to_string(), Into::into),
            line: error.line().unwrap_or(1),
            is_the_templates_own: matches!(
                error.kind(),
                ErrorKind::OutOfFuel | ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::UnknownFunction
            ),
        })
    }

    fn run(&self, context: Value, fuel: u64) -> std::result::Result<String, minijinja::Error> {
        let tier = ((fuel / MIN_FUEL + 1).next_power_of_two().ilog2() as usize).min(FUEL_TIERS - 1);
        self.environment(tier)?.get_template(NAME)?.render(context)
    }

    /// This thread's environment for a tier of fuel.
    fn environment(&self, tier: usize) -> std::result::Result<&Environment<'static>, minijinja::Error> {
        let slot = &self.environments.get_or_default()[tier];
        match slot.get() {
            Some(environment) => Ok(environment),
            None => self.compile(MIN_FUEL << tier).map(|environment| slot.get_or_init(|| environment)),
        }
    }

    fn compile(&self, fuel: u64) -> std::result::Result<Environment<'static>, minijinja::Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(fuel));
        python::install(&mut environment);
        environment
            .add_function("raise_exception", |message: Value| Err::<(), _>(python::invalid(message.to_string())));
        let moment = chrono::DateTime::from_timestamp(self.date, 0).unwrap_or_default();
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            write!(text, "{}", moment.format(format))
                .map(|()| text)
                .map_err(|_| python::invalid("the date format is not known"))
        });
        let defaults = [("tools", Value::from(())), ("documents", ().into()), ("add_generation_prompt", false.into())];
        for (name, value) in defaults {
            environment.add_global(name, value);
        }
        for (name, value) in &self.variables {
            environment.add_global(name.clone(), Serde(value));
        }
        environment.add_template_owned(NAME, self.source.clone())?;
        Ok(environment)
    }
}

/// Whether a block that captures its output may enclose a rewritten `generation` tag. Such a block ends after the tag.
fn may_capture_generation_tags(source: &str) -> bool {
    const ENDS: [&str; 5] = ["endmacro", "endset", "endfilter", "endcall", "endblock"];
    let Some((_, after_the_first)) = source.split_once(GENERATION_VARIABLES[0]) else { return false };
    ENDS.iter().any(|end| after_the_first.contains(end)) || source.contains("recursive")
}

fn reasoning_tags(source: &str, controls: &Controls) -> Vec<String> {
    let is_for_reasoning = |tag: &&str| ["think", "channel"].iter().any(|word| tag.to_lowercase().contains(word));
    let own = controls.find(source).map(|tag| &source[tag]).filter(is_for_reasoning);
    let tags: std::collections::BTreeSet<&str> = own.chain(USUAL_REASONING_TAGS).collect();
    tags.into_iter().map(Into::into).collect()
}

/// Turns `generation` blocks, which minijinja lacks, into `with` blocks that print a variable at each edge.
fn rewrite_generation_tags(mut source: &str) -> (String, bool) {
    let mut rewritten = String::new();
    let mut has_tags = false;
    while let Some(brace) = source.find('{') {
        rewritten += &source[..brace];
        source = &source[brace..];
        let until = |close: &str| source[1..].find(close).map_or(1, |at| at + 3);
        let mut taken = if source.starts_with("{#") { until("#}") } else { 1 };
        let inside = source
            .starts_with("{%")
            .then(|| source.get(2..until("%}").saturating_sub(2)))
            .flatten()
            .unwrap_or_default();
        let name = inside.trim_matches(['-', '+']).trim();
        if let Some(edge) = ["generation", "endgeneration"].iter().position(|tag| *tag == name) {
            let (left, right) = inside.split_once(name).unwrap_or_default();
            let block = ["with", "endwith"][edge];
            let variable = GENERATION_VARIABLES[edge];
            rewritten += &format!("{{%{left}{block} %}}{{{{ {variable} }}}}{{% {block}{right}%}}");
            taken = inside.len() + 4;
            has_tags = true;
        } else {
            rewritten += &source[..taken];
        }
        source = &source[taken..];
    }
    (rewritten + source, has_tags)
}
