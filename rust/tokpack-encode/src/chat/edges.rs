//! Corrects the two ends of a reply's span: its stop token is trained, and reasoning that it never had is not.

use std::ops::Range;

use minijinja::Value;

use super::Message;
use super::layout::Layout;
use super::probe::Prober;
use super::values::entry;

/// Takes in the stop token that follows a span from `generation` tags. The spans are in order.
pub(super) fn extend_to_stop_tokens(layout: &Layout, spans: &mut [Range<usize>], prober: &mut Prober) {
    let final_stops = prober.final_stops();
    let closers = prober.closers(false, Some("user"));
    let stops = || final_stops.iter().chain(closers.iter().map(|closer| &closer.terminator));
    let controls = &prober.template.controls;
    let mut limit = layout.text.len();
    for span in spans.iter_mut().rev() {
        let own = layout.text[span.clone()].trim_end();
        let after = &layout.text[span.end..limit];
        limit = span.start;
        if stops().any(|stop| own.ends_with(stop)) {
            continue;
        }
        // Tags that close the reply may come first, but any text would be another message's.
        let mut end = 0;
        for control in controls.find(after) {
            if !after[end..control.start].trim().is_empty() {
                break;
            }
            end = control.end;
            if stops().any(|stop| *stop == after[control.clone()]) {
                span.end += end;
                break;
            }
        }
    }
}

/// Takes the header of a system message out of a span from `generation` tags. Where a turn ends only as the next
/// begins, tags take in whichever marker follows, and that one is no stop token. Returns the replies of those spans.
pub(super) fn leave_out_system_headers(layout: &Layout, spans: &mut [Range<usize>], prober: &mut Prober) -> Vec<usize> {
    let is_before_a_system_message = |pair: &[Message]| pair[0].is_reply() && pair[1].role() == "system";
    let mut replies = Vec::new();
    for (index, _) in layout.messages.windows(2).enumerate().filter(|(_, pair)| is_before_a_system_message(pair)) {
        let Some(next) = layout.extent(index + 1) else { continue };
        let is_just_before = |span: &&mut Range<usize>| {
            layout.text.get(span.end..next.start).is_some_and(|between| between.trim().is_empty())
        };
        let Some(span) = spans.iter_mut().find(is_just_before) else { continue };
        let text = layout.text[span.clone()].trim_end();
        let header = prober.template.controls.find(text).last().filter(|last| last.end == text.len());
        if let Some(header) =
            header.filter(|header| !prober.final_stops().iter().any(|stop| *stop == text[header.clone()]))
        {
            span.end = span.start + header.start;
            replies.push(index);
        }
    }
    replies
}

/// Returns a reply's span without an empty block of reasoning that the template has put at its start.
pub(super) fn without_empty_reasoning(
    layout: &Layout,
    index: usize,
    span: Range<usize>,
    tags: &[String],
) -> Range<usize> {
    let text = &layout.text[span.clone()];
    let rest = after_tags(text, tags);
    // An opening tag alone begins real reasoning, or names a channel.
    let block = &text[..text.len() - rest.len()];
    if !block.rsplit_once('<').is_some_and(|(_, last_tag)| last_tag.starts_with('/')) {
        return span;
    }
    let reply = &layout.messages[index];
    let own_text = reply.parts().map_or(reply.get("content").cloned(), |parts| entry(parts.first()?, "text"));
    if own_text.as_ref().and_then(Value::as_str).is_some_and(|own| after_tags(own, tags) != own) {
        return span;
    }
    // Spaces after the block are the reply's own, as in indented code.
    span.end - rest.trim_start_matches('\n').len()..span.end
}

/// The text after any of these tags that it begins with.
fn after_tags<'t>(mut text: &'t str, tags: &[String]) -> &'t str {
    while let Some(rest) = tags.iter().find_map(|tag| text.trim_start().strip_prefix(tag.as_str())) {
        text = rest;
    }
    text
}
