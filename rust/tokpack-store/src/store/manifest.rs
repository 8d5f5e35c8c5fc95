//! The JSON that describes a store. `docs/format.md` specifies it.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokpack_io::{Digest, Error, ErrorKind, Location, Part, Reason, Result, checksums, fingerprint};

use super::raw_file::wrong_size;
use super::sealed::{Seal, seal_of};
use super::sources::SourcesReceipt;
use super::{ColumnsReceipt, Dtype, Recipe, SavedView, ShardPlace, TokenColumn, UnitReceipts};
use crate::columns::ColumnType;
use crate::counts::{Counts, Examples};

const FORMAT: &str = "tokpack-store";
pub(super) const VERSION: u64 = 3;
pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const CURE_FOR_A_MANIFEST: &str = "Copy the newest one again, or make the store anew in another folder";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    version: u64,
    pub fingerprint: String,
    pub counts: Counts,
    pub dtype: Dtype,
    pub vocabulary: Vocabulary,
    /// The name of the folder in `tokenizer/`.
    pub tokenizer_folder: Option<String>,
    /// The files in that folder. An older store does not list them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tokenizer_files: Vec<(String, SideFile)>,
    pub recipe: Recipe,
    /// The engine of the run that finished the store. It is no part of the recipe.
    pub engine: Option<String>,
    /// The moment that chat templates saw, in seconds since 1970.
    pub date: Option<i64>,
    pub units: Vec<Receipt>,
    /// How many units the store had before each append.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub appends: Vec<usize>,
    /// A saved view has this, and no units. Its `fingerprint` is then that of its recipe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub view: Option<SavedView>,
}

/// What the ids mean, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vocabulary {
    pub size: Option<u32>,
    pub eos_id: Option<u32>,
    pub bos_id: Option<u32>,
    pub pad_id: Option<u32>,
    /// The fingerprint of the tokenizer's main file.
    pub tokenizer: Option<String>,
    /// What its config changes in the ids, if anything.
    pub tokenizer_config: Option<String>,
    /// As the user gave it, and for a name on the Hub, the commit. They inform, and nothing is compared by them.
    pub tokenizer_name: Option<String>,
    pub tokenizer_revision: Option<String>,
}

/// The proof that one unit is done, or one shard of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub parts: Vec<Part>,
    /// The lines or rows read from each part, blank ones included.
    pub lines: Vec<u64>,
    pub input: Digest,
    pub content: Digest,
    pub counts: Counts,
    /// The name, without extension, of each of the unit's files.
    pub name: String,
    pub has_masks: bool,
    pub origins: SideFile,
    pub skipped: SideFile,
    /// What was left of `max_tokens`, if that ended the unit.
    pub token_limit: Option<u64>,
    /// The digest of each part's lines, where there are several parts. A manifest may lack them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub part_inputs: Vec<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<ColumnsReceipt>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub groups: Option<SideFile>,
    /// Only where a unit has several shards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<ShardPlace>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sources: Option<SourcesReceipt>,
    #[serde(default, skip_serializing_if = "Examples::is_empty")]
    pub examples: Examples<(usize, u64)>,
    /// The file with the checksums of the blocks of its tokens, index and masks. An older store has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksums: Option<SideFile>,
    /// The digest of the first line read from each part, by which an append tells that a file is new.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_inputs: Vec<Digest>,
    /// The bytes that each token has in its file of token columns, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_value_bytes: Option<u64>,
}

/// A small file of a unit. An empty one is not written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SideFile {
    pub size: u64,
    pub checksum: String,
}

impl SideFile {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self { size: bytes.len() as u64, checksum: if bytes.is_empty() { String::new() } else { fingerprint(bytes) } }
    }
}

/// The kinds of file that a unit can have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileKind {
    Tokens,
    Index,
    Masks,
    TokenValues,
    Origins,
    Skipped,
    Columns,
    Groups,
    Sources,
    Checksums,
    ColumnChecksums,
}

impl FileKind {
    pub const ALL: [Self; 11] = [
        Self::Tokens,
        Self::Index,
        Self::Masks,
        Self::TokenValues,
        Self::Origins,
        Self::Skipped,
        Self::Columns,
        Self::Groups,
        Self::Sources,
        Self::Checksums,
        Self::ColumnChecksums,
    ];
    /// The blocks of these have checksums, which a shard keeps in this order.
    pub const IN_BLOCKS: [Self; 4] = [Self::Tokens, Self::Index, Self::Masks, Self::TokenValues];
    /// These are named by their own contents, so that the others' names do not depend on them.
    const NAMED_APART: [Self; 4] = [Self::Columns, Self::ColumnChecksums, Self::Groups, Self::Sources];

    pub const fn folder_and_extension(self) -> (&'static str, &'static str) {
        match self {
            Self::Tokens => ("tokens", "bin"),
            Self::Index => ("tokens", "idx"),
            Self::Masks => ("masks", "mask"),
            Self::TokenValues => ("token-columns", "values"),
            Self::Origins => ("origins", "runs"),
            Self::Skipped => ("skipped", "jsonl"),
            Self::Columns => ("columns", "parquet"),
            Self::Groups => ("groups", "u64"),
            Self::Sources => ("origins", "sources"),
            Self::Checksums => ("checksums", "u32"),
            Self::ColumnChecksums => ("checksums", "columns"),
        }
    }
}

impl Receipt {
    /// Files are named by their contents, so that no writer can replace one with other bytes.
    pub(super) fn name_for(&self, index: usize, dtype: Dtype) -> String {
        let mut contents =
            serde_json::json!([self.content, dtype, self.has_masks, self.origins.checksum, self.skipped.checksum]);
        if self.token_value_bytes.is_some() {
            // Only the checksums of the blocks stand for those values.
            contents = serde_json::json!([contents, self.checksums]);
        }
        format!("{index:06}-{}", self.ending(&fingerprint(contents.to_string().as_bytes())))
    }

    /// Sixteen digits of a hash. A shard's number takes the place of the first, so that files sort in their order.
    fn ending(&self, hash: &str) -> String {
        let number = self.shard.map(|place| format!("{:05x}", place.number.min(0xF_FFFF))).unwrap_or_default();
        number.chars().chain(hash.chars()).take(16).collect()
    }

    pub(super) fn is_name(name: &str) -> bool {
        name.split_once('-').is_some_and(|(index, hash)| index.parse::<u64>().is_ok() && is_hex(hash, 16))
    }

    pub(super) fn path(&self, root: &Location, kind: FileKind) -> Location {
        let (folder, extension) = kind.folder_and_extension();
        let own_hash = self.side_file(kind).filter(|_| FileKind::NAMED_APART.contains(&kind));
        match own_hash.map(|file| self.ending(&file.checksum)).zip(self.name.split_once('-')) {
            Some((hash, (index, _))) => root.join(&format!("{folder}/{index}-{hash}.{extension}")),
            None => root.join(&format!("{folder}/{}.{extension}", self.name)),
        }
    }

    /// That file's size and checksum, if the unit has it and it holds no tokens.
    pub(super) fn side_file(&self, kind: FileKind) -> Option<&SideFile> {
        let file = match kind {
            FileKind::Tokens | FileKind::Index | FileKind::Masks | FileKind::TokenValues => None,
            FileKind::Origins => Some(&self.origins),
            FileKind::Skipped => Some(&self.skipped),
            FileKind::Columns => self.columns.as_ref().map(|columns| &columns.file),
            FileKind::Groups => self.groups.as_ref(),
            FileKind::Sources => self.sources.as_ref().map(|sources| &sources.file),
            FileKind::Checksums => self.checksums.as_ref(),
            FileKind::ColumnChecksums => self.columns.as_ref()?.checksums.as_ref(),
        };
        file.filter(|file| file.size > 0)
    }

    /// The size of that file, if the unit has one.
    pub(super) fn size(&self, kind: FileKind, dtype: Dtype) -> Option<u64> {
        let has_shard = self.counts.documents > 0;
        match kind {
            FileKind::Tokens => has_shard.then(|| self.counts.tokens.saturating_mul(dtype.width())),
            FileKind::Index => has_shard.then(|| super::index::size(self.counts.documents)),
            FileKind::Masks => (has_shard && self.has_masks).then_some(self.counts.tokens),
            FileKind::TokenValues => {
                self.token_value_bytes.filter(|_| has_shard).map(|width| self.counts.tokens.saturating_mul(width))
            }
            _ => self.side_file(kind).map(|file| file.size),
        }
    }

    /// Returns the bytes that the checksums of these files take.
    pub(super) fn size_of_checksums(&self, kinds: impl Iterator<Item = FileKind>, dtype: Dtype) -> u64 {
        kinds.filter_map(|kind| self.size(kind, dtype)).map(checksums::size).sum()
    }

    /// Whether it has a shard from before blocks had checksums.
    pub fn lacks_checksums(&self) -> bool {
        self.checksums.is_none() && self.counts.documents > 0
    }

    /// The number of its unit, which begins the names of its files.
    pub fn unit_number(&self) -> usize {
        self.name.split_once('-').and_then(|(number, _)| number.parse().ok()).unwrap_or(0)
    }

    /// Fails unless each of the unit's files is there, at its size.
    pub fn check_files(&self, root: &Location, dtype: Dtype) -> Result<()> {
        let mut files = FileKind::ALL.into_iter().filter_map(|kind| Some((kind, self.size(kind, dtype)?)));
        files.try_for_each(|(kind, size)| check_size(&self.path(root, kind), size))
    }

    pub(super) fn is_consistent(&self, dtype: Option<Dtype>) -> bool {
        // The bound keeps every byte offset within 64 bits.
        let plausible = self.counts.documents.max(self.counts.tokens) < 1 << 48
            && self.counts.tokens.saturating_mul(self.token_value_bytes.unwrap_or(0)) < 1 << 60;
        let fits =
            |(file, dtype): (&SideFile, _)| file.size == self.size_of_checksums(FileKind::IN_BLOCKS.into_iter(), dtype);
        plausible
            && self.checksums.as_ref().zip(dtype).is_none_or(fits)
            && self.columns.as_ref().is_none_or(ColumnsReceipt::is_consistent)
            && Self::is_name(&self.name)
            && self.lines.len() == self.parts.len()
            && self.content.items() == self.counts.documents
            && FileKind::NAMED_APART
                .iter()
                .filter_map(|&kind| self.side_file(kind))
                .all(|file| is_hex(&file.checksum, 32))
    }
}

fn check_size(path: &Location, size: u64) -> Result<()> {
    match path.size()? {
        Some(found) if found == size => Ok(()),
        Some(found) => Err(wrong_size(path, found, size)),
        None => Err(Error::damaged(path, "it is missing")),
    }
}

/// The lowest format version that can hold a store, which is the one that the most readers can open.
pub(super) fn version_for(recipe: &Recipe) -> u64 {
    if !recipe.get(Recipe::VIEW).is_null() {
        3
    } else if !recipe.token_columns().is_empty() {
        2
    } else {
        1
    }
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Manifest {
    pub fn new(recipe: Recipe, dtype: Dtype, vocabulary: Vocabulary, units: Vec<Receipt>) -> Self {
        let (counts, fingerprint) = totals(&units);
        Self {
            format: FORMAT.into(),
            version: version_for(&recipe),
            fingerprint,
            counts,
            dtype,
            vocabulary,
            tokenizer_folder: None,
            tokenizer_files: Vec::new(),
            recipe,
            engine: None,
            date: None,
            units,
            appends: Vec::new(),
            view: None,
        }
    }

    /// The names of the columns that have a value for each document, which the recipe has.
    pub fn column_names(&self) -> Vec<String> {
        let mut names: Vec<String> = serde_json::from_value(self.recipe.get(Recipe::KEEP).clone()).unwrap_or_default();
        let token_columns = self.recipe.token_columns();
        names.retain(|name| token_columns.iter().all(|column| column.name != *name));
        names
    }

    /// The type that holds all values of each column.
    pub fn column_types(&self) -> Vec<ColumnType> {
        let type_of = |column: usize| {
            let own = self.units.iter().filter_map(|unit| unit.columns.as_ref()?.types.get(column));
            own.fold(ColumnType::Null, |earlier, &own| earlier.joined(own).unwrap_or(earlier))
        };
        (0..self.column_names().len()).map(type_of).collect()
    }

    /// Whether both have the same recipe, files and appends. The paths and stamps of their inputs may differ.
    pub fn is_same_store(&self, other: &Self) -> bool {
        let has_same_files = |(own, other): (&Receipt, &Receipt)| {
            own.name == other.name && own.columns == other.columns && own.groups == other.groups
        };
        self.recipe == other.recipe
            && self.appends == other.appends
            && self.units.len() == other.units.len()
            && self.units.iter().zip(&other.units).all(has_same_files)
    }

    /// The store with `units` after its own.
    pub fn with_appended(&self, recipe: Recipe, units: Vec<Receipt>) -> Self {
        let appends = [&self.appends[..], &[self.units.len()]].concat();
        Self { recipe, ..self.with_units([self.units.clone(), units].concat(), appends) }
    }

    /// The store as it was after its first job, for 0, or after that many appends.
    pub fn revision(&self, number: usize) -> Self {
        self.with_units(self.units[..self.units_of_revision(number).end].into(), self.appends[..number].into())
    }

    /// The units that the first job wrote, for 0, or that an append added.
    pub fn units_of_revision(&self, number: usize) -> std::ops::Range<usize> {
        let start = number.checked_sub(1).map_or(0, |before| self.appends[before]);
        start..self.appends.get(number).copied().unwrap_or(self.units.len())
    }

    fn with_units(&self, units: Vec<Receipt>, appends: Vec<usize>) -> Self {
        Self {
            tokenizer_folder: self.tokenizer_folder.clone(),
            tokenizer_files: self.tokenizer_files.clone(),
            engine: self.engine.clone(),
            date: self.date,
            appends,
            ..Self::new(self.recipe.clone(), self.dtype, self.vocabulary.clone(), units)
        }
    }

    /// Every path that a file of its units or of its view can have.
    pub(super) fn paths(&self, root: &Location) -> impl Iterator<Item = Location> {
        let of_units = self.units.iter().flat_map(|unit| FileKind::ALL.map(|kind| unit.path(root, kind)));
        of_units.chain(self.view.iter().flat_map(|view| view.files(root)).map(|(path, _)| path))
    }

    /// Fails unless each of the store's files is there, at its size.
    pub fn check_files(&self, root: &Location) -> Result<()> {
        tokpack_io::parallel::try_map(self.units.iter(), root.concurrency(), |unit| {
            unit.check_files(root, self.dtype)
        })?;
        self.view.iter().flat_map(|view| view.files(root)).try_for_each(|(path, size)| check_size(&path, size))?;
        let Some(folder) = self.tokenizer_path(root) else { return Ok(()) };
        self.tokenizer_files.iter().try_for_each(|(name, file)| check_size(&folder.join(name), file.size))
    }

    pub fn read(root: &Location) -> Result<Option<Self>> {
        let path = root.join(MANIFEST);
        path.read_if_present()?.map(|bytes| Self::parse(&bytes, &path)).transpose()
    }

    /// Parses a manifest, and refuses one that is another tool's, too new, or inconsistent.
    pub fn parse(bytes: &[u8], path: &Location) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Head {
            format: Value,
            version: Value,
        }
        let damaged = |fault: &dyn Display| Error::damaged(path, fault).with_cure(CURE_FOR_A_MANIFEST);
        let parsed = serde_json::from_slice::<Self>(bytes);
        let head = match &parsed {
            Ok(manifest) => Head { format: manifest.format.as_str().into(), version: manifest.version.into() },
            Err(error) => serde_json::from_slice(bytes).map_err(|_| damaged(error))?,
        };
        let seal = seal_of(bytes);
        if head.format != FORMAT && seal == Seal::Absent {
            let text = format!("{path} was not written by tokpack. Name another folder");
            return Err(Error::store(Reason::Unsupported, text).about(path));
        }
        if let Some(found) = head.version.as_u64().filter(|&found| found > VERSION) {
            return Err(Error::newer_format(ErrorKind::Store, path, found, VERSION));
        }
        let manifest = parsed.map_err(|error| damaged(&error))?;
        let needs_seal = manifest.view.is_some() || manifest.units.iter().any(|unit| unit.checksums.is_some());
        if seal == Seal::Broken || seal == Seal::Absent && needs_seal {
            return Err(damaged(&"its bytes do not have its checksum, as after an edit"));
        }
        if let Some(unit) = manifest.units.iter().position(|unit| !unit.is_consistent(Some(manifest.dtype))) {
            return Err(damaged(&format!("unit {unit} contradicts itself")));
        }
        let whole_units = UnitReceipts::all_of(&manifest.units).filter(|unit| unit.is_complete());
        if whole_units.map(|unit| unit.shards().len()).sum::<usize>() != manifest.units.len() {
            return Err(damaged(&"one of its units lacks a shard"));
        }
        let columns = manifest.column_names().len();
        let token_value_bytes = TokenColumn::width_of_all(&manifest.recipe.token_columns()) as u64;
        let has_other_columns = |unit: &Receipt| {
            let own = unit.columns.as_ref().map_or(0, |own| own.types.len());
            unit.counts.documents > 0 && (own != columns || unit.token_value_bytes.unwrap_or(0) != token_value_bytes)
        };
        if manifest.units.iter().any(has_other_columns) {
            return Err(damaged(&"its units do not all have its columns"));
        }
        if !manifest.appends.iter().chain([&manifest.units.len()]).is_sorted() {
            return Err(damaged(&"its appends are not among its units"));
        }
        if manifest.view.as_ref().is_some_and(|view| !view.is_consistent() || !manifest.units.is_empty()) {
            return Err(damaged(&"its view contradicts itself"));
        }
        let (counts, fingerprint) = totals(&manifest.units);
        let has_other_totals = counts != manifest.counts || fingerprint != manifest.fingerprint;
        if has_other_totals && manifest.view.is_none()
            || manifest.counts.tokens.max(manifest.counts.documents) >= 1 << 60
        {
            return Err(damaged(&"its totals are not those of its units"));
        }
        let leads_out = |name: &str| name.split('/').any(|part| matches!(part, "" | "." | ".."));
        if manifest.tokenizer_folder.as_ref().is_some_and(|name| !is_hex(name, 16))
            || manifest.tokenizer_files.iter().any(|(name, _)| leads_out(name))
        {
            return Err(damaged(&"its tokenizer folder is not inside the store"));
        }
        Ok(manifest)
    }
}

/// Returns the counts and the fingerprint of some units.
pub(super) fn totals(units: &[Receipt]) -> (Counts, String) {
    let mut counts = Counts::default();
    for unit in units.iter() {
        counts.add(&unit.counts);
    }
    (counts, units.iter().map(|unit| unit.content).collect::<Digest>().fingerprint())
}
