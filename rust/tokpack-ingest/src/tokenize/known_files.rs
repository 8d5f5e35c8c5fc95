//! Tells the files that a store has already from new ones, by their paths or else by their contents.

use std::collections::{BTreeMap, HashMap};

use tokpack_io::{Digest, Location, Result};
use tokpack_store::{Receipt, UnitReceipts};

use super::reuse::InputHasher;
use crate::input::{FileReader, FileStamp, Part};

pub(super) enum Verdict<'a> {
    New,
    /// It is new, but has the contents of this file of the store's, which is still there.
    CopyOf(&'a Location),
    Known,
    /// The store has a file of this path with other contents. It says how they differ.
    Changed(String),
}

/// A file that a store was made from.
struct KnownFile<'a> {
    path: &'a Location,
    stamp: FileStamp,
    /// Each unit that read some of it, and which of that unit's parts that was.
    parts: Vec<(UnitReceipts<'a>, usize)>,
}

impl KnownFile<'_> {
    /// The digest of all its lines, if that is known and it has any.
    fn digest(&self) -> Option<Digest> {
        // A file that was among the inputs twice starts again.
        let once = self.parts.chunk_by(|_, &(unit, at)| unit.parts()[at].start > 0).next()?;
        once.iter().map(|&(unit, at)| unit.input_of(at)).collect::<Option<Digest>>().filter(|digest| digest.items() > 0)
    }
}

/// A file's name without the extension of a compression.
fn plain_name(path: &Location) -> &str {
    let name = path.name();
    [".gz", ".zst", ".zstd"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

pub(super) struct KnownFiles<'a> {
    files: Vec<KnownFile<'a>>,
    by_path: HashMap<&'a Location, usize>,
    by_size: HashMap<u64, Vec<usize>>,
    by_plain_name: HashMap<&'a str, Vec<usize>>,
    hasher: &'a InputHasher<'a>,
}

impl<'a> KnownFiles<'a> {
    pub fn new(units: &'a [Receipt], hasher: &'a InputHasher<'a>) -> Self {
        let mut known = Self {
            files: Vec::new(),
            by_path: HashMap::new(),
            by_size: HashMap::new(),
            by_plain_name: HashMap::new(),
            hasher,
        };
        for unit in UnitReceipts::all_of(units) {
            for (at, part) in unit.parts().iter().enumerate() {
                let Some(stamp) = part.stamp else { continue };
                let number = *known.by_path.entry(&part.path).or_insert(known.files.len());
                if number == known.files.len() {
                    known.files.push(KnownFile { path: &part.path, stamp, parts: Vec::new() });
                    known.by_size.entry(stamp.size).or_default().push(number);
                    known.by_plain_name.entry(plain_name(&part.path)).or_default().push(number);
                }
                known.files[number].parts.push((unit, at));
            }
        }
        known
    }

    /// `file` is a whole file as it is now. It is read only if the store has one of its size or name, with another stamp.
    pub fn judge(&self, file: &Part) -> Result<Verdict<'a>> {
        let path = &file.path;
        let mut digests = HashMap::new();
        if let Some(known) = self.by_path.get(path).map(|&number| &self.files[number]) {
            let changed = |how| Ok(Verdict::Changed(how));
            if known.stamp.size != file.end {
                return changed(format!("{path} had {} bytes and now has {}", known.stamp.size, file.end));
            }
            if file.stamp == Some(known.stamp) {
                return Ok(Verdict::Known);
            }
            return match self.has_contents_of(known, file, &mut digests)? {
                Some(true) => Ok(Verdict::Known),
                Some(false) => changed(format!("the contents of {path} have changed")),
                None => changed(format!("{path} has been touched, and the store has no hash of it to compare with")),
            };
        }

        let mut verdict = Verdict::New;
        let of_its_size = self.by_size.get(&file.end).filter(|_| file.end > 0);
        for known in of_its_size.into_iter().flatten().map(|&number| &self.files[number]) {
            let has_its_name = known.path.name() == path.name();
            match self.has_contents_of(known, file, &mut digests)? {
                Some(true) if has_its_name || known.path.size()?.is_none() => return Ok(Verdict::Known),
                Some(true) => verdict = Verdict::CopyOf(known.path),
                None => {
                    let how = format!(
                        "{path} may be {} moved, and the store has no hash of that to compare with",
                        known.path
                    );
                    verdict = Verdict::Changed(how);
                }
                Some(false) => {}
            }
        }
        Ok(self.judge_by_name(file)?.unwrap_or(verdict))
    }

    /// Looks for the lines of each old file of that name, in a file that may since have been compressed, or have grown.
    fn judge_by_name(&self, file: &Part) -> Result<Option<Verdict<'a>>> {
        let namesakes = self.by_plain_name.get(plain_name(&file.path)).into_iter().flatten();
        let namesakes = namesakes.map(|&number| &self.files[number]);
        let mut by_length: BTreeMap<u64, Vec<_>> = BTreeMap::new();
        for (digest, path) in namesakes.filter_map(|known| Some((known.digest()?, known.path))) {
            by_length.entry(digest.items()).or_default().push((digest, path));
        }
        let Some(&longest) = by_length.keys().next_back() else { return Ok(None) };

        // The longest old file that it begins with, and that one's number of lines.
        let mut start = None;
        let mut reader = FileReader::new(vec![file.clone()], self.hasher.reading.clone());
        let read = self.hasher.each_prefix(&mut reader, longest + 1, |digest| {
            let equal = by_length.get(&digest.items()).into_iter().flatten().find(|(known, _)| *known == digest);
            start = equal.map(|&(_, path)| (path, digest.items())).or(start);
        });
        let lines = match read {
            Err(error) if error.is_about_an_input_file() => return Ok(None),
            read => read?,
        };
        Ok(start.map(|(old, old_lines)| match old_lines == lines {
            true => Verdict::Known,
            false => Verdict::Changed(format!("{} has all the records of {old}, and then more", file.path)),
        }))
    }

    /// None if that cannot be told. `digests` keeps those of the ranges of `file` that have been read.
    fn has_contents_of(
        &self,
        known: &KnownFile<'a>,
        file: &Part,
        digests: &mut HashMap<(u64, u64), Option<Digest>>,
    ) -> Result<Option<bool>> {
        for &(unit, at) in &known.parts {
            let Some(expected) = unit.input_of(at) else { return Ok(None) };
            let Part { start, end, .. } = unit.parts()[at];
            let digest = match digests.get(&(start, end)) {
                Some(&digest) => digest,
                None => self.hasher.hash_files(&[Part { start, end, ..file.clone() }], u64::MAX)?.map(|all| all.input),
            };
            digests.insert((start, end), digest);
            if digest != Some(expected) {
                return Ok(Some(false));
            }
        }
        Ok(Some(true))
    }
}
