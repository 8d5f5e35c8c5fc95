//! Finds the receipts that still stand for their units' input.

use std::cmp::Reverse;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use tokpack_io::{Digest, Location, Result};
use tokpack_store::{Receipt, UnitReceipts};

use super::RecordOptions;
use super::partitions::Partition;
use crate::input::{Block, Budget, FileReader, Part, ReadOptions, Reader};

pub(super) struct InputHasher<'a> {
    pub options: &'a RecordOptions,
    pub reading: Arc<ReadOptions>,
    pub budget: &'a Budget,
}

/// The hash of some input, and the lines in each of its parts.
#[derive(Default, PartialEq)]
pub(super) struct Hashed {
    pub input: Digest,
    lines: Vec<u64>,
}

impl Hashed {
    pub fn is_that_of(&self, unit: UnitReceipts) -> bool {
        self.input == unit.input() && (unit.parts().len() == 1 || unit.first().lines.starts_with(&self.lines))
    }
}

impl InputHasher<'_> {
    /// Files with equal lines have equal records only if this is equal too.
    pub fn partition_of(&self, file: &Location) -> Partition {
        Partition::of(file, &self.options.keep)
    }

    /// Returns whether there is room for more lines.
    pub fn add(&self, hashed: &mut Hashed, block: &Block, max_lines: u64) -> bool {
        let before = hashed.input.items();
        for record in block.records().take((max_lines - before) as usize) {
            self.options.hash_record(record, &mut hashed.input);
        }
        hashed.lines.resize(block.part + 1, 0);
        hashed.lines[block.part] += hashed.input.items() - before;
        hashed.input.items() < max_lines
    }

    /// Shows `take` the digest so far after each line, for as long as it returns true. Returns the last digest.
    pub fn each_prefix(&self, reader: &mut dyn Reader, mut take: impl FnMut(Digest) -> bool) -> Result<Digest> {
        let mut digest = Digest::default();
        self.for_each_block(reader, |block| {
            block.records().all(|record| {
                self.options.hash_record(record, &mut digest);
                take(digest)
            })
        })?;
        Ok(digest)
    }

    pub fn hash(&self, reader: &mut dyn Reader, max_lines: u64) -> Result<Hashed> {
        let mut hashed = Hashed::default();
        self.for_each_block(reader, |block| self.add(&mut hashed, block, max_lines))?;
        Ok(hashed)
    }

    /// Hashes parts of files. Returns None for damaged input, which equals nothing that a store has.
    pub fn hash_files(&self, parts: &[Part], max_lines: u64) -> Result<Option<Hashed>> {
        match self.hash(&mut FileReader::new(parts.into(), self.reading.clone()), max_lines) {
            Err(error) if error.is_about_an_input_file() => Ok(None),
            hashed => hashed.map(Some),
        }
    }

    /// Reads for as long as `take` returns true.
    fn for_each_block(&self, reader: &mut dyn Reader, mut take: impl FnMut(&Block) -> bool) -> Result<()> {
        let mut block = Block::default();
        while reader.load_next(&mut block, self.budget)? && take(&block) {}
        Ok(())
    }
}

/// What earlier runs have done, by what it was read from.
pub(super) struct ReceiptIndex<'a> {
    by_parts: HashMap<&'a [Part], UnitReceipts<'a>>,
    by_ranges: HashMap<Vec<(u64, u64)>, Vec<UnitReceipts<'a>>>,
}

fn ranges(parts: &[Part]) -> Vec<(u64, u64)> {
    parts.iter().map(|part| (part.start, part.end)).collect()
}

impl<'a> ReceiptIndex<'a> {
    pub fn new(receipts: &'a [Receipt]) -> Self {
        let mut units: Vec<_> = UnitReceipts::all_of(receipts).collect();
        // Of two that would do, the one that has come further is taken.
        units.sort_by_key(|unit| Reverse((unit.is_complete(), unit.shards().len())));
        let mut earlier = Self { by_parts: HashMap::new(), by_ranges: HashMap::new() };
        for unit in units {
            earlier.by_parts.entry(unit.parts()).or_insert(unit);
            earlier.by_ranges.entry(ranges(unit.parts())).or_default().push(unit);
        }
        earlier
    }

    /// Reads the input only if its stamps have changed and some receipt has its sizes.
    pub fn find(&self, parts: &[Part], limit: Option<u64>, hasher: &InputHasher) -> Result<Option<UnitReceipts<'a>>> {
        let by_stamps = self.by_parts.get(parts).filter(|_| parts.iter().all(Part::has_telling_stamp));
        if let Some(&unit) = by_stamps.filter(|unit| unit.fits(limit)) {
            return Ok(Some(unit));
        }
        let mut hashes = HashMap::new();
        let partitions = |parts: &[Part]| Vec::from_iter(parts.iter().map(|part| hasher.partition_of(&part.path)));
        for &unit in self.by_ranges.get(&ranges(parts)).into_iter().flatten().filter(|unit| unit.fits(limit)) {
            let hashed = match hashes.entry(unit.max_lines()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(hasher.hash_files(parts, unit.max_lines())?),
            };
            if hashed.as_ref().is_some_and(|hashed| hashed.is_that_of(unit))
                && partitions(parts) == partitions(unit.parts())
            {
                return Ok(Some(unit));
            }
        }
        Ok(None)
    }
}

/// Says how the files of `units` differ from those of `receipts`, given the units that no longer match.
pub(super) fn differences(units: &[Vec<Part>], receipts: &[Receipt], changed: &[usize]) -> Vec<String> {
    fn sizes<'p>(parts: impl Iterator<Item = &'p Part>) -> std::collections::BTreeMap<&'p Location, Option<u64>> {
        parts.map(|part| (&part.path, part.stamp.map(|stamp| stamp.size))).collect()
    }
    let now = sizes(units.iter().flatten());
    let before = sizes(receipts.iter().flat_map(|receipt| &receipt.parts));
    let mut found = Vec::new();
    for (path, size) in &now {
        match (before.get(path), size) {
            (None, _) => found.push(format!("{path} is new")),
            (Some(Some(old)), Some(new)) if old != new => {
                found.push(format!("{path} had {old} bytes and now has {new}"))
            }
            _ => {}
        }
    }
    found.extend(
        before.keys().filter(|path| !now.contains_key(*path)).map(|path| format!("{path} is no longer an input")),
    );
    if found.is_empty() {
        let unchanged: std::collections::HashSet<_> = receipts.iter().flat_map(|receipt| &receipt.parts).collect();
        let edited = changed
            .iter()
            .filter_map(|&unit| units.get(unit))
            .flatten()
            .filter(|part| !unchanged.contains(part) || !part.has_telling_stamp());
        found.extend(edited.map(|part| format!("the contents of {} have changed", part.path)));
        found.dedup();
    }
    if found.is_empty() {
        found.push("the inputs come in another order or number".into());
    }
    found
}
