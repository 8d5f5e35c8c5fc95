//! Finds the texts of a plain chat without rendering it a second time.
//!
//! A template writes the same around the texts of most chats that have the same roles in the same order. A stencil is
//! that writing, learned from a made-up chat. It serves only a chat whose real rendering it matches byte for byte.

use super::conversation::USUAL_ROLES;
use super::layout::{Edge, Layout};
use super::pieces::{Fragment, FragmentKind, cut_off_spaces, find_tags, is_blank};
use super::samples::OTHER;
use super::template::Template;
use super::{Conversation, Message};

/// The roles of a plain chat, as two bits for each message.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Roles(u128);

impl Roles {
    /// Returns None unless the chat is plain: it has no tools, and each message is a usual role and one piece of text.
    pub fn of(chat: &Conversation, template: &Template) -> Option<Self> {
        if chat.tools.is_some() || chat.messages.len() > u128::BITS as usize / 2 {
            return None;
        }
        let mut bits = 0;
        for message in &chat.messages {
            let text = message.only_text()?;
            let has_reasoning = message.is_reply() && find_tags(text, &template.reasoning_tags).next().is_some();
            if has_reasoning || is_blank(text) {
                return None;
            }
            let role = USUAL_ROLES.iter().position(|&role| role == message.role())?;
            bits = bits << 2 | (role as u128 + 1);
        }
        Some(Self(bits))
    }
}

pub(super) struct Stencil {
    /// What comes before the first text.
    opening: String,
    /// In the order in which texts are written: the index of the message, and what follows up to the next text.
    slots: Vec<(usize, String)>,
}

impl Stencil {
    /// Makes the stencil for chats with the roles of this plain one, if the template writes texts as they are.
    pub fn learn(template: &Template, chat: &Conversation) -> Option<Self> {
        if template.may_capture_generation_tags {
            return None;
        }
        let made_up = chat.messages.iter().map(|message| Message::new(message.role(), OTHER.into()));
        let sample = chat.with_messages(made_up.collect());
        let layout = Layout::find(template, &sample, template.render(&sample, &[]).ok()?)?;
        let mut places = Vec::new();
        for piece in &layout.pieces {
            if !piece.is_whole() || piece.places().any(|place| layout.text[place] != *OTHER) {
                return None;
            }
            places.extend(piece.places().map(|place| (place, piece.message)));
        }
        places.sort_by_key(|(place, _)| place.start);

        let start_of = |index: usize| places.get(index).map_or(layout.text.len(), |(place, _)| place.start);
        let mut slots = Vec::new();
        for (index, (place, message)) in places.iter().enumerate() {
            slots.push((*message, layout.text.get(place.end..start_of(index + 1))?.into()));
        }
        Some(Self { opening: layout.text[..start_of(0)].into(), slots })
    }

    /// Renders a chat with the stencil's roles, and returns its layout. Returns None if the text does not fit.
    pub fn fit<'a>(&self, template: &Template, chat: &'a Conversation) -> Option<Layout<'a>> {
        let mut layout = Layout::of_tags(template, chat)?;
        layout.pieces = (0..chat.messages.len()).map(|index| Fragment::new(FragmentKind::Text, index)).collect();
        layout.edges.reserve(2 * self.slots.len());
        let text = std::mem::take(&mut layout.text);
        let mut rest = text.strip_prefix(&self.opening)?;
        for (message, following) in &self.slots {
            // Many templates trim a text.
            let [before, inner, after] = cut_off_spaces(chat.messages[*message].only_text()?);
            rest = rest.strip_prefix(before).unwrap_or(rest);
            layout.place(*message, Edge { at: text.len() - rest.len(), is_start: true })?;
            rest = rest.strip_prefix(inner)?;
            layout.place(*message, Edge { at: text.len() - rest.len(), is_start: false })?;
            rest = [after, ""].iter().find_map(|kept| rest.strip_prefix(kept)?.strip_prefix(following))?;
        }
        let is_all_matched = rest.is_empty();
        is_all_matched.then_some(Layout { text, ..layout })
    }
}
