//! Where some documents came from, and what was dropped on the way. Every view and join carries this along.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokpack_io::{Digest, Error, Location, Result, fingerprint};

use super::manifest::totals;
use super::open::skipped_records;
use super::{CHAT_RULES, Documents, Manifest, Recipe, SkippedRecord};
use crate::counts::{Counts, Tally};

const FURTHER_TURNS: &str = "further_turns";
/// This many of the documents that a filter drops are hashed, to tell its loss from another filter's.
const LOSS_SAMPLE: usize = 4;

/// A finished store that has been opened.
pub struct Store {
    pub root: Location,
    pub manifest: Manifest,
    /// The fingerprint of the whole store as it was opened. `manifest` may be that of an earlier revision.
    pub opened_as: String,
    /// It is a `JsonlDataset`'s cache, which a later release would tokenize anew.
    pub is_cache: bool,
    /// A saved view has opened it, which always takes this revision.
    pub is_pinned: bool,
}

impl Store {
    pub(super) fn new(root: Location, manifest: Manifest) -> Self {
        Self { root, opened_as: manifest.fingerprint.clone(), manifest, is_cache: false, is_pinned: false }
    }

    /// Its documents after its first job and after each append.
    pub fn revision_sizes(&self) -> Vec<u64> {
        let Manifest { units, appends, .. } = &self.manifest;
        let added = |number| units[self.manifest.units_of_revision(number)].iter().map(|unit| unit.counts.documents);
        let mut total = 0;
        let sizes = (0..=appends.len()).map(|number| {
            total += added(number).sum::<u64>();
            total
        });
        sizes.collect()
    }

    fn further_turns(&self) -> u64 {
        self.manifest.counts.notes.0.get(FURTHER_TURNS).copied().unwrap_or(0)
    }
}

/// How some chats became documents.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ChatSource {
    /// The fingerprint of the chat templates.
    pub template: String,
    /// The number that [`CHAT_RULES`] had.
    pub rules: u64,
}

/// What is known of the steps that made some documents. A store that is saved has it in its recipe.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// What each job or filter dropped, under an id of its own. So a join of two views of one store counts it once.
    losses: BTreeMap<String, Tally>,
    pub chats: BTreeSet<ChatSource>,
}

impl History {
    /// Reads a saved store's history, or works out that of a store which a job wrote.
    fn of(manifest: &Manifest) -> Self {
        let recipe = &manifest.recipe;
        if let Ok(saved) = Self::deserialize(recipe.get(Recipe::HISTORY)) {
            return saved;
        }
        let mut history = Self::default();
        // Each job has its own loss, which a store shares with its earlier revisions.
        for revision in 0..=manifest.appends.len() {
            let units = &manifest.units[manifest.units_of_revision(revision)];
            let (counts, content) = totals(units);
            if !counts.dropped.is_empty() {
                let input: Digest = units.iter().map(|unit| unit.input).collect();
                let files: BTreeSet<_> = units.iter().flat_map(|unit| &unit.parts).map(|part| &part.path).collect();
                history.add_loss(json!([files, input, content, counts.dropped]), counts.dropped);
            }
        }
        if let Some(template) = recipe.get("chat_template").as_str().filter(|_| recipe.is_for_chats()) {
            let rules = recipe.get(Recipe::CHAT_RULES).as_u64().unwrap_or(0);
            history.chats.insert(ChatSource { template: template.into(), rules });
        }
        history
    }

    fn add_loss(&mut self, description: serde_json::Value, dropped: Tally) {
        self.losses.insert(fingerprint(description.to_string().as_bytes()), dropped);
    }

    pub fn has_older_chats(&self) -> bool {
        self.chats.iter().any(|chats| chats.rules < CHAT_RULES)
    }
}

#[derive(Clone, Default)]
pub struct Provenance {
    pub stores: Vec<Arc<Store>>,
    pub history: History,
    /// Whether the shards are those of one store, each once.
    is_one_store: bool,
}

impl Provenance {
    pub(super) fn of_saved_view(view: Arc<Store>, sources: Vec<Store>) -> Self {
        let history = History::of(&view.manifest);
        Self { stores: sources.into_iter().map(Arc::new).chain([view]).collect(), history, is_one_store: false }
    }

    pub(super) fn joined(parts: &[&Documents]) -> Self {
        let mut joined = Self::default();
        let mut seen = HashSet::new();
        for Self { stores, history, .. } in parts.iter().map(|part| &*part.provenance) {
            joined.stores.extend(stores.iter().filter(|store| seen.insert(Arc::as_ptr(store))).cloned());
            joined.history.losses.extend(history.losses.clone());
            joined.history.chats.extend(history.chats.clone());
        }
        joined
    }
}

impl Documents {
    /// Records that these documents are all those of `store`.
    pub(super) fn of_store(mut self, store: Arc<Store>) -> Self {
        self.further_turns = Some(store.further_turns());
        let history = History::of(&store.manifest);
        self.provenance = Provenance { stores: vec![store], history, is_one_store: true }.into();
        self
    }

    /// The store of which these are exactly the documents, if there is one.
    pub fn whole_store(&self) -> Option<&Store> {
        let Provenance { stores, is_one_store, .. } = &*self.provenance;
        (*is_one_store && !self.is_view()).then(|| &*stores[0])
    }

    /// A whole store as it was after that many appends, which must be fewer than it has had.
    pub fn revision(&self, appends: usize) -> Result<Self> {
        let Some(store) = self.whole_store().filter(|store| appends < store.manifest.appends.len()) else {
            return Err(Error::argument(format!("the store has no revision after {appends} appends")));
        };
        let manifest = store.manifest.revision(appends);
        let shards = manifest.units.iter().filter(|unit| unit.counts.documents > 0).count();
        let documents = Self::new(self.shards[..shards].into(), self.vocabulary.clone());
        let store = Store { root: store.root.clone(), manifest, opened_as: store.opened_as.clone(), ..*store };
        Ok(documents.of_store(store.into()))
    }

    /// A view of the documents that are kept, whose accounts have the others as dropped for `reason`.
    pub fn filter(&self, is_kept: &[bool], reason: &str) -> Result<Self> {
        let (kept, dropped): (Vec<i64>, Vec<i64>) = (0..is_kept.len() as i64).partition(|&at| is_kept[at as usize]);
        let mut view = self.select(&kept)?;
        view.further_turns = Some(self.further_turns()?);
        if !dropped.is_empty() {
            let records = if self.has_pairs() { dropped.len() / 2 } else { dropped.len() };
            let description = json!([self.select(&dropped)?.identity(LOSS_SAMPLE, false)?, reason]);
            let tally = Tally([(reason.into(), records as u64)].into());
            Arc::make_mut(&mut view.provenance).history.add_loss(description, tally);
        }
        Ok(view)
    }

    /// The accounts. Those of a view or a join have its own documents, and all that was dropped on the way to them.
    pub fn counts(&self) -> Result<Counts> {
        if let Some(store) = self.whole_store() {
            return Ok(store.manifest.counts.clone());
        }
        let mut counts = Counts { documents: self.count() as u64, tokens: self.tokens()?, ..Counts::default() };
        for (reason, &count) in self.provenance.history.losses.values().flat_map(|dropped| &dropped.0) {
            counts.dropped.add(reason, count);
        }
        let further_turns = if self.has_pairs() { counts.documents / 2 } else { self.further_turns()? };
        counts.notes.add(FURTHER_TURNS, further_turns);
        counts.records = (counts.documents + counts.dropped.0.values().sum::<u64>()).saturating_sub(further_turns);
        Ok(counts)
    }

    /// How many documents beyond one for each chat there have been.
    pub(super) fn further_turns(&self) -> Result<u64> {
        if let Some(known) = self.further_turns {
            return Ok(known);
        }
        if self.has_pairs() || self.provenance.stores.iter().all(|store| store.further_turns() == 0) {
            return Ok(0);
        }
        Ok(self.distances_to_group_starts()?.into_iter().filter(|&distance| distance > 0).count() as u64)
    }

    /// The first `limit` records that `on_error="skip"` left out on the way to these documents.
    pub fn skipped(&self, limit: usize) -> Result<Vec<SkippedRecord>> {
        let mut records = Vec::new();
        let mut seen_losses = HashSet::new();
        for store in &self.provenance.stores {
            let mut own = skipped_records(&store.root, &store.manifest, limit)?;
            // Stores that were saved from one store each have a copy of its list.
            let losses = History::of(&store.manifest).losses;
            if losses.keys().any(|id| seen_losses.contains(id)) {
                let listed: HashSet<_> = records.iter().collect();
                own.retain(|record| !listed.contains(record));
            }
            seen_losses.extend(losses.into_keys());
            records.extend(own);
        }
        records.truncate(limit);
        Ok(records)
    }

    /// Whether some are from a `JsonlDataset`.
    pub fn is_cached(&self) -> bool {
        self.provenance.stores.iter().any(|store| store.is_cache)
    }
}
