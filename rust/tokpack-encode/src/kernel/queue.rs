//! Encodes the short segments of a chat together.
//!
//! A lookup is quick only if it has many pieces, whose reads from memory overlap. One turn of a chat has too few.

use std::ops::Range;

use super::lookup::separated;
use super::pieces::SEPARATOR;
use super::split::PADDING_BYTES;
use super::{Kernel, Segment, Spans, Workspace};
use crate::Result;

/// A longer text gains nothing from company, and a fuller queue would outgrow the processor's cache.
const MAX_BYTES: usize = 16 << 10;

enum Queued {
    /// Its place in [`SegmentQueue::texts`].
    Text(Range<usize>),
    Token(u32),
}

#[derive(Default)]
pub(crate) struct SegmentQueue {
    /// Each with the stretches of it that are trained.
    segments: Vec<(Queued, Spans)>,
    texts: String,
    /// The texts again, with a separator after each, and the bounds of their pieces.
    joined: Vec<u8>,
    bounds: Vec<u32>,
    ids: Vec<u32>,
}

impl SegmentQueue {
    #[inline]
    pub fn has_room_for(&self, segment: Segment) -> bool {
        match segment {
            Segment::Text(text) => self.texts.len() + text.len() <= MAX_BYTES,
            Segment::Token(_) => self.segments.len() < MAX_BYTES,
        }
    }

    #[inline(always)]
    pub fn push(&mut self, segment: Segment, trained: Spans) {
        let queued = match segment {
            Segment::Text(text) => {
                self.texts += text;
                Queued::Text(self.texts.len() - text.len()..self.texts.len())
            }
            Segment::Token(id) => Queued::Token(id),
        };
        self.segments.push((queued, trained));
    }

    /// Empties the queue. It shows `visit` each segment in order, with its trained stretches and its ids.
    pub fn flush(
        &mut self,
        kernel: &Kernel,
        workspace: &mut Workspace,
        mut visit: impl FnMut(Segment, &Spans, &[u32]),
    ) -> Result<()> {
        self.encode(kernel, workspace)?;
        let mut runs = separated(&self.ids);
        for (queued, trained) in &self.segments {
            match queued {
                Queued::Text(place) => {
                    let run = runs.next().expect("a separator follows each text");
                    visit(Segment::Text(&self.texts[place.clone()]), trained, &self.ids[run]);
                }
                Queued::Token(id) => visit(Segment::Token(*id), trained, &[*id]),
            }
        }
        self.segments.clear();
        self.texts.clear();
        Ok(())
    }

    /// Sets `ids` to those of the texts, with a separator after each.
    fn encode(&mut self, kernel: &Kernel, workspace: &mut Workspace) -> Result<()> {
        let Self { segments, texts, joined, bounds, ids } = self;
        let (splitter, pieces) = workspace.tools(kernel);
        joined.clear();
        bounds.clear();
        bounds.push(0);
        ids.clear();
        for (queued, _) in segments {
            let Queued::Text(place) = queued else { continue };
            splitter.split(&texts[place.clone()], &mut |padded, own| {
                let [_, ends @ ..] = own else { return };
                let offset = joined.len() as u32;
                bounds.extend(ends.iter().map(|end| offset + end));
                joined.extend_from_slice(&padded[..own[ends.len()] as usize]);
            })?;
            joined.push(SEPARATOR);
            bounds.push(joined.len() as u32);
        }
        joined.extend([0; PADDING_BYTES]);
        pieces.encode(&kernel.model, joined, bounds, ids);
        Ok(())
    }
}
