//! Finds a reply without `generation` tags: it is what lies between its neighbours, less an opener and a closer.
//!
//! Only the edges of that gap are matched, so control strings quoted in a message cannot move a span.

use std::ops::Range;

use super::layout::Layout;
use super::pattern::{trim_end, trim_start};
use super::pieces::{Fragment, FragmentKind};
use super::probe::{Prober, ReplySuffix};
use super::{ChatOptions, ChatRejection, Message, Result};

pub(super) const OVERRIDE: &str = "Pass reply_header and reply_terminator, or a template with generation tags";

pub(super) struct ReplyLocator<'a, 'p> {
    pub layout: &'a Layout<'a>,
    pub options: &'a ChatOptions,
    pub prober: &'a mut Prober<'p>,
    /// Set when a reply has been found from its own text.
    pub is_unanchored: bool,
    /// The replies that the template gives no stop token where they stand, so that they end with their text.
    pub unstopped: Vec<usize>,
}

/// The stop token that a chat lacks after its last reply, because the template ends a turn only by starting the next.
pub(super) fn missing_stop(reply: &Message, options: &ChatOptions, prober: &mut Prober) -> Option<String> {
    let of_a_reply = prober.ending(false);
    if of_a_reply.stop.is_some() {
        return None;
    }
    match options.reply_terminator.as_ref().filter(|_| !reply.has_calls()) {
        Some(terminator) if of_a_reply.at_the_end.contains(terminator) => None,
        Some(terminator) if prober.template.controls.eos.as_ref() == Some(terminator) => Some(terminator.clone()),
        Some(terminator) => of_a_reply.missing_through(terminator).map(Into::into),
        None => {
            let closers = prober.closers(reply.has_calls(), None);
            let terminator = &closers.first()?.terminator;
            let own = prober.ending(reply.has_calls());
            // A last call may be written a little otherwise than an earlier one.
            let as_for_a_reply =
                || of_a_reply.missing_through(terminator).filter(|_| !own.at_the_end.contains(terminator));
            own.missing_through(terminator).or_else(as_for_a_reply).map(Into::into)
        }
    }
}

/// Where the text of a message that is no reply starts or ends. None if the template has not written that edge.
pub(super) fn edge(layout: &Layout, index: usize, is_start: bool) -> Result<Option<usize>> {
    let message = &layout.messages[index];
    let pieces = layout.pieces_of(index);
    let outermost = if is_start { pieces.first() } else { pieces.last() };
    let fault = match outermost {
        // Two replies in a row are told apart by their own texts.
        _ if message.is_reply() && pieces.iter().any(Fragment::is_whole) => return Ok(None),
        _ if message.is_reply() => "is an empty reply next to another, so nothing shows where they part. Leave it out",
        Some(piece) if piece.unmarked.is_none() => match if is_start { &piece.starts[..] } else { &piece.ends[..] } {
            _ if piece.kind == FragmentKind::Data => return Ok(None),
            [] if layout.extent(index).is_none() => return Ok(None),
            [at] => return Ok(Some(*at)),
            [] => "is cut short by the template. Use a template with generation tags",
            _ => "is written twice by the template. Use a template with generation tags",
        },
        _ => "has no text that can be followed through the template. Use a template with generation tags",
    };
    Err(ChatRejection::Uncertain(format!("{} {fault}", message.title())))
}

impl ReplyLocator<'_, '_> {
    /// Finds reply `index` in the rendered text, between the messages before and after it.
    pub fn reply(&mut self, index: usize) -> Result<Range<usize>> {
        let layout = self.layout;
        let Some(before) = index.checked_sub(1) else {
            let fix = "Put a message before it, or use a template with generation tags";
            let fault = format!("the chat begins with a reply, so nothing shows where it starts. {fix}");
            return Err(ChatRejection::Uncertain(fault));
        };
        // Some templates gather the system messages at the start, where they are no reply's neighbour.
        let is_system = |other: usize| layout.messages[other].role() == "system";
        let is_gathered = |other: usize| {
            let start = |message: usize| layout.extent(message).map(|extent| extent.start);
            is_system(other) && (0..other).any(|earlier| start(other).is_some() && start(earlier) > start(other))
        };
        let edge = |layout, other, is_start| if is_gathered(other) { Ok(None) } else { edge(layout, other, is_start) };
        let after_the_last = edge(layout, before, false)?;
        let is_last = index + 1 == layout.messages.len();
        let before_the_next = if is_last { Some(layout.text.len()) } else { edge(layout, index + 1, true)? };

        let gap_start = after_the_last.unwrap_or_else(|| self.end_of_what_comes_before(index));
        // The gap ends at whichever message comes next: some templates move the system prompt to the last question.
        let later_edges = &layout.edges[layout.edges.partition_point(|edge| edge.at <= gap_start)..];
        let gap_end = match later_edges.first() {
            Some(edge) if edge.is_start && !is_last && before_the_next.is_none_or(|next| next > gap_start) => edge.at,
            None if before_the_next.is_none() || is_last => layout.text.len(),
            _ => return Err(self.uncertain(index, "is not written between its neighbours")),
        };
        let gap = gap_start..gap_end;
        let by_opener = after_the_last.map(|_| self.after_opener(index, &gap));
        let start = self.or_by_own_text(index, by_opener, |finder| finder.after_header(index, &gap))?;
        let body = start..gap_end;
        if !is_last
            && !is_gathered(index + 1)
            && let Some(end) = self.end_without_a_stop_token(index, &body)
        {
            self.unstopped.push(index);
            return Ok(start..end);
        }
        let by_closer = before_the_next.map(|_| self.before_closer(index, &body));
        let end = self.or_by_own_text(index, by_closer, |finder| finder.after_first_terminator(index, &body))?;
        Ok(start..end)
    }

    /// Where a reply ends, if the template ends a turn only by starting the next, and that is a system message or
    /// another reply. Its marker is no stop token, so the model must not learn to write it.
    fn end_without_a_stop_token(&mut self, index: usize, body: &Range<usize>) -> Option<usize> {
        let next = self.layout.messages.get(index + 1).filter(|next| next.role() != "user" && !next.is_result())?;
        if self.prober.ending(false).stop.is_some() || self.options.reply_terminator.is_some() {
            return None;
        }
        let own_end = self.layout.extent(index)?.end;
        let next_start = if next.is_reply() { self.layout.extent(index + 1)?.start } else { body.end };
        let between = self.layout.text.get(own_end..next_start)?;
        let header = self.prober.opener("user").map(|opener| opener.header.clone()).filter(|_| next.is_reply());
        let marker = match header {
            Some(header) => between.rfind(&header).filter(|_| !header.is_empty())?,
            None => self.prober.template.controls.find(between).last()?.start,
        };
        let closers = self.prober.closers(false, Some("user"));
        let is_stopped = closers.iter().any(|closer| between.contains(&closer.terminator));
        (!is_stopped).then_some(own_end + marker)
    }

    /// Turns to `search` where there is no neighbour to go by, or the template has put more than usual in the gap.
    fn or_by_own_text(
        &mut self,
        index: usize,
        by_neighbour: Option<Result<usize>>,
        search: impl FnOnce(&mut Self) -> Result<usize>,
    ) -> Result<usize> {
        let pieces = self.layout.pieces_of(index);
        let has_own_marks =
            pieces.iter().all(|piece| piece.unmarked.is_none() || matches!(piece.kind, FragmentKind::CallName(_)));
        let has_override = self.options.reply_header.is_some() || self.options.reply_terminator.is_some();
        let found = match by_neighbour {
            Some(Err(fault)) if has_own_marks && !has_override && self.layout.extent(index).is_some() => {
                search(self).map_err(|_| fault)?
            }
            Some(outcome) => return outcome,
            None if has_own_marks => search(self)?,
            None => return Err(self.uncertain(index, "has no neighbour, and no text, that can be followed")),
        };
        self.is_unanchored = true;
        Ok(found)
    }

    fn uncertain(&self, index: usize, fault: &str) -> ChatRejection {
        ChatRejection::Uncertain(format!("{} {fault}. {OVERRIDE}", self.layout.messages[index].title()))
    }

    /// The names and ids of a reply, of the results before it and their calls, and of the message after it.
    fn labels(&self, index: usize) -> Vec<String> {
        let messages = self.layout.messages;
        let results_before = messages[..index].iter().rev().take_while(|message| message.is_result()).count();
        let near = &messages[index.saturating_sub(results_before + 1)..messages.len().min(index + 2)];
        if near.iter().all(|message| message.only_text().is_some()) {
            return Vec::new();
        }
        let mut labels: Vec<String> = near.iter().flat_map(Message::labels).map(|label| label.to_string()).collect();
        // Templates write nothing, or this, for a name that is missing.
        labels.extend(labels.first().map(|_| ["unknown".into(), String::new()]).into_iter().flatten());
        labels
    }

    fn after_opener(&mut self, index: usize, gap: &Range<usize>) -> Result<usize> {
        let text = &self.layout.text[gap.clone()];
        if let Some(header) = &self.options.reply_header {
            let at = text.find(header).ok_or_else(|| self.uncertain(index, "does not begin with reply_header"))?;
            return Ok(gap.start + at + header.len());
        }
        let before = &self.layout.messages[index - 1];
        let labels = self.labels(index);
        let opener = self.prober.opener(before.role());
        let patterns = opener.iter().flat_map(|opener| [&opener.whole, &opener.required]);
        let bodies = patterns.filter_map(|pattern| pattern.strip_from_start(trim_start(text), &labels));
        let mut body = bodies
            .min_by_key(|body| body.len())
            .ok_or_else(|| self.uncertain(index, "begins in a way that the template's other replies do not"))?;
        // Some templates open a new turn after a tool's result only when the call had a text of its own.
        if let Some(plain) = before.is_result().then(|| self.prober.opener("user")).flatten()
            && let Some(rest) = body.strip_prefix(&plain.header).filter(|_| !plain.header.is_empty())
        {
            body = rest.strip_prefix(&plain.prefill).unwrap_or(rest);
        }
        Ok(gap.end - body.len())
    }

    fn before_closer(&mut self, index: usize, body: &Range<usize>) -> Result<usize> {
        let reply = &self.layout.messages[index];
        let text = &self.layout.text[body.clone()];
        if let Some(terminator) = &self.options.reply_terminator {
            match text.rfind(terminator) {
                Some(at) => return Ok(body.start + at + terminator.len()),
                // A call often has a terminator of its own.
                None if reply.has_calls() => {}
                None => return Err(self.uncertain(index, "does not end in reply_terminator")),
            }
        }
        let role_after = self.layout.messages.get(index + 1).map(Message::role);
        let closers = self.closers(reply, role_after);
        let labels = self.labels(index);
        let length = |closer: &ReplySuffix| {
            let rest = closer.tail.strip_from_end(trim_end(text), &labels)?;
            rest.ends_with(&closer.terminator).then_some(rest.len())
        };
        let fault = match closers.is_empty() {
            true => "has no end-of-turn marker in this template",
            false => "ends in a way that the template's other replies do not",
        };
        Ok(body.start + closers.iter().find_map(length).ok_or_else(|| self.uncertain(index, fault))?)
    }

    fn closers(&mut self, reply: &Message, role_after: Option<&str>) -> std::sync::Arc<[ReplySuffix]> {
        // A template that discards calls writes the turn as a plain reply.
        let writes_calls = |prober: &mut Prober| !prober.ending(true).at_the_end.is_empty();
        let is_call = reply.has_calls() && writes_calls(self.prober);
        self.prober.closers(is_call, role_after)
    }

    fn end_of_what_comes_before(&self, index: usize) -> usize {
        let own_start = self.layout.extent(index).map_or(usize::MAX, |own| own.start);
        let ends = (0..index).rev().filter_map(|earlier| Some((earlier, self.layout.extent(earlier)?.end)));
        let mut latest = 0;
        for (earlier, end) in ends.filter(|&(_, end)| end <= own_start) {
            latest = latest.max(end);
            // Only a system message may be written out of its order.
            if self.layout.messages[earlier].role() != "system" {
                break;
            }
        }
        latest
    }

    /// Searches back from the reply's own text.
    fn after_header(&mut self, index: usize, gap: &Range<usize>) -> Result<usize> {
        let own_start = self.layout.extent(index).map_or(gap.end, |own| own.start.clamp(gap.start, gap.end));
        let lead = &self.layout.text[gap.start..own_start];
        let opener = self.prober.opener("user");
        let (header, prefill) = match (&self.options.reply_header, &opener) {
            (Some(header), _) => (header.as_str(), ""),
            (None, Some(opener)) => (opener.header.as_str(), opener.prefill.as_str()),
            (None, None) => ("", ""),
        };
        let closers = self.prober.closers(false, Some("user"));
        let follows_a_reply = || closers.iter().any(|closer| lead.trim_end().ends_with(&closer.terminator));
        let end = match lead.rfind(header).filter(|_| !header.is_empty()) {
            Some(at) => Some(at + header.len()),
            // Some templates give the second of two replies in a row no header.
            None if index > 0 && self.layout.messages[index - 1].is_reply() => {
                let ends =
                    closers.iter().filter_map(|closer| Some(lead.find(&closer.terminator)? + closer.terminator.len()));
                ends.min().map(|end| lead.len() - lead[end..].trim_start().len())
            }
            None => (header.is_empty() && follows_a_reply()).then(|| lead.trim_end().len()),
        };
        let end = end.ok_or_else(|| self.uncertain(index, "has no header, and the message before shows no end"))?;
        Ok(gap.start + end + if lead[end..].starts_with(prefill) { prefill.len() } else { 0 })
    }

    /// Searches on from the reply's own text.
    fn after_first_terminator(&mut self, index: usize, body: &Range<usize>) -> Result<usize> {
        let reply = &self.layout.messages[index];
        let from = self.layout.extent(index).map_or(body.start, |own| own.end.clamp(body.start, body.end));
        let closers = [Some("tool"), Some("user")].map(|role| self.closers(reply, role));
        let learned = closers.iter().flat_map(|closers| closers.iter()).map(|closer| &closer.terminator);
        let terminators: Vec<&String> = self.options.reply_terminator.iter().chain(learned).collect();
        let is_quoted = |call: minijinja::Value| terminators.iter().any(|quoted| call.to_string().contains(*quoted));
        let rest = &self.layout.text[from..body.end];
        let ends = terminators.iter().filter_map(|terminator| Some(rest.find(*terminator)? + terminator.len()));
        match ends.min().filter(|_| !reply.calls().any(is_quoted)) {
            Some(end) => Ok(from + end),
            None => Err(self.uncertain(index, "has no certain end, and the message after it shows no start")),
        }
    }
}
