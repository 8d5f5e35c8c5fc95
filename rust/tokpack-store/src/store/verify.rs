//! Reads every stored byte of some documents' files, and says which are damaged and how to make them again.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde_json::json;
use tokpack_io::{Digest, Error, Location, Reason, Result, cancel, parallel};

use super::manifest::{CURE_FOR_A_MANIFEST, FileKind, MANIFEST};
use super::replaced::diagnose_replacement;
use super::scan_cost::{ScanCost, compare_with_scan};
use super::shard::{Bounds, Shard};
use super::{Access, Documents, Dtype, Manifest, Receipt, Store, Vocabulary, open};

/// A copy checks an older shard whole if it takes at least one in this many of its documents.
const SHARE_WORTH_A_CHECK: u64 = 100;

#[derive(Default, Serialize)]
pub struct Verification {
    pub documents: u64,
    pub tokens: u64,
    pub highest_id: u32,
    /// How many shards had a checksum to compare with.
    pub checksums: u64,
    /// None if the EOS id is unknown.
    pub scan: Option<ScanCost>,
}

/// Checks every file of the stores and shards that these documents draw on, and counts what a scan for EOS would lose.
pub fn verify(documents: &Documents, seq_len: Option<u64>) -> Result<Verification> {
    let vocabulary = &documents.vocabulary;
    let mut report = Verification { scan: vocabulary.eos_id.map(|_| ScanCost::default()), ..Verification::default() };
    let mut checks = Vec::new();
    // A store or a shard may have been opened or joined in several times.
    let mut seen_stores = HashSet::new();
    let stores = documents.provenance.stores.iter();
    for store in stores.filter(|store| seen_stores.insert((&store.root, &store.manifest.fingerprint))) {
        let Store { root, manifest, .. } = &**store;
        store.verify_manifest()?;
        checks.push(damage_in(manifest.verify_tokenizer(root))?);
        for checked in manifest.view.iter().flat_map(|view| view.check_files(root)) {
            checks.push(damage_in(checked)?);
        }
        let check_unit = |unit: &Receipt| unit.check_side_files(root).map(damage_in).collect::<Result<Vec<_>>>();
        checks.extend(parallel::try_map(manifest.units.iter(), root.concurrency(), check_unit)?.concat());
    }
    let mut seen_shards = HashSet::new();
    let named = documents.shards.iter().zip(documents.shard_names());
    let shards = named.filter(|(shard, name)| seen_shards.insert((shard.tokens.blob.path(), name.clone())));
    let shards: Vec<_> = shards.map(|(shard, _)| shard).collect();
    cancel::begin_pass(shards.iter().map(|shard| shard.documents() as usize).sum());
    for shard in shards {
        checks.push(damage_in(report.add(shard, vocabulary, seq_len.unwrap_or(u64::MAX)))?);
    }
    let mut paths = HashSet::new();
    let is_new = |error: &Error| paths.insert(error.path().map(ToOwned::to_owned));
    let damage: Vec<_> = checks.into_iter().flatten().filter(is_new).collect();
    if damage.is_empty() { Ok(report) } else { Err(damage_report(&damage, &documents.provenance.stores)) }
}

/// Returns the damage that a check has found, if any. It fails if the check could not be made.
fn damage_in(checked: Result<()>) -> Result<Option<Error>> {
    match checked {
        Err(error) if error.is_damage() => Ok(Some(error)),
        checked => checked.map(|()| None),
    }
}

/// Joins the errors about several files into one, with the cure for each store that they are in.
fn damage_report(damage: &[Error], stores: &[Arc<Store>]) -> Error {
    let causes: Vec<_> = damage.iter().map(Error::cause).collect();
    let is_within = |root: &Location, error: &Error| {
        error.path().is_some_and(|path| std::path::Path::new(path).starts_with(root.as_ref()))
    };
    let damaged = stores.iter().filter(|store| damage.iter().any(|error| is_within(&store.root, error)));
    let mut cures: Vec<_> = damaged.map(|store| store.cure()).collect();
    cures.dedup();
    let cure = if cures.is_empty() { "Copy them again".into() } else { cures.join(". ") };
    Error::store(Reason::Damaged, causes.join("; ")).about(damage[0].path().unwrap_or_default()).with_cure(cure)
}

impl Verification {
    /// Checks a shard's stored bytes, and adds it to the report.
    fn add(&mut self, shard: &Shard, vocabulary: &Vocabulary, seq_len: u64) -> Result<()> {
        // Nothing else would ever show that such a block was cached before its object was repaired.
        shard.blobs().filter(|_| shard.has_only_a_digest()).for_each(|blob| blob.evict(&(0..blob.size())));
        let stored = Documents::new(vec![shard.as_stored()?.into()], vocabulary.clone());
        let shard = &stored.shards[0];
        let (highest, at) = check_contents(&stored)?;
        let path = shard.tokens.blob.path();
        if highest == u32::MAX {
            return Err(Error::damaged(path, format!("its document {at} has an id outside 0 to 2^31 - 1")));
        }
        if let Some(size) = vocabulary.size.filter(|&size| highest >= size) {
            let text = format!("its document {at} has the id {highest}, beyond the vocabulary of {size}");
            return Err(Error::damaged(path, text));
        }
        let lengths = stored.lengths()?;
        if let Some(cost) = &mut self.scan {
            compare_with_scan(shard, &lengths, vocabulary, seq_len, self.documents, cost)?;
        }
        self.documents += shard.documents();
        self.tokens += lengths.iter().sum::<i64>() as u64;
        self.highest_id = self.highest_id.max(highest);
        self.checksums += u64::from(shard.content.is_some());
        Ok(())
    }
}

/// Reads all of one shard's documents, and compares their digest. Returns the highest id, and a document that has it.
fn check_contents(alone: &Documents) -> Result<(u32, usize)> {
    cancel::check()?;
    let shard = &alone.shards[0];
    if let Bounds::Index(index) = &shard.bounds {
        index.check()?;
    }
    shard.token_values.iter().try_for_each(|values| values.read_in_pieces(|_| Ok(())))?;
    let chunks = alone.visit(|(digest, highest): &mut (Digest, (u32, usize)), index, _, contents| {
        digest.push_document(&contents.ids, contents.mask());
        let id = contents.ids.iter().copied().max().unwrap_or(0);
        *highest = if id > highest.0 { (id, index) } else { *highest };
    })?;
    if shard.content.is_some_and(|expected| expected != chunks.iter().map(|(digest, _)| *digest).collect()) {
        let masks = shard.masks.as_ref().map(|masks| format!(", or their masks in {},", masks.blob.path()));
        let fault = format!("its tokens{} do not have the checksum in the manifest", masks.unwrap_or_default());
        return Err(Error::damaged(shard.tokens.blob.path(), fault));
    }
    Ok(chunks.iter().map(|(_, highest)| *highest).max().unwrap_or_default())
}

impl Shard {
    /// Fails unless its stored bytes have their digest, and any checksums.
    fn check_stored(&self) -> Result<()> {
        check_contents(&Documents::new(vec![self.as_stored()?.into()], Vocabulary::default())).map(drop)
    }
}

impl Documents {
    /// Checks the digests of the older shards that these documents are in, so that a copy does not hide their damage.
    pub fn check_older_shards(&self) -> Result<()> {
        if !self.shards.iter().any(|shard| shard.has_only_a_digest()) {
            return Ok(());
        }
        let mut taken = vec![0; self.shards.len()];
        (0..self.count()).for_each(|index| taken[self.locate(index).0] += 1);
        cancel::begin_pass(0);
        for (shard, taken) in self.shards.iter().zip(taken) {
            let is_worth_it = taken * SHARE_WORTH_A_CHECK >= shard.documents();
            if shard.has_only_a_digest() && is_worth_it && !shard.has_its_content.load(Relaxed) {
                shard.check_stored()?;
                shard.has_its_content.store(true, Relaxed);
            }
        }
        Ok(())
    }
}

impl Store {
    /// Reads the manifest again. An older one has no checksum, but its recipe repeats what matters most.
    fn verify_manifest(&self) -> Result<()> {
        let path = self.root.join(MANIFEST);
        let damaged = |fault: &str| Error::damaged(&path, fault).with_cure(CURE_FOR_A_MANIFEST);
        let Manifest { recipe, vocabulary, .. } =
            Manifest::read(&self.root)?.ok_or_else(|| damaged("it is missing"))?;
        let vocabulary = json!(vocabulary);
        for name in ["size", "eos_id", "bos_id", "pad_id", "tokenizer"] {
            let repeated = [recipe.get(name), &recipe.get("vocabulary")[name]];
            if repeated.into_iter().any(|value| !value.is_null() && *value != vocabulary[name]) {
                return Err(damaged(&format!("its vocabulary and its recipe differ in {name}")));
            }
        }
        Ok(())
    }

    /// Names the call that makes its damaged files again, and changes nothing else.
    fn cure(&self) -> String {
        let root = &self.root;
        if self.is_cache {
            format!("Delete {root}, which is a cache and is then made again")
        } else {
            self.manifest.cure(root)
        }
    }
}

impl Manifest {
    /// Names the call that makes the store's damaged files again, and changes nothing else.
    pub fn cure(&self, root: &Location) -> String {
        let call = match self.recipe.get("shape").is_null() {
            true => "the same save again",
            false => "its tokenize call again with repair=True (--repair) and no overwrite",
        };
        format!("To make only the damaged files of {root} again, run {call}")
    }
}

impl Receipt {
    /// Checks each of the unit's files that holds no tokens.
    fn check_side_files(&self, root: &Location) -> impl Iterator<Item = Result<()>> {
        let kinds = FileKind::ALL.into_iter().filter(|&kind| self.side_file(kind).is_some());
        kinds.map(|kind| {
            open::side_file(root, self, kind, &Access::default()).check_whole().map_err(diagnose_replacement)
        })
    }

    /// Whether all of the unit's files have their checksums. It reads every byte, and fails if it cannot.
    pub fn is_intact(&self, root: &Location, dtype: Dtype) -> Result<bool> {
        let check_shard = || match self.counts.documents {
            0 => Ok(()),
            _ => open::shard(root, self, Vec::new(), dtype, &Access::on_disk(true)).check_stored(),
        };
        match self.check_side_files(root).collect::<Result<()>>().and_then(|()| check_shard()) {
            // A file of an unfinished job is missing from the store that the job replaces, too.
            Err(error) if error.is_damage() || error.reason() == Reason::Changed => Ok(false),
            checked => checked.map(|()| true),
        }
    }
}
