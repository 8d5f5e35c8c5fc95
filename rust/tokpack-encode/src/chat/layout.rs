//! Finds where a template puts each piece of a chat, by rendering it a second time with marks around them.
//!
//! Without the marks, that text must be the real one.

use std::ops::Range;

use memchr::memmem;
use minijinja::Value;

use super::pieces::{Fragment, FragmentKind, Marker, Scope};
use super::template::{GENERATION_VARIABLES, Template};
use super::{Conversation, Message};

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
        let stem = absent_word("Zq7Xk", |stem| memmem::find(text.as_bytes(), stem.as_bytes()).is_some());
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
        let generation = [0, 1].map(|edge| (GENERATION_VARIABLES[edge], Value::from(format!("{stem}g{edge}z"))));
        let marked = template.render(&marker.mark(chat), &generation).ok()?;

        let mut layout = Self { messages: &chat.messages, pieces: marker.pieces, ..Self::default() };
        let mut open_tags = Vec::new();
        let mut from = 0;
        let mut matched = 0;
        for at in memmem::find_iter(marked.as_bytes(), stem.as_bytes()) {
            let between = marked.get(from..at).filter(|between| text[matched..].starts_with(between))?;
            let (payload, _) = marked[at + stem.len()..].split_once('z')?;
            from = at + stem.len() + payload.len() + 1;
            matched += between.len();
            match (payload.get(..1)?, payload[1..].parse().ok()?) {
                (side @ ("s" | "e"), number) => layout.place(number, Edge { at: matched, is_start: side == "s" })?,
                ("g", 0) => open_tags.push(matched),
                ("g", 1) => {
                    layout.tagged.extend(open_tags.pop().filter(|_| open_tags.is_empty()).map(|at| at..matched))
                }
                _ => return None,
            }
        }
        (marked[from..] == text[matched..]).then_some(layout)
    }

    fn place(&mut self, number: usize, edge: Edge) -> Option<()> {
        let piece = self.pieces.get_mut(number)?;
        if edge.is_start { &mut piece.starts } else { &mut piece.ends }.push(edge.at);
        if piece.kind == FragmentKind::Text && !self.messages[piece.message].is_reply() {
            self.edges.push(edge);
        }
        Some(())
    }

    pub fn pieces_of(&self, message: usize) -> &[Fragment] {
        let first = self.pieces.partition_point(|piece| piece.message < message);
        let count = self.pieces[first..].iter().take_while(|piece| piece.message == message).count();
        &self.pieces[first..first + count]
    }

    /// From the first to the last of a message's marked pieces, where each is first written.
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
        let mut ranges = vec![0..0; self.messages.len()];
        let mut start = 0;
        let mut end = self.text.len();
        for (index, range) in ranges.iter_mut().enumerate() {
            range.start = start;
            start = anchor(index).map_or(start, |anchor| anchor.end);
        }
        for (index, range) in ranges.iter_mut().enumerate().rev() {
            range.end = end;
            end = anchor(index).map_or(end, |anchor| anchor.start);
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

/// A word of letters and digits like `first` that does not occur.
pub(super) fn absent_word(first: &str, occurs: impl Fn(&str) -> bool) -> String {
    let mut word = first.to_string();
    while occurs(&word) {
        let hash = std::hash::BuildHasher::hash_one(&foldhash::fast::RandomState::default(), &word);
        word = format!("{first}{hash}Xk");
    }
    word
}
