//! Gives the stretches in a template's `generation` tags to the replies.

use std::ops::Range;

use super::ChatRejection;
use super::layout::Layout;

/// The tagged stretches that belong to the replies that are sought.
pub(super) fn spans(layout: &Layout, is_sought: &[bool]) -> Result<Vec<Range<usize>>, ChatRejection> {
    let replies: Vec<usize> = (0..layout.messages.len()).filter(|&index| layout.messages[index].is_reply()).collect();
    if replies.iter().all(|&index| is_sought[index]) {
        return Ok(layout.tagged.clone());
    }
    let surroundings = layout.surroundings();
    let mut kept = Vec::new();
    for together in replies.chunk_by(|&a, &b| surroundings[a] == surroundings[b]) {
        let inside = starting_within(&layout.tagged, &surroundings[together[0]]);
        let sought = together.iter().filter(|&&index| is_sought[index]).count();
        if sought == together.len() {
            kept.extend_from_slice(inside);
        } else if inside.len() == together.len() {
            let own = inside.iter().zip(together).filter(|(_, index)| is_sought[**index]);
            kept.extend(own.map(|(span, _)| span.clone()));
        } else if let Some(own) = by_their_own_text(layout, together, inside, is_sought) {
            kept.extend(own);
        } else if sought > 0 {
            let first = layout.messages[together[0]].title();
            let fault = format!("the generation tags from {first} on cannot be matched with their replies. Merge them");
            return Err(ChatRejection::Uncertain(fault));
        }
    }
    Ok(kept)
}

/// Gives each span to the last of the replies whose text starts before its end. Those with no text must come first.
fn by_their_own_text(
    layout: &Layout,
    replies: &[usize],
    spans: &[Range<usize>],
    is_sought: &[bool],
) -> Option<Vec<Range<usize>>> {
    let with_text = replies.iter().skip_while(|&&index| !is_sought[index] && layout.extent(index).is_none());
    let starts: Vec<(usize, usize)> =
        with_text.map(|&index| Some((layout.extent(index)?.start, index))).collect::<Option<_>>()?;
    let is_kept = |span: &&Range<usize>| {
        let owner = starts.partition_point(|(start, _)| *start < span.end).checked_sub(1);
        owner.is_some_and(|owner| is_sought[starts[owner].1])
    };
    Some(spans.iter().filter(is_kept).cloned().collect())
}

/// `spans` must be in order.
pub(super) fn starting_within<'s>(spans: &'s [Range<usize>], stretch: &Range<usize>) -> &'s [Range<usize>] {
    let first = spans.partition_point(|span| span.start < stretch.start);
    &spans[first..spans.partition_point(|span| span.start < stretch.end).max(first)]
}
