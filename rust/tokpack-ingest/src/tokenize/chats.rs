//! A record that is a chat, or a prompt and its completion, to documents with loss masks.

use tokpack_encode::chat::{ChatRejection, Conversation, LOSS_KEYS, Message, Notes, OnDiscard, TrainOn};
use tokpack_store::Counts;

use super::Shape;
use super::records::{Encoded, RecordEncoder, Session, unencodable};
use crate::input::chat::{Exchange, Row};
use crate::input::{Ambiguity, RecordError};

const NO_PROMPT_FOR_THE_TEMPLATE: &str =
    "as_chat=True needs a prompt in a field of its own; as_chat=False joins the strings as they are";

/// Adds what was noticed in one record to the accounts.
pub(super) fn add_notes(counts: &mut Counts, notes: &Notes) {
    for &(name, count) in &notes.counts {
        counts.notes.add(name, count);
    }
    for key in &notes.unread_keys {
        counts.unread_keys.add_among_few(key, 1);
    }
}

impl Session<'_> {
    pub(super) fn add_chat_row(&mut self, row: &Row, counts: &mut Counts) -> Encoded {
        let mut notes = Notes::default();
        let RecordEncoder { options, shape, .. } = self.records;
        let may_be_plain = shape.is_preference_data() || *shape == Shape::PromptCompletion;
        let renamed = (!options.fields.is_empty()).then(|| row.with_usual_names(&options.fields));
        let row = renamed.as_ref().unwrap_or(row);
        if *shape == Shape::PromptCompletion
            && options.infers_shape()
            && let Some(name) = row.parts_outside_the_prompt(shape.field()).next()
        {
            self.ask(Ambiguity::BesideThePrompt(name))?;
        }
        let is_made_a_chat = options.as_chat == Some(true) && may_be_plain;
        let as_chat = is_made_a_chat.then(|| row.with_prompt_as_message(shape.field())).flatten();
        let row = as_chat.as_ref().unwrap_or(row);
        match shape {
            Shape::Preference(field) => self.add_pair(row, field, &mut notes),
            Shape::Unpaired(field) => self.add_labelled_answer(row, field, &mut notes),
            _ => self.add_chat_documents(row, &mut notes),
        }?;
        self.check_weights(&notes)?;
        add_notes(counts, &notes);
        let noticed = &mut self.scratch.noticed;
        noticed.extend(notes.counts.iter().map(|(name, _)| *name).filter(|name| !name.starts_with("converted_")));
        noticed.extend((!notes.unread_keys.is_empty()).then_some("unread_keys"));
        Ok(())
    }

    /// Asks what to do about weights, unless the options show that the user knows of them.
    fn check_weights(&mut self, notes: &Notes) -> Encoded {
        let options = &self.records.options;
        let own_name = options.fields.get("weight").and_then(Option::as_ref);
        let is_known = options.chat.on_discard != OnDiscard::Auto
            || options.chat.train_on == TrainOn::All
            || options.keep.iter().any(|name| LOSS_KEYS.contains(&name.as_str()) || Some(name) == own_name);
        if !is_known && notes.has("unapplied_weights") { self.ask(Ambiguity::UnappliedWeights) } else { Ok(()) }
    }

    /// Checks that a prompt and its answers may be joined as plain strings.
    pub(super) fn check_plain_strings(&mut self) -> Encoded {
        match self.records.options.as_chat {
            None if self.records.renderer.is_ok() => self.ask(Ambiguity::PlainStrings),
            Some(true) => Err(RecordError::BadChat(NO_PROMPT_FOR_THE_TEMPLATE.into())),
            _ => Ok(()),
        }
    }

    fn add_chat_documents(&mut self, row: &Row, notes: &mut Notes) -> Encoded {
        if row.has_label_of_zero() {
            self.ask(Ambiguity::LabelOfZero)?;
        }
        if !row.is_trained(notes)? {
            return Ok(());
        }
        let exchange = match &self.records.shape {
            Shape::Alpaca => Exchange::Chat(row.alpaca(notes)?),
            Shape::PromptCompletion => row.prompt_and_completion("prompt", notes)?,
            shape => Exchange::Chat(row.messages(shape.field(), notes)?),
        };
        match exchange {
            Exchange::Chat(chat) => self.add_chat(chat, notes),
            Exchange::Plain(prompt, completion) => {
                self.check_plain_strings()?;
                let is_all = self.records.options.chat.train_on == TrainOn::All;
                let start = prompt.as_str().filter(|_| !is_all).map_or(0, str::len);
                self.add_completion(format!("{prompt}{completion}"), start)
            }
        }
    }

    pub(super) fn add_chat(&mut self, chat: Conversation, notes: &mut Notes) -> Encoded {
        notes.add_if(!chat.messages.iter().any(Message::is_reply), "chats_without_a_reply");
        if chat.messages.is_empty() || self.scratch.preflight.is_some() {
            return Ok(());
        }
        let options = &self.records.options;
        let documents = match self.records.renderer()?.render(chat, &mut self.scratch.probes, notes) {
            Err(ChatRejection::Discarded(_)) if options.chat.on_discard == OnDiscard::Drop => {
                self.scratch.why_no_document = "discarded";
                *notes = Notes::default();
                return Ok(());
            }
            rendered => rendered.map_err(RecordError::Refused)?,
        };
        for rendered in documents {
            let first = self.scratch.ids.len();
            // What the messages quote is listed in `rendered`, and the template's own markers are always matched.
            self.encode_masked(&rendered, tokpack_encode::SpecialTokens::Match, &[]).map_err(unencodable)?;
            let end = self.scratch.ids.len();
            self.scratch.documents.push((first..end, end - first));
        }
        Ok(())
    }
}
