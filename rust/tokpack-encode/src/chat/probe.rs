//! Learns from tiny made-up chats what a template writes before and after a reply.

use std::ops::Range;
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::HashMap;
use minijinja::Value;

use super::capabilities::in_parts;
use super::conversation::is_tool;
use super::pattern::{Pattern, trim_end, trim_start};
use super::samples::{self, AFTER, ARGUMENT, BEFORE, LABEL, OTHER, REPLY, says};
use super::stencil::{Roles, Stencil};
use super::template::Template;
use super::{Conversation, Message, Notes, adapt};

/// The name and id of a call that follows another call's result.
const SECOND_LABEL: &str = "Psecondab";
const MAX_CACHED: usize = 1024;

/// What lies between the text of the message before and a reply.
pub(super) struct ReplyPrefix {
    /// What every reply has.
    pub required: Pattern,
    /// That and the rest of the generation prompt, such as `<think>`, which is not trained where a reply has it.
    pub whole: Pattern,
    /// What the generation prompt adds to the message before, in two parts: what every reply has, and the rest.
    pub header: String,
    pub prefill: String,
}

/// What lies between a reply and the text of the message after it, or the end.
pub(super) struct ReplySuffix {
    /// The last control string that is trained.
    pub terminator: String,
    pub tail: Pattern,
}

/// How a chat goes on after the text of a reply, or the arguments of a call.
#[derive(Default)]
pub(super) struct Ending {
    /// Where the chat ends there, without what some templates add to any chat.
    pub at_the_end: String,
    /// Where a question or a result follows, up to its text.
    pub before_more: String,
    /// The last control string of `at_the_end`.
    pub stop: Option<String>,
}

#[derive(Default)]
struct Learned {
    openers: HashMap<CompactString, Option<Arc<ReplyPrefix>>>,
    closers: HashMap<(bool, Option<CompactString>), Arc<[ReplySuffix]>>,
    endings: [Option<Arc<Ending>>; 2],
    final_stops: Option<Arc<[String]>>,
    stencils: HashMap<Roles, Option<Stencil>>,
}

/// What one thread has learned, by the setting of the chat.
#[derive(Default)]
pub struct ProbeCache(HashMap<(bool, bool, String), Learned>);

pub(super) struct Prober<'a> {
    pub template: &'a Template,
    setting: Setting<'a>,
    learned: &'a mut Learned,
}

struct Setting<'a> {
    template: &'a Template,
    has_tools: bool,
    /// Some templates write more around a part than around a string.
    has_parts: bool,
    variables: Vec<(Value, Value)>,
}

impl<'a> Prober<'a> {
    pub fn new(template: &'a Template, chat: &Conversation, cache: &'a mut ProbeCache) -> Self {
        if cache.0.len() > MAX_CACHED {
            cache.0.clear();
        }
        let has_parts = chat.messages.iter().any(|message| message.is_reply() && message.parts().is_some());
        let setting =
            Setting { template, has_parts, has_tools: chat.tools.is_some(), variables: chat.variables.clone() };
        let variables = setting.variables.iter().map(|variable| format!("{variable:?}")).collect();
        let learned = cache.0.entry((setting.has_tools, has_parts, variables)).or_default();
        if learned.openers.len() + learned.closers.len() + learned.stencils.len() > MAX_CACHED {
            *learned = Learned::default();
        }
        Self { template, setting, learned }
    }

    /// The stencil for the chat's roles, if the chat is plain and the template has one.
    pub fn stencil(&mut self, chat: &Conversation) -> Option<&Stencil> {
        let roles = Roles::of(chat, self.template)?;
        self.learned.stencils.entry(roles).or_insert_with(|| Stencil::learn(self.template, chat)).as_ref()
    }

    /// Finds what the template writes between a message of `role` and the reply to it, from sample chats.
    pub fn opener(&mut self, role_before: &str) -> Option<Arc<ReplyPrefix>> {
        let learn = || self.setting.opener(role_before).map(Into::into);
        self.learned.openers.entry(role_before.into()).or_insert_with(learn).clone()
    }

    /// Finds the ways in which the template ends a reply before `role_after`, each with its stop token.
    pub fn closers(&mut self, is_call: bool, role_after: Option<&str>) -> Arc<[ReplySuffix]> {
        let key = (is_call, role_after.map(Into::into));
        self.learned.closers.entry(key).or_insert_with(|| self.setting.closers(is_call, role_after).into()).clone()
    }

    /// The tokens that end a chat: EOS, and the last control string that the template writes after a last reply.
    pub fn final_stops(&mut self) -> Arc<[String]> {
        if let Some(known) = &self.learned.final_stops {
            return known.clone();
        }
        let stops = self.ending(false).stop.iter().chain(&self.template.controls.eos).cloned().collect();
        self.learned.final_stops.insert(stops).clone()
    }

    pub fn ending(&mut self, is_call: bool) -> Arc<Ending> {
        let learn = || self.setting.ending(is_call).unwrap_or_default().into();
        self.learned.endings[usize::from(is_call)].get_or_insert_with(learn).clone()
    }
}

impl Ending {
    /// What the next turn adds, up to and including `terminator`, if a chat that ends here lacks that.
    pub fn missing_through(&self, terminator: &str) -> Option<&str> {
        let added = self.before_more.strip_prefix(self.at_the_end.as_str())?;
        let end = added.find(terminator)? + terminator.len();
        (!self.at_the_end.contains(terminator)).then_some(&added[..end])
    }
}

fn call(label: &str) -> Message {
    samples::calls(&samples::call(label))
}

/// A question and its answer, and the word after which the answer's closer comes.
fn exchange(is_call: bool) -> ([Message; 2], &'static str) {
    let (answer, last_word) = if is_call { (call(LABEL), ARGUMENT) } else { (says("assistant", REPLY), REPLY) };
    ([says("user", OTHER), answer], last_word)
}

impl Setting<'_> {
    fn render(&self, messages: &[&[Message]], add_generation_prompt: bool) -> Option<String> {
        let mut chat = Conversation {
            messages: messages.concat().iter().map(|message| in_parts(message, self.has_parts)).collect(),
            tools: self.has_tools.then(|| samples::tools(&samples::tool())),
            variables: self.variables.clone(),
            bytes: 0,
        };
        adapt::to_template(&mut chat, self.template, &mut Notes::default());
        self.template.render(&chat, &[("add_generation_prompt", add_generation_prompt.into())]).ok()
    }

    /// The text after `word`, which must occur.
    fn after(&self, word: &str, messages: &[&[Message]], add_generation_prompt: bool) -> Option<String> {
        Some(self.render(messages, add_generation_prompt)?.split_once(word)?.1.into())
    }

    fn opener(&self, role: &str) -> Option<ReplyPrefix> {
        let controls = &self.template.controls;
        let mut lead = if is_tool(role) { exchange(true).0.to_vec() } else { Vec::new() };
        lead.push(says(role, BEFORE));
        let reply = says("assistant", REPLY);
        let mut reasoned = reply.clone();
        reasoned.set("reasoning_content", REPLY.into());
        let mut result = says("tool", OTHER);
        result.set("tool_call_id", SECOND_LABEL.into());
        let turns = [
            vec![reply.clone()],
            vec![reply.clone(), says("user", OTHER), reply.clone()],
            vec![reasoned],
            vec![call(SECOND_LABEL)],
            vec![call(SECOND_LABEL), result, reply],
        ];
        let head = |turn: &Vec<Message>| {
            let text = self.after(BEFORE, &[&lead, turn], false)?;
            let end = [REPLY, SECOND_LABEL].iter().filter_map(|word| text.find(word)).min()?;
            Some(text[..end].to_string())
        };
        let heads: Vec<String> = turns.iter().filter_map(head).collect();
        let shared = heads.iter().map(String::as_str).reduce(|shared, head| controls.common_start(shared, head))?;

        let prompted = self.after(BEFORE, &[&lead], true);
        let bare = self.after(BEFORE, &[&lead], false).unwrap_or_default();
        let trailer = self.trailer();
        let is_a_prompt = |prompted: &&str| *prompted != bare || trailer.is_some();
        let (required, whole) = match prompted.as_deref().filter(is_a_prompt) {
            Some(prompted) => (controls.common_start(prompted, shared), prompted),
            None => (shared, if bare.starts_with(shared) { &bare } else { shared }),
        };
        // A prompt that parts from real turns before any header would leave the header to be trained.
        let closing = controls.common_start(&bare, shared).trim_end();
        let required = if required.trim_end().len() <= closing.len() && required != whole { shared } else { required };
        if required.trim().is_empty() {
            return None;
        }
        let closed = trailer.and_then(|trailer| bare.strip_suffix(&trailer)).unwrap_or(&bare);
        let added = |text: &str| text[controls.common_start(text, closed).len()..].trim_start().to_string();
        let header = added(required);
        Some(ReplyPrefix {
            required: Pattern::new(trim_start(required)),
            whole: Pattern::new(trim_start(whole)),
            prefill: added(whole).strip_prefix(&header).unwrap_or_default().into(),
            header,
        })
    }

    /// What the template writes at the end of any chat, after the last turn's closer. Mostly it is a reply's header.
    fn trailer(&self) -> Option<String> {
        let chat = [says("user", BEFORE), says("assistant", REPLY), says("user", AFTER)];
        let asked = self.after(BEFORE, &[&chat[..1]], false)?;
        let ending = self.after(REPLY, &[&chat[..2]], false)?;
        let goes_on = self.after(REPLY, &[&chat], false)?;
        // The first control string ends the question.
        let trailer = &asked[self.template.controls.find(&asked).nth(1)?.start..];
        // What also stands before the next question is a part of the closer, and so is a final EOS.
        let is_a_closer = goes_on.starts_with(ending.trim_end())
            || self.template.controls.eos.as_ref().is_some_and(|eos| trailer.trim_end() == eos);
        (ending.ends_with(trailer) && !is_a_closer).then(|| trailer.into())
    }

    /// The texts between an answer and a message of `role`, wherever in a chat the two stand.
    fn gaps_before(&self, is_call: bool, role: &str) -> Vec<String> {
        let (lead, last_word) = exchange(is_call);
        let reply = says("assistant", OTHER);
        let sequel = [says(role, AFTER), reply.clone(), says("user", OTHER), reply];
        let gap = |length: usize| {
            let text = self.after(last_word, &[&lead, &sequel[..length]], false)?;
            Some(text.split_once(AFTER)?.0.to_string())
        };
        [1, 2, 4].into_iter().filter_map(gap).collect()
    }

    fn ending(&self, is_call: bool) -> Option<Ending> {
        let (lead, last_word) = exchange(is_call);
        let text = self.after(last_word, &[&lead], false)?;
        let at_the_end = self.trailer().and_then(|trailer| text.strip_suffix(&trailer)).unwrap_or(&text);
        let gaps = self.gaps_before(is_call, if is_call { "tool" } else { "user" });
        Some(Ending {
            stop: self.template.controls.find(at_the_end).last().map(|last| at_the_end[last].into()),
            at_the_end: at_the_end.into(),
            before_more: gaps.into_iter().next().unwrap_or_default(),
        })
    }

    fn closers(&self, is_call: bool, role_after: Option<&str>) -> Vec<ReplySuffix> {
        let (Some(ending), Some(of_a_reply)) = (self.ending(is_call), self.ending(false)) else { return Vec::new() };
        let controls = &self.template.controls;
        // Such a template ends a reply only by starting the next turn, so that turn's first token is the stop token.
        let is_open = of_a_reply.stop.is_none();
        let usual_role = |role: &str| role == "user" || is_call && is_tool(role);
        if !role_after.is_none_or(usual_role) && is_open || !is_open && ending.stop.is_none() {
            return Vec::new();
        }
        let reply_closer = is_call.then(|| self.closers(false, Some("user")).into_iter().next()).flatten();

        // `text` and `other` are the same answer's closers at the end of a chat and within one.
        let terminator_in = |text: &str, other: &str, is_last: bool| {
            let is = |wanted: Option<&String>, control: &Range<usize>| {
                wanted.is_some_and(|wanted| *wanted == text[control.clone()])
            };
            let found = || controls.find(text);
            let shared = controls.common_start(text, other).len();
            let final_eos = found().last().filter(|last| is_last && is(controls.eos.as_ref(), last));
            let as_for_replies = found().find(|each| is(reply_closer.as_ref().map(|closer| &closer.terminator), each));
            let opens_the_next_turn = found().find(|control| is_open && control.end > shared);
            let last_shared = found().take_while(|control| control.end <= shared).last();
            final_eos.or(as_for_replies).or(opens_the_next_turn).or(last_shared).or(found().next())
        };
        let closer = |text: &str, terminator: Range<usize>| ReplySuffix {
            tail: Pattern::new(trim_end(&text[terminator.end..])),
            terminator: text[terminator].into(),
        };
        let Ending { at_the_end, before_more, .. } = &ending;
        match role_after {
            Some(role) => {
                let gaps = self.gaps_before(is_call, role);
                gaps.iter().filter_map(|gap| Some(closer(gap, terminator_in(gap, at_the_end, false)?))).collect()
            }
            // By the time that this closer is looked for, the missing stop token has been appended.
            None if is_open => {
                let terminator = terminator_in(before_more, at_the_end, false);
                let through = |end: usize| before_more.get(..end.max(at_the_end.len())).unwrap_or(before_more);
                terminator.map(|terminator| closer(through(terminator.end), terminator)).into_iter().collect()
            }
            None => {
                let text = self.after(exchange(is_call).1, &[&exchange(is_call).0], false).unwrap_or_default();
                terminator_in(at_the_end, before_more, true).map(|found| closer(&text, found)).into_iter().collect()
            }
        }
    }
}
