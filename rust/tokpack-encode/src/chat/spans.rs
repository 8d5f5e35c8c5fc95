//! Renders a chat, and finds the stretches of it that are trained.

use std::ops::Range;

use super::check::Check;
use super::discards::Discards;
use super::gaps::{self, OVERRIDE, ReplyLocator};
use super::layout::Layout;
use super::pieces::FragmentKind;
use super::probe::Prober;
use super::{ChatOptions, ChatRejection, Conversation, Notes, Rendered, Result, TrainOn, blame, edges, tags};

/// `trained` has a flag for each message. What the template discards is noted from message `first_noted` on.
pub(super) fn render(
    chat: &Conversation,
    mut trained: Vec<bool>,
    options: &ChatOptions,
    prober: &mut Prober,
    first_noted: usize,
    notes: &mut Notes,
) -> Result<Rendered> {
    let template = prober.template;
    let mut layout = lay_out(chat, prober)?;
    super::refuse_what_has_no_json_form(&layout.text)?;

    let capabilities = template.capabilities(chat.tools.is_some());
    let discards = Discards::find(&layout, first_noted, template, capabilities);
    discards.check(&layout, &trained)?;
    discards.refuse(options.on_discard, &layout, capabilities)?;
    discards.note(notes);
    for &index in &discards.emptied_replies {
        notes.add_if(std::mem::take(&mut trained[index]), "emptied_replies");
    }

    let has_override = options.reply_header.is_some() || options.reply_terminator.is_some();
    let is_tagged = template.has_generation_tags && !has_override;
    let last_trained_reply = chat.messages.last().filter(|last| last.is_reply() && trained.last() == Some(&true));
    if let Some(reply) = last_trained_reply
        && let Some(stop) = gaps::missing_stop(reply, options, prober)
    {
        layout.text += &stop;
        notes.add("appended_stop_tokens");
    }

    // With `all`, the spans to find are those to leave out.
    let trains_all = options.train_on == TrainOn::All;
    let is_sought: Vec<bool> = trained.iter().map(|&trained| trained != trains_all).collect();
    let (mut spans, mut unstopped) = find(&layout, &is_sought, is_tagged, options, prober, notes)?;
    if is_tagged {
        edges::extend_to_stop_tokens(&layout, &mut spans, prober);
        unstopped = edges::leave_out_system_headers(&layout, &mut spans, prober);
    }
    let mut unused = Notes::default();
    let check_notes = if trains_all { &mut unused } else { notes };
    Check { layout: &layout, spans: &spans, is_sought: &is_sought, unstopped: &unstopped, is_tagged, options, prober }
        .run(check_notes)?;
    if trains_all {
        spans = complement(&spans, layout.text.len());
    }
    spans.retain(|span| !span.is_empty());
    Ok(Rendered { text: layout.text, trained: spans, plain: Vec::new() })
}

/// Renders a chat, and finds its pieces in the text.
fn lay_out<'a>(chat: &'a Conversation, prober: &mut Prober) -> Result<Layout<'a>> {
    let template = prober.template;
    if let Some(layout) = prober.stencil(chat).and_then(|stencil| stencil.fit(template, chat)) {
        return Ok(layout);
    }
    let text = template.render(chat, &[]).map_err(|failure| blame::explain(failure, template, chat))?;
    Layout::find(template, chat, text).ok_or_else(|| {
        ChatRejection::Uncertain(format!("the template changes what its generation tags hold. {OVERRIDE}"))
    })
}

/// Returns where the sought messages lie in the rendered text, sorted, and the replies that have no stop token there.
/// It fails if two overlap.
fn find(
    layout: &Layout,
    is_sought: &[bool],
    is_tagged: bool,
    options: &ChatOptions,
    prober: &mut Prober,
    notes: &mut Notes,
) -> Result<(Vec<Range<usize>>, Vec<usize>)> {
    let mut spans = if is_tagged { tags::spans(layout, is_sought)? } else { Vec::new() };
    let reasoning_tags = &prober.template.reasoning_tags;
    let keeps_empty_reasoning = options.scores_replies || options.train_on == TrainOn::All;
    let mut finder = ReplyLocator { layout, options, prober, is_unanchored: false, unstopped: Vec::new() };
    for (index, message) in layout.messages.iter().enumerate().filter(|(index, _)| is_sought[*index]) {
        if !message.is_reply() {
            spans.extend(text_of(layout, index)?);
        } else if !is_tagged && !is_written_within(layout, index, spans.last()) {
            let span = finder.reply(index)?;
            spans.push(match keeps_empty_reasoning {
                true => span,
                false => edges::without_empty_reasoning(layout, index, span, reasoning_tags),
            });
            notes.add_if(std::mem::take(&mut finder.is_unanchored), "unanchored_replies");
        }
    }
    spans.sort_by_key(|span| span.start);
    if spans.windows(2).any(|pair| pair[0].end > pair[1].start) {
        return Err(ChatRejection::Uncertain(format!("two of its messages cannot be told apart. {OVERRIDE}")));
    }
    Ok((spans, finder.unstopped))
}

/// Whether the template has joined a reply to the one just before it, whose span that is.
fn is_written_within(layout: &Layout, index: usize, span: Option<&Range<usize>>) -> bool {
    let follows_a_reply = index > 0 && layout.messages[index - 1].is_reply();
    follows_a_reply && layout.extent(index).zip(span).is_some_and(|(own, span)| own.end <= span.end)
}

/// Where the text of a message that is no reply stands, if it has one that the template writes.
fn text_of(layout: &Layout, index: usize) -> Result<Option<Range<usize>>> {
    let pieces = layout.pieces_of(index);
    if pieces.iter().all(|piece| piece.is_empty) {
        return Ok(None);
    }
    if pieces.iter().any(|piece| piece.kind == FragmentKind::Data) {
        let title = layout.messages[index].title();
        return Err(ChatRejection::Uncertain(format!(
            "{title} is not text, so its place is unknown. Make it a string"
        )));
    }
    let (start, end) = (gaps::edge(layout, index, true)?, gaps::edge(layout, index, false)?);
    Ok(start.zip(end).map(|(start, end)| start..end))
}

fn complement(spans: &[Range<usize>], length: usize) -> Vec<Range<usize>> {
    let starts = [0].into_iter().chain(spans.iter().map(|span| span.end));
    let ends = spans.iter().map(|span| span.start).chain([length]);
    starts.zip(ends).map(|(start, end)| start..end).collect()
}
