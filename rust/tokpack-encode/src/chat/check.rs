//! Checks a chat's spans against the places of its pieces. A reply's own have no part in finding it, unless it is
//! unanchored.
//!
//! Each reply that is sought lies inside the spans, nothing else does, and each reply ends in a stop token.

use std::ops::Range;

use super::layout::Layout;
use super::pieces::{Fragment, FragmentKind};
use super::probe::Prober;
use super::tags::starting_within;
use super::{ChatOptions, ChatRejection, Notes, OnDiscard};

/// A shorter name or id could occur in a template's text by chance.
const MIN_LABEL_BYTES: usize = 4;

pub(super) struct Check<'a, 'p> {
    pub layout: &'a Layout<'a>,
    /// In order.
    pub spans: &'a [Range<usize>],
    pub is_sought: &'a [bool],
    /// The replies before a system message or another reply, in a template that has no stop token for them.
    pub unstopped: &'a [usize],
    /// The spans are from `generation` tags, whose author decides about reasoning and headers.
    pub is_tagged: bool,
    pub options: &'a ChatOptions,
    pub prober: &'a mut Prober<'p>,
}

impl Check<'_, '_> {
    pub fn run(&mut self, notes: &mut Notes) -> Result<(), ChatRejection> {
        let layout = self.layout;
        let surroundings = layout.surroundings();
        for (index, message) in layout.messages.iter().enumerate() {
            let outcome = match self.is_sought[index] {
                false => self.lies_outside(index),
                true if message.is_reply() => self.is_a_whole_reply(index, &surroundings[index], notes),
                true => Ok(()),
            };
            outcome.map_err(|fault| self.refusal(&format!("{} {fault}", message.title())))?;
        }
        self.lies_outside(layout.messages.len()).map_err(|fault| self.refusal(&format!("the list of tools {fault}")))
    }

    fn refusal(&self, fault: &str) -> ChatRejection {
        let fix = match self.is_tagged {
            true => "Fix the template's generation tags, or pass reply_header and reply_terminator",
            false => super::gaps::OVERRIDE,
        };
        ChatRejection::WrongMask(format!("{fault}. {fix}"))
    }

    /// The span that has all of `place`.
    fn span_around(&self, place: &Range<usize>) -> Option<&Range<usize>> {
        let first = self.spans.partition_point(|span| span.end < place.end);
        self.spans.get(first).filter(|span| span.start <= place.start)
    }

    fn lies_outside(&self, index: usize) -> Result<(), &'static str> {
        let overlaps = |place: Range<usize>| {
            let first = self.spans.partition_point(|span| span.end <= place.start);
            self.spans.get(first).is_some_and(|span| span.start < place.end)
        };
        let pieces = self.layout.pieces_of(index).iter().filter(|piece| !piece.is_empty);
        if pieces.flat_map(Fragment::places).any(overlaps) { Err("lies inside a reply's span") } else { Ok(()) }
    }

    /// Checks that the span trained for reply `index` holds all of it and ends at a stop token, or says what is wrong.
    fn is_a_whole_reply(&mut self, index: usize, around: &Range<usize>, notes: &mut Notes) -> Result<(), &'static str> {
        let layout = self.layout;
        let extent = layout.extent(index);
        let near = starting_within(self.spans, around);
        let own = extent.as_ref().and_then(|extent| self.span_around(&(extent.start..extent.start)));
        if self.is_tagged && near.is_empty() && own.is_none() {
            notes.add("untagged_replies");
            return Ok(());
        }
        for piece in layout.pieces_of(index) {
            let is_optional =
                self.is_tagged && matches!(piece.kind, FragmentKind::Reasoning | FragmentKind::InlineReasoning);
            if !is_optional && !self.lies_inside(piece, around, near) {
                return Err("is written partly outside its span");
            }
        }
        let is_unstopped = self.unstopped.contains(&index);
        notes.add_if(is_unstopped, "unterminated_replies");
        if self.is_tagged {
            let last = near.last().or(own).cloned().unwrap_or_default();
            if !is_unstopped && !self.is_stopped(&last, around) {
                if self.options.on_discard != OnDiscard::Warn {
                    return Err("has no stop token, so the model would not learn to end it \
                                (on_discard=\"warn\" trains it all the same)");
                }
                notes.add("unterminated_replies");
            }
            return Ok(());
        }
        let Some(span) = own.or(near.first()).cloned() else { return Ok(()) };
        if self.starts_in_a_result(index, &span) {
            return Err("has a span that starts inside the result before it");
        }
        if !is_unstopped
            && self.options.reply_terminator.is_none()
            && !(self.is_stopped(&span, around) && self.ends_once(index, &span))
        {
            return Err("has a span that does not end at its stop token");
        }
        Ok(())
    }

    /// What the template has left out is no fault of the spans.
    fn lies_inside(&self, piece: &Fragment, around: &Range<usize>, near: &[Range<usize>]) -> bool {
        let text = &self.layout.text;
        if let Some(needle) = &piece.unmarked {
            let has = |stretch: &Range<usize>| text.get(stretch.clone()).is_some_and(|text| text.contains(needle));
            return !has(around) || near.iter().any(has);
        }
        // A result's header may repeat the name of a call.
        let is_the_calls_own = |place: &Range<usize>| near.last().is_none_or(|span| place.start < span.end);
        let counts = |place: &Range<usize>| !matches!(piece.kind, FragmentKind::CallName(_)) || is_the_calls_own(place);
        let mut places = piece.places().filter(counts).peekable();
        places.peek().is_none() || places.any(|place| self.span_around(&place).is_some())
    }

    /// Whether a result's id or name stands between the start of the span and the reply's text.
    fn starts_in_a_result(&self, index: usize, span: &Range<usize>) -> bool {
        let messages = self.layout.messages;
        let is_after_a_result = index > 0 && messages[index - 1].is_result() && !messages[index].has_calls();
        let Some(own) = self.layout.extent(index).filter(|_| is_after_a_result) else { return false };
        // A template may write the text of a call after its result.
        let caller = messages[..index].iter().rposition(|message| message.is_reply());
        let moved = caller
            .and_then(|caller| self.layout.pieces_of(caller).iter().find(|piece| piece.kind == FragmentKind::Text));
        let first = moved.and_then(|piece| piece.starts.iter().copied().find(|at| span.contains(at)));
        let lead = self.layout.text.get(span.start..first.unwrap_or(own.start)).unwrap_or_default();
        let labels = messages[index - 1].labels().map(|label| label.to_string());
        labels.filter(|label| label.len() >= MIN_LABEL_BYTES).any(|label| lead.contains(&label))
    }

    /// Whether the span ends in a final stop token or, where the turn has none left over, in any control string.
    fn is_stopped(&mut self, span: &Range<usize>, around: &Range<usize>) -> bool {
        let text = &self.layout.text;
        let trained = text[span.clone()].trim_end();
        let stops = self.prober.final_stops();
        if stops.iter().any(|stop| trained.ends_with(stop)) {
            return true;
        }
        // Another reply's stop token may follow, where the message between them is discarded.
        let next_span = self
            .spans
            .get(self.spans.partition_point(|next| next.start < span.end))
            .map_or(around.end, |next| next.start);
        let rest = text.get(span.end..around.end.min(next_span)).unwrap_or_default();
        self.prober.template.controls.end(trained) && !stops.iter().any(|stop| rest.contains(stop))
    }

    /// Whether the span has nothing after the reply's first final stop token, apart from another.
    fn ends_once(&mut self, index: usize, span: &Range<usize>) -> bool {
        let pieces = self.layout.pieces_of(index);
        let last = pieces
            .iter()
            .filter_map(|piece| Some((piece.places().next()?.end, piece.kind)))
            .max_by_key(|(end, _)| *end);
        // A template may close the reasoning as a turn of its own, and text without marks may quote a stop token.
        let Some((end, FragmentKind::Text | FragmentKind::Arguments(_))) = last else { return true };
        if pieces.iter().any(|piece| {
            piece.unmarked.is_some() && matches!(piece.kind, FragmentKind::Text | FragmentKind::Arguments(_))
        }) {
            return true;
        }
        let stops = self.prober.final_stops();
        let tail = self.layout.text.get(end..span.end).unwrap_or_default();
        // This is how nearly all replies end, and it needs no search.
        if stops.iter().any(|stop| stop == tail.trim_start()) {
            return true;
        }
        let Some(first) = stops.iter().filter_map(|stop| tail.find(stop)).min() else { return true };
        stops.iter().fold(tail[first..].to_string(), |rest, stop| rest.replace(stop, "")).trim().is_empty()
    }
}
