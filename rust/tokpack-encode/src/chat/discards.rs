//! Finds what a template has left out of a chat.

use std::ops::Range;

use super::layout::Layout;
use super::needs::Needs;
use super::pieces::{Kind, Piece};
use super::template::Template;
use super::{Notes, OnDiscard, Refusal};

/// Something that the template has left out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loss {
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

impl Loss {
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
    fn cure(self, needs: &Needs) -> String {
        const STRIP: &str = "To train without it, pass reasoning_content=\"strip\"";
        match self {
            Self::EarlierReasoning => "To train the reasoning of every turn, pass split_turns=True".into(),
            Self::OtherReasoning | Self::ReasoningInText if let Some(variables) = &needs.reasoning_switch => {
                let in_python = variables.to_string().replace(':', ": ").replace("true", "True");
                let switch =
                    format!("To have it written, pass template_vars={in_python} (--template-vars '{variables}')");
                if self == Self::OtherReasoning { format!("{switch}. {STRIP}") } else { switch }
            }
            Self::UnsupportedReasoning if needs.writes_inline_reasoning => {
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
    losses: Vec<(Loss, usize)>,
    /// The replies of which nothing is left, or none of their calls. Training them would teach the model to say nothing.
    pub emptied_replies: Vec<usize>,
    /// The replies without calls whose text is missing.
    unwritten_replies: Vec<usize>,
}

impl Discards {
    /// Looks at the messages from `first` on and, if that is 0, at the tools.
    pub fn find(layout: &Layout, first: usize, template: &Template, needs: &Needs) -> Self {
        let mut discards = Self::default();
        if layout.pieces.iter().all(Piece::is_whole) {
            return discards;
        }
        let surroundings = layout.surroundings();
        let whole_text = 0..layout.text.len();
        for (index, message) in layout.messages.iter().enumerate().skip(first) {
            if message.is_reply() {
                discards.add_reply(layout, index, &surroundings[index], template, needs);
            } else if layout.pieces_of(index).iter().any(|piece| is_lost(layout, piece, &whole_text)) {
                discards.losses.push((Loss::Text, index));
            }
        }
        let tools = layout.pieces_of(layout.messages.len());
        if first == 0 && tools.iter().any(|tool| is_lost(layout, tool, &whole_text)) {
            discards.losses.push((Loss::Tools, layout.messages.len()));
        }
        discards
    }

    fn add_reply(&mut self, layout: &Layout, index: usize, around: &Range<usize>, template: &Template, needs: &Needs) {
        let reply = &layout.messages[index];
        let pieces = layout.pieces_of(index);
        let of_kind = |kind| pieces.iter().filter(move |piece| piece.kind == kind);
        let has_lost = |kind| of_kind(kind).any(|piece| is_lost(layout, piece, around));
        let is_absent = |piece: &Piece| is_lost(layout, piece, around) && piece.places().next().is_none();

        if has_lost(Kind::Reasoning) || has_lost(Kind::InlineReasoning) {
            let is_under_a_key = has_lost(Kind::Reasoning);
            let is_written_last = if is_under_a_key { needs.writes_reasoning } else { needs.writes_inline_reasoning };
            let has_a_place = needs.reasoning_switch.is_some()
                || template.keys_read().has_reasoning()
                || template.has_own_reasoning_tags();
            let loss = if is_written_last && index + 1 < layout.messages.len() {
                Loss::EarlierReasoning
            } else if !is_under_a_key {
                Loss::ReasoningInText
            } else if !has_a_place {
                Loss::UnsupportedReasoning
            } else {
                Loss::OtherReasoning
            };
            self.losses.push((loss, index));
        }
        if has_lost(Kind::Text) {
            self.losses.push((Loss::Text, index));
            if !reply.has_calls() && of_kind(Kind::Text).any(is_absent) {
                self.unwritten_replies.push(index);
            }
        }
        let calls = reply.calls().count();
        let is_call_lost = |&place: &usize| {
            // An id may stand for the name, so arguments that are written show that their call is.
            let has_arguments = of_kind(Kind::Arguments(place)).any(|piece| piece.unmarked.is_none());
            has_lost(Kind::Arguments(place)) || has_lost(Kind::CallName(place)) && !has_arguments
        };
        let lost_calls = (0..calls).filter(is_call_lost).count();
        self.losses.extend(std::iter::repeat_n((Loss::Call, index), lost_calls));

        if calls > 0 && lost_calls == calls || calls == 0 && !pieces.is_empty() && pieces.iter().all(is_absent) {
            self.emptied_replies.push(index);
        }
    }

    /// Fails if a reply that would be trained is not in the text at all.
    pub fn check(&self, layout: &Layout, trained: &[bool]) -> Result<(), Refusal> {
        match self.unwritten_replies.iter().find(|&&index| trained[index]) {
            Some(&index) => Err(Refusal::WrongMask(format!(
                "the template does not write the text of {}. Check that it suits these records",
                layout.messages[index].title()
            ))),
            None => Ok(()),
        }
    }

    /// Fails with the first loss that `on_discard` does not allow.
    pub fn refuse(&self, on_discard: OnDiscard, layout: &Layout, needs: &Needs) -> Result<(), Refusal> {
        let is_refused = |&&(loss, _): &&(Loss, usize)| match on_discard {
            OnDiscard::Warn => false,
            OnDiscard::Auto => loss != Loss::EarlierReasoning,
            OnDiscard::Drop | OnDiscard::Error => true,
        };
        let Some(&(loss, index)) = self.losses.iter().find(is_refused) else { return Ok(()) };
        let what = match loss {
            Loss::Tools => "the list of tools".into(),
            Loss::Call => format!("a tool call of {}", layout.messages[index].title()),
            Loss::Text => format!("text of {}", layout.messages[index].title()),
            _ => format!("the reasoning of {}", layout.messages[index].title()),
        };
        Err(Refusal::Discarded(format!("{what}. {}", loss.cure(needs))))
    }

    pub fn note(&self, notes: &mut Notes) {
        for name in self.losses.iter().flat_map(|(loss, _)| loss.counted_as()) {
            notes.add(name);
        }
    }
}

/// A piece without marks is looked for in the stretch where it should be.
fn is_lost(layout: &Layout, piece: &Piece, around: &Range<usize>) -> bool {
    match &piece.unmarked {
        _ if piece.is_empty => false,
        Some(needle) => !layout.text.get(around.clone()).unwrap_or(&layout.text).contains(needle),
        // A result's header may repeat the name of a call that is itself left out.
        None if matches!(piece.kind, Kind::CallName(_)) => !piece.starts.iter().any(|at| around.contains(at)),
        None => !piece.is_whole(),
    }
}
