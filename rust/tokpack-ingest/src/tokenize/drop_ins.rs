//! Records as the preprocessing scripts of Megatron and ModelOpt take them.
//!
//! For each key, a record gives its sequences and then an empty document, which marks where that key's document ends.

use serde::Deserialize;
use tokpack_encode::chat::{Notes, ValueKind};
use tokpack_store::Counts;

use super::chats::add_notes;
use super::records::{Encoded, Session, unencodable};
use crate::input::RecordError;
use crate::input::chat::Row;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SequenceOptions {
    pub keys: Vec<String>,
    pub eod: Option<u32>,
    pub add_special_tokens: bool,
    /// Cuts a text to 8 times as many characters, and then to this many tokens.
    pub max_sequence_length: Option<usize>,
    /// For ModelOpt a list is a chat, and for Megatron it is sentences.
    pub lists_are_chats: bool,
}

impl Session<'_> {
    pub(super) fn add_sequences(&mut self, row: &Row, options: &SequenceOptions, counts: &mut Counts) -> Encoded {
        let mut notes = Counts::default();
        for key in &options.keys {
            let value = row.members.get_attr(key).unwrap_or_default();
            let first = self.scratch.ids.len();
            match (value.as_str(), value.kind()) {
                (Some(text), _) if self.records.options.strip_newlines => {
                    self.add_sequence(&text.replace('\n', " "), true, options, &mut notes)?
                }
                (Some(text), _) => self.add_sequence(text, true, options, &mut notes)?,
                (_, ValueKind::Seq) if options.lists_are_chats => {
                    let renderer = self.records.renderer()?;
                    let mut found = Notes::default();
                    let text = renderer
                        .render_as_modelopt(row.messages_as_they_are(key)?, &mut found)
                        .map_err(RecordError::Refused)?;
                    add_notes(&mut notes, &found);
                    self.add_sequence(&text, false, options, &mut notes)?;
                }
                (_, ValueKind::Seq) => {
                    for sentence in value.try_iter().into_iter().flatten() {
                        let sentence = sentence.as_str().ok_or(RecordError::NotText("a list of other things"))?;
                        self.add_sequence(sentence, true, options, &mut notes)?;
                    }
                }
                (_, ValueKind::Undefined | ValueKind::None) => return Err(RecordError::MissingKey(key.clone())),
                _ => return Err(RecordError::NotText("a number, a boolean or an object")),
            }
            let ids = &mut self.scratch.ids;
            let documents = &mut self.scratch.documents;
            if let (Some(eod), Some((last, _)), true) = (options.eod, documents.last_mut(), ids.len() > first) {
                ids.push(eod);
                last.end += 1;
            }
            documents.push((0..0, 0));
        }
        counts.add(&notes);
        Ok(())
    }

    fn add_sequence(&mut self, text: &str, is_plain: bool, options: &SequenceOptions, notes: &mut Counts) -> Encoded {
        let tokenizer = self.records.tokenizer();
        let first = self.scratch.ids.len();
        let max = options.max_sequence_length.unwrap_or(usize::MAX);
        let cut = options
            .max_sequence_length
            .and_then(|max| text.char_indices().nth(max.saturating_mul(8)))
            .map(|(at, _)| at);
        let is_framed = is_plain && options.add_special_tokens;
        self.scratch.ids.extend(tokenizer.prefix().iter().filter(|_| is_framed));
        self.encode_text(&text[..cut.unwrap_or(text.len())]).map_err(unencodable)?;
        let ids = &mut self.scratch.ids;
        ids.extend(tokenizer.suffix().iter().filter(|_| is_framed));
        notes.notes.add("truncated", u64::from(cut.is_some() || ids.len() - first > max));
        ids.truncate(first.saturating_add(max));
        if ids.len() > first {
            self.scratch.documents.push((first..ids.len(), 0));
        }
        Ok(())
    }
}
