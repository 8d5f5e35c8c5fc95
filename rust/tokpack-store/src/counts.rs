//! The accounts of a job: every record becomes a document or is counted under a reason.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokpack_io::{Error, Reason};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub records: u64,
    pub documents: u64,
    pub tokens: u64,
    pub dropped: Tally,
    /// The keys of chats that neither tokpack nor the template read.
    #[serde(default, skip_serializing_if = "Tally::is_empty")]
    pub unread_keys: Tally,
    /// What was changed or noticed in records, such as `replaced_surrogates`.
    #[serde(flatten)]
    pub notes: Tally,
}

/// Numbers by name. A name is present only if its number is not zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally(pub BTreeMap<String, u64>);

impl Tally {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For names from the data. It keeps the first few in alphabetical order, so the order of adding does not matter.
    pub fn add_among_few(&mut self, name: &str, count: u64) {
        const MAX_NAMES: usize = 100;
        const MAX_NAME_BYTES: usize = 60;
        self.add(&name[..name.floor_char_boundary(MAX_NAME_BYTES)], count);
        if self.0.len() > MAX_NAMES {
            self.0.pop_last();
        }
    }

    #[inline]
    pub fn add(&mut self, name: &str, count: u64) {
        if count == 0 {
            return;
        }
        match self.0.get_mut(name) {
            Some(total) => *total = total.saturating_add(count),
            None => drop(self.0.insert(name.into(), count)),
        }
    }
}

/// The places of the first few records behind each count, by its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Examples<Place>(BTreeMap<String, Vec<Place>>);

impl<Place> Default for Examples<Place> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Place: PartialEq> Examples<Place> {
    const MAX_PLACES: usize = 3;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, name: &str, place: Place) {
        match self.0.get_mut(name) {
            Some(places) if places.len() < Self::MAX_PLACES && places.last() != Some(&place) => places.push(place),
            Some(_) => {}
            None => drop(self.0.insert(name.into(), vec![place])),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Place)> {
        self.0.iter().flat_map(|(name, places)| places.iter().map(move |place| (name.as_str(), place)))
    }
}

impl Counts {
    /// The error for accounts that end with no document.
    pub fn no_documents(&self) -> Error {
        let reasons: Vec<_> = self.dropped.0.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        let is_true_of_all = |note: &str| self.notes.0.get(note) == Some(&self.records);
        let has = |reason: &str| self.dropped.0.contains_key(reason);
        let fix = match self.notes.0.get("emptied_replies") {
            _ if is_true_of_all("labelled_bad") => "They are labelled as bad answers, which shape=\"unpaired\" keeps",
            Some(_) => "The chat template discards their replies or calls. Use one that writes them",
            _ if has("discarded") => {
                "To see what the chat template discards, pass on_discard=\"error\" and not on_error=\"skip\""
            }
            _ if has("equal_pair") => "Their chosen and rejected answers give the same tokens. Check the data",
            _ if has("nothing_to_learn") => "Check their loss flags, and `train_on`",
            _ if ["empty", "too_short", "too_long"].into_iter().any(has) => {
                "Check the data, `field` and the length limits"
            }
            _ => "To see what is wrong with the first, leave out on_error=\"skip\"",
        };
        let message = match self.records {
            0 => "the input has no records. Check that it is the right one and not empty".into(),
            records if is_true_of_all("chats_without_a_reply") && has("nothing_to_learn") => format!(
                "no record has a reply: none of the {records} chats has an assistant's message. Add the answers, or pass train_on=\"all\" to train the prompts"
            ),
            records => format!("all {records} records were dropped ({}). {fix}", reasons.join(", ")),
        };
        Error::input(Reason::NoDocuments, message)
    }

    pub fn add(&mut self, other: &Counts) {
        self.records = self.records.saturating_add(other.records);
        self.documents = self.documents.saturating_add(other.documents);
        self.tokens = self.tokens.saturating_add(other.tokens);
        for (name, &count) in other.dropped.0.iter() {
            self.dropped.add(name, count);
        }
        for (name, &count) in other.unread_keys.0.iter() {
            self.unread_keys.add_among_few(name, count);
        }
        for (name, &count) in other.notes.0.iter() {
            self.notes.add(name, count);
        }
    }
}
