//! Finds what a template has left out of a chat.

use std::ops::Range;

use super::capabilities::TemplateCapabilities;
use super::layout::Layout;
use super::pieces::{Fragment, FragmentKind};
use super::template::Template;
use super::{ChatRejection, Notes, OnDiscard};

/// Something that the template has left out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DiscardKind {
    /// It writes reasoning for the last turn alone, by design.
    EarlierReasoning,
    /// It has no place for reasoning.
    UnsupportedReasoning,
    /// It lies in tags within the reply's text, where `reasoning_content` does not reach.
    ReasoningInText,
    OtherReasoning,
    Call,
    Tools,
    Text,
}

impl DiscardKind {
    /// Its names in a store's counts.
    fn counted_as(self) -> &'static [&'static str] {
        match self {
            Self::EarlierReasoning => &["discarded_reasoning", "earlier_reasoning"],
            Self::UnsupportedReasoning => &["discarded_reasoning", "unsupported_reasoning"],
            Self::ReasoningInText | Self::OtherReasoning => &["discarded_reasoning"],
            Self::Call => &["discarded_tool_calls"],
            Self::Tools => &["discarded_tools"],
            Self::Text => &["discarded_messages"],
        }
    }

    /// What the user can do so that the template loses nothing.
    fn cure(self, capabilities: &TemplateCapabilities) -> String {
        const STRIP: &str = "To train without it, pass reasoning_content=\"strip\"";
        match self {
            Self::EarlierReasoning => "To train the reasoning of every turn, pass split_turns=True".into(),
            Self::OtherReasoning | Self::ReasoningInText if let Some(variables) = &capabilities.reasoning_switch => {
                let in_python = variables.to_string().replace(':', ": ").replace("true", "True");
                let switch =
                    format!("To have it written, pass template_vars={in_python} (--template-vars '{variables}')");
                if self == Self::OtherReasoning { format!("{switch}. {STRIP}") } else { switch }
            }
            Self::UnsupportedReasoning if capabilities.writes_inline_reasoning => {
                format!("To write it in <think> tags, pass reasoning_content=\"inline\". {STRIP}")
            }
            Self::UnsupportedReasoning | Self::OtherReasoning => {
                format!("To keep it, pass a chat_template that writes it. {STRIP}")
            }
            Self::ReasoningInText | Self::Call | Self::Tools | Self::Text => {
                "To keep it, pass a chat_template that writes it".into()
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Discards {
    /// Each with the message that it is from.
    losses: Vec<(DiscardKind, usize)>,
    /// The replies of which nothing is left, or none of their calls. Training them would teach the model to say nothing.
    pub emptied_replies: Vec<usize>,
    /// The replies without calls whose text is missing.
    unwritten_replies: Vec<usize>,
}

impl Discards {
    /// Looks at the messages from `first` on and, if that is 0, at the tools.
    pub fn find(layout: &Layout, first: usize, template: &Template, capabilities: &TemplateCapabilities) -> Self {
        let mut discards = Self::default();
        if layout.pieces.iter().all(Fragment::is_whole) {
            return discards;
        }
        let surroundings = layout.surroundings();
        let whole_text = 0..layout.text.len();
        for (index, message) in layout.messages.iter().enumerate().skip(first) {
            if message.is_reply() {
                discards.add_reply(layout, index, &surroundings[index], template, capabilities);
            } else if layout.pieces_of(index).iter().any(|piece| is_lost(layout, piece, &whole_text)) {
                discards.losses.push((DiscardKind::Text, index));
            }
        }
        let tools = layout.pieces_of(layout.messages.len());
        if first == 0 && tools.iter().any(|tool| is_lost(layout, tool, &whole_text)) {
            discards.losses.push((DiscardKind::Tools, layout.messages.len()));
        }
        discards
    }

    /// Records the reasoning, text and tool calls of reply `index` that the template left out.
    fn add_reply(
        &mut self,
        layout: &Layout,
        index: usize,
        around: &Range<usize>,
        template: &Template,
        capabilities: &TemplateCapabilities,
    ) {
        let reply = &layout.messages[index];
        let pieces = layout.pieces_of(index);
        let of_kind = |kind| pieces.iter().filter(move |piece| piece.kind == kind);
        let has_lost = |kind| of_kind(kind).any(|piece| is_lost(layout, piece, around));
        let is_absent = |piece: &Fragment| is_lost(layout, piece, around) && piece.places().next().is_none();

        if has_lost(FragmentKind::Reasoning) || has_lost(FragmentKind::InlineReasoning) {
            let is_under_a_key = has_lost(FragmentKind::Reasoning);
            let is_written_last =
                if is_under_a_key { capabilities.writes_reasoning } else { capabilities.writes_inline_reasoning };
            let has_a_place = capabilities.reasoning_switch.is_some()
                || template.keys_read().has_reasoning()
                || template.has_own_reasoning_tags();
            let loss = if is_written_last && index + 1 < layout.messages.len() {
                DiscardKind::EarlierReasoning
            } else if !is_under_a_key {
                DiscardKind::ReasoningInText
            } else if !has_a_place {
                DiscardKind::UnsupportedReasoning
            } else {
                DiscardKind::OtherReasoning
            };
            self.losses.push((loss, index));
        }
        if has_lost(FragmentKind::Text) {
            self.losses.push((DiscardKind::Text, index));
            if !reply.has_calls() && of_kind(FragmentKind::Text).any(is_absent) {
                self.unwritten_replies.push(index);
            }
        }
        let calls = reply.calls().count();
        let is_call_lost = |&place: &usize| {
            // An id may stand for the name, so arguments that are written show that their call is.
            let has_arguments = of_kind(FragmentKind::Arguments(place)).any(|piece| piece.unmarked.is_none());
            has_lost(FragmentKind::Arguments(place)) || has_lost(FragmentKind::CallName(place)) && !has_arguments
        };
        let lost_calls = (0..calls).filter(is_call_lost).count();
        self.losses.extend(std::iter::repeat_n((DiscardKind::Call, index), lost_calls));

        if calls > 0 && lost_calls == calls || calls == 0 && !pieces.is_empty() && pieces.iter().all(is_absent) {
            self.emptied_replies.push(index);
        }
    }

    /// Fails if a reply that would be trained is not in the text at all.
    pub fn check(&self, layout: &Layout, trained: &[bool]) -> Result<(), ChatRejection> {
        match self.unwritten_replies.iter().find(|&&index| trained[index]) {
            Some(&index) => Err(ChatRejection::WrongMask(format!(
                "the template does not write the text of {}. Check that it suits these records",
                layout.messages[index].title()
            ))),
            None => Ok(()),
        }
    }

    /// Fails with the first loss that `on_discard` does not allow.
    pub fn refuse(
        &self,
        on_discard: OnDiscard,
        layout: &Layout,
        capabilities: &TemplateCapabilities,
    ) -> Result<(), ChatRejection> {
        let is_refused = |&&(loss, _): &&(DiscardKind, usize)| match on_discard {
            OnDiscard::Warn => false,
            OnDiscard::Auto => loss != DiscardKind::EarlierReasoning,
            OnDiscard::Drop | OnDiscard::Error => true,
        };
        let Some(&(loss, index)) = self.losses.iter().find(is_refused) else { return Ok(()) };
        let what = match loss {
            DiscardKind::Tools => "the list of tools".into(),
            DiscardKind::Call => format!("a tool call of {}", layout.messages[index].title()),
            DiscardKind::Text => format!("text of {}", layout.messages[index].title()),
            _ => format!("the reasoning of {}", layout.messages[index].title()),
        };
        Err(ChatRejection::Discarded(format!("{what}. {}", loss.cure(capabilities))))
    }

    pub fn note(&self, notes: &mut Notes) {
        for name in self.losses.iter().flat_map(|(loss, _)| loss.counted_as()) {
            notes.add(name);
        }
    }
}

/// A piece without marks is looked for in the stretch where it should be.
fn is_lost(layout: &Layout, piece: &Fragment, around: &Range<usize>) -> bool {
    match &piece.unmarked {
        _ if piece.is_empty => false,
        Some(needle) => !layout.text.get(around.clone()).unwrap_or(&layout.text).contains(needle),
        // A result's header may repeat the name of a call that is itself left out.
        None if matches!(piece.kind, FragmentKind::CallName(_)) => !piece.starts.iter().any(|at| around.contains(at)),
        None => !piece.is_whole(),
    }
}
