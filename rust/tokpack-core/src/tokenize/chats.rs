//! A record that is a chat, or a prompt and its completion, to documents with loss masks.

use tokpack_encode::chat::{Conversation, Message, Notes, OnDiscard, Refusal, TrainOn};

use super::Shape;
use super::records::{Encoded, RecordEncoder, Session, unencodable};
use crate::counts::Counts;
use crate::input::Fault;
use crate::input::chat::{Exchange, Row};

/// Names the rules by which a chat gives ids and a mask. The first release's recipes have none.
pub const CHAT_RULES: u64 = 2;

/// The counts that show a record to come out otherwise than it did in the first release.
const LATER_COUNTS: [&str; 9] = [
    "converted_roles",
    "converted_parts",
    "converted_contents",
    "converted_tools",
    "converted_calls",
    "converted_call_ids",
    "emptied_replies",
    "unanchored_replies",
    "appended_stop_tokens",
];

impl Counts {
    pub(super) fn add_notes(&mut self, notes: &Notes) {
        for &(name, count) in &notes.counts {
            self.notes.add(name, count);
        }
        for key in &notes.unread_keys {
            self.unread_keys.add_among_few(key, 1);
        }
    }
}

impl Session<'_> {
    pub(super) fn add_chat_row(&mut self, row: &Row, counts: &mut Counts) -> Encoded {
        let mut notes = Notes::default();
        let RecordEncoder { options, shape, .. } = self.records;
        let may_be_plain = shape.judges_answers() || *shape == Shape::PromptCompletion;
        let as_chat = (options.as_chat && may_be_plain).then(|| row.with_prompt_as_message(shape.field())).flatten();
        let row = as_chat.as_ref().unwrap_or(row);
        let outcome = match shape {
            Shape::Preference(field) => self.add_pair(row, field, &mut notes),
            Shape::Unpaired(field) => self.add_labelled_answer(row, field, &mut notes),
            _ => self.add_chat_documents(row, &mut notes),
        };
        self.scratch.has_used_later_rules |= match &outcome {
            Ok(()) => {
                notes.needs_later_rules
                    || LATER_COUNTS.iter().any(|name| notes.has(name))
                    || self.records.renderer.as_ref().is_ok_and(|renderer| renderer.minds_empty_lists(&notes))
            }
            Err(fault) => {
                matches!(fault, Fault::Preference | Fault::Refused(Refusal::WrongMask(_) | Refusal::Unsupported(_)))
            }
        };
        outcome.inspect(|()| counts.add_notes(&notes))
    }

    fn add_chat_documents(&mut self, row: &Row, notes: &mut Notes) -> Encoded {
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
                let is_all = self.records.options.chat.train_on == TrainOn::All;
                let start = prompt.as_str().filter(|_| !is_all).map_or(0, str::len);
                self.add_completion(format!("{prompt}{completion}"), start)
            }
        }
    }

    pub(super) fn add_chat(&mut self, chat: Conversation, notes: &mut Notes) -> Encoded {
        notes.add_if(!chat.messages.iter().any(Message::is_reply), "chats_without_a_reply");
        if chat.messages.is_empty() {
            return Ok(());
        }
        let options = &self.records.options;
        let documents = match self.records.renderer()?.render(chat, &mut self.scratch.probes, notes) {
            Err(Refusal::Discarded(_)) if options.chat.on_discard == OnDiscard::Drop => {
                self.scratch.why_no_document = "discarded";
                *notes = Notes::default();
                return Ok(());
            }
            rendered => rendered.map_err(Fault::Refused)?,
        };
        for rendered in documents {
            let first = self.scratch.ids.len();
            // What the messages quote is listed in `rendered`, and the template's own markers are always matched.
            self.encode_masked(&rendered, tokpack_encode::SpecialTokens::Match).map_err(unencodable)?;
            let end = self.scratch.ids.len();
            self.scratch.documents.push((first..end, end - first));
        }
        Ok(())
    }
}
