//! Finds where a template puts each piece of a chat, by rendering it a second time with marks around them.
//!
//! Without the marks, that text must be the real one.

use std::fmt::Write;
use std::ops::Range;

use memchr::memmem;
use minijinja::Value;

use super::pieces::{Fragment, FragmentKind, Marker, Scope};
use super::template::{GENERATION_VARIABLES, Template};
use super::{Conversation, Message};

const STEM: &str = "Zq7Xk";
const EVERYTHING: Scope =
    Scope { neighbours: true, others: true, replies: true, names: true, arguments: true, tools: true };
const NOTHING: Scope =
    Scope { neighbours: false, others: false, replies: false, names: false, arguments: false, tools: false };

#[derive(Default)]
pub(super) struct Layout<'a> {
    pub text: String,
    pub messages: &'a [Message],
    /// In the order of the messages.
    pub pieces: Vec<Fragment>,
    /// Every start and end of the text of a message that is no reply, in the order of the text.
    pub edges: Vec<Edge>,
    /// What `generation` tags enclose.
    pub tagged: Vec<Range<usize>>,
}

#[derive(Clone, Copy)]
pub(super) struct Edge {
    pub at: usize,
    pub is_start: bool,
}

impl<'a> Layout<'a> {
    /// Returns None if not even the `generation` tags can be followed.
    pub fn find(template: &Template, chat: &'a Conversation, text: String) -> Option<Self> {
        let stem = absent_word(STEM, |stem| memmem::find(text.as_bytes(), stem.as_bytes()).is_some());
        let attempt = |scope| Self::with_scope(template, chat, &text, &stem, scope);
        let layout = attempt(EVERYTHING).or_else(|| {
            // A template may act on what a message says. So each kind of piece is marked only if that does no harm.
            let widenings: [fn(Scope) -> Scope; 6] = [
                |scope| Scope { neighbours: true, ..scope },
                |scope| Scope { others: true, ..scope },
                |scope| Scope { replies: true, ..scope },
                |scope| Scope { arguments: true, ..scope },
                |scope| Scope { names: true, ..scope },
                |scope| Scope { tools: true, ..scope },
            ];
            let mut scope = NOTHING;
            let mut best = None;
            for widen in widenings {
                if let Some(layout) = attempt(widen(scope)) {
                    scope = widen(scope);
                    best = Some(layout);
                }
            }
            best
        })?;
        Some(Self { text, ..layout })
    }

    /// Renders the chat with marks around its texts, to find them in `text`. `None` if marks change the rendering.
    fn with_scope(template: &Template, chat: &'a Conversation, text: &str, stem: &str, scope: Scope) -> Option<Self> {
        let mut marker = Marker { stem, scope, reasoning_tags: &template.reasoning_tags, pieces: Vec::new() };
        let marked = template.render(&marker.mark(chat), &generation_marks(stem)).ok()?;

        let mut layout = Self { messages: &chat.messages, pieces: marker.pieces, ..Self::default() };
        let mut rest = text;
        layout.follow_marks(&marked, stem, |between| rest.strip_prefix(between).map(|later| rest = later))?;
        rest.is_empty().then_some(layout)
    }

    /// Renders the chat once, and finds its `generation` tags but none of its pieces.
    ///
    /// The text is the real one only if the template has no captured tags, and the chat spells no mark.
    pub fn of_tags(template: &Template, chat: &'a Conversation) -> Option<Self> {
        let mut layout = Self { messages: &chat.messages, ..Self::default() };
        if !template.has_generation_tags {
            return Some(Self { text: template.render(chat, &[]).ok()?, ..layout });
        }
        let marked = template.render(chat, &generation_marks(STEM)).ok()?;
        let mut text = String::with_capacity(marked.len());
        layout.follow_marks(&marked, STEM, |between| text.write_str(between).ok())?;
        Some(Self { text, ..layout })
    }

    /// Notes where each mark would be without the marks, and passes the stretches between them to `take`.
    fn follow_marks(&mut self, marked: &str, stem: &str, mut take: impl FnMut(&str) -> Option<()>) -> Option<()> {
        let mut open_tags = Vec::new();
        let mut from = 0;
        let mut taken = 0;
        for at in memmem::find_iter(marked.as_bytes(), stem.as_bytes()) {
            take(marked.get(from..at)?)?;
            taken += at - from;
            let (payload, _) = marked[at + stem.len()..].split_once('z')?;
            from = at + stem.len() + payload.len() + 1;
            match (payload.get(..1)?, payload[1..].parse().ok()?) {
                (side @ ("s" | "e"), number) => self.place(number, Edge { at: taken, is_start: side == "s" })?,
                ("g", 0) => open_tags.push(taken),
                ("g", 1) => self.tagged.extend(open_tags.pop().filter(|_| open_tags.is_empty()).map(|at| at..taken)),
                _ => return None,
            }
        }
        take(&marked[from..])
    }

    pub fn place(&mut self, number: usize, edge: Edge) -> Option<()> {
        let piece = self.pieces.get_mut(number)?;
        if edge.is_start { &mut piece.starts } else { &mut piece.ends }.push(edge.at);
        if piece.kind == FragmentKind::Text && !self.messages[piece.message].is_reply() {
            self.edges.push(edge);
        }
        Some(())
    }

    #[inline]
    pub fn pieces_of(&self, message: usize) -> &[Fragment] {
        // Mostly each message has one piece.
        let is_of = |index: usize| self.pieces.get(index).is_some_and(|piece| piece.message == message);
        if is_of(message) && !is_of(message.wrapping_sub(1)) && !is_of(message + 1) {
            return &self.pieces[message..=message];
        }
        let first = self.pieces.partition_point(|piece| piece.message < message);
        let count = self.pieces[first..].iter().take_while(|piece| piece.message == message).count();
        &self.pieces[first..first + count]
    }

    /// From the first to the last of a message's marked pieces, where each is first written.
    #[inline]
    pub fn extent(&self, message: usize) -> Option<Range<usize>> {
        let places = self.pieces_of(message).iter().filter_map(|piece| piece.places().next());
        places.reduce(|all, place| all.start.min(place.start)..all.end.max(place.end))
    }

    /// For each message, the text between the nearest others that are no replies and are written once.
    pub fn surroundings(&self) -> Vec<Range<usize>> {
        let is_once = |piece: &Fragment| piece.starts.len() == 1 && piece.ends.len() == 1;
        let anchor = |index: usize| {
            let is_anchor = !self.messages[index].is_reply() && self.pieces_of(index).iter().all(is_once);
            self.extent(index).filter(|_| is_anchor)
        };
        let mut ranges = vec![0..self.text.len(); self.messages.len()];
        let mut start = 0;
        // The messages from this one on have no anchor after them so far.
        let mut first_open = 0;
        for index in 0..ranges.len() {
            ranges[index].start = start;
            if let Some(anchor) = anchor(index) {
                ranges[first_open..index].iter_mut().for_each(|range| range.end = anchor.start);
                first_open = index;
                start = anchor.end;
            }
        }
        ranges
    }
}

impl Fragment {
    /// Each stretch of the text that is this piece. If the template has cut it, they are the places of what marks are left.
    pub fn places(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = if self.starts.len() >= self.ends.len() { &self.starts } else { &self.ends };
        let ends = if self.is_whole() { &self.ends } else { starts };
        starts.iter().zip(ends).map(|(&start, &end)| start..end.max(start))
    }

    pub fn is_whole(&self) -> bool {
        !self.starts.is_empty() && self.starts.len() == self.ends.len()
    }
}

/// The variables that make `generation` tags print marks.
fn generation_marks(stem: &str) -> [(&'static str, Value); 2] {
    let [start, end] = GENERATION_VARIABLES;
    [(start, [stem, "g0z"].concat().into()), (end, [stem, "g1z"].concat().into())]
}

/// A word of letters and digits like `first` that does not occur.
pub(super) fn absent_word(first: &str, occurs: impl Fn(&str) -> bool) -> String {
    let mut word = first.to_string();
    while occurs(&word) {
        let hash = std::hash::BuildHasher::hash_one(&foldhash::fast::RandomState::default(), &word);
        word = format!("{first}{hash}Xk");
    }
    word
}
