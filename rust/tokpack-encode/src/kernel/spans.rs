//! Follows the trained stretches of a text as it is cut and normalized.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::SmallVec;

/// Stretches of a text, in order.
#[derive(Default)]
pub(crate) struct Spans {
    ranges: SmallVec<[Range<usize>; 1]>,
    /// A normalizer has joined characters across the edge of one.
    is_lost: bool,
}

impl Spans {
    pub fn new(ranges: &[Range<usize>]) -> Self {
        Self { ranges: ranges.into(), is_lost: false }
    }

    /// The stretches, unless their places are unknown.
    pub fn ranges(&self) -> Option<&[Range<usize>]> {
        (!self.is_lost).then_some(&self.ranges)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn overlap(&self, place: &Range<usize>) -> bool {
        let first = self.ranges.partition_point(|range| range.end <= place.start);
        self.ranges.get(first).is_some_and(|range| range.start < place.end)
    }

    /// What lies within `part`, counted from its start.
    #[inline(always)]
    pub(super) fn within(&self, part: &Range<usize>) -> Self {
        let first = self.ranges.partition_point(|range| range.end <= part.start);
        let inside = |offset: usize| offset.clamp(part.start, part.end) - part.start;
        let mut ranges = SmallVec::new();
        for range in self.ranges[first..].iter().take_while(|range| range.start < part.end) {
            ranges.push(inside(range.start)..inside(range.end));
        }
        Self { ranges, ..*self }
    }

    /// Returns `normalize(text)`, and moves the stretches to their places in it.
    #[inline]
    pub(super) fn follow<'a>(&mut self, text: &'a str, normalize: impl Fn(&str) -> Cow<str>) -> Cow<'a, str> {
        let normal = normalize(text);
        if matches!(normal, Cow::Owned(_)) {
            for offset in self.ranges.iter_mut().flat_map(|range| [&mut range.start, &mut range.end]) {
                if *offset == text.len() {
                    *offset = normal.len();
                    continue;
                }
                let head = normalize(&text[..text.floor_char_boundary(*offset)]);
                self.is_lost |= !normal.starts_with(&*head);
                *offset = head.len();
            }
        }
        normal
    }
}

/// Returns a function that takes each token's place, in order, and appends whether it overlaps a trained stretch.
pub(crate) fn marker<'a>(mut trained: &'a [Range<usize>], mask: &'a mut Vec<u8>) -> impl FnMut(Range<usize>) + 'a {
    move |token| {
        while let [passed, later @ ..] = trained
            && passed.end <= token.start
        {
            trained = later;
        }
        mask.push(u8::from(trained.first().is_some_and(|span| span.start < token.end)));
    }
}
