//! Tells the files that a store has already from new ones, by their records, whatever their names and compression.

use std::collections::{HashMap, HashSet};

use tokpack_io::{Digest, Error, Location, Part, Reason, Result, parallel};
use tokpack_store::{Receipt, UnitReceipts};

use super::Progress;
use super::partitions::Partition;
use super::reuse::InputHasher;
use crate::input::{FileReader, FileStamp};

pub(super) enum Verdict<'a> {
    New,
    /// It has no lines.
    Empty,
    /// The store has this very file, unchanged.
    Known,
    /// It has the records of this file of the store's.
    CopyOf(&'a Location),
    /// The store has some of it, or may have. It says what is known.
    Changed(String),
}

/// A file that a store was made from.
struct KnownFile<'a> {
    path: &'a Location,
    stamp: FileStamp,
    /// The digests of all its lines and of its first. An older store may lack either.
    digest: Option<Digest>,
    first_line: Option<Digest>,
}

#[derive(Default)]
pub(super) struct KnownFiles<'a> {
    by_path: HashMap<&'a Location, KnownFile<'a>>,
    by_digest: HashMap<Partition, HashMap<Digest, &'a Location>>,
    /// The files with no digest, by their sizes.
    unhashed: HashMap<u64, &'a Location>,
    first_lines: HashSet<Option<Digest>>,
    most_lines: u64,
}

/// Lists the files that the units were read from. A file that was cut into several units comes once.
fn files_of(units: &[Receipt]) -> Vec<KnownFile<'_>> {
    let mut files: Vec<KnownFile> = Vec::new();
    for unit in UnitReceipts::all_of(units) {
        for (at, part) in unit.parts().iter().enumerate() {
            let Some(stamp) = part.stamp else { continue };
            let digest = unit.input_of(at);
            match files.last_mut().filter(|_| part.start > 0) {
                Some(file) => file.digest = [file.digest, digest].into_iter().collect(),
                None => {
                    let first_line = unit.first().first_inputs.get(at).copied();
                    files.push(KnownFile { path: &part.path, stamp, digest, first_line });
                }
            }
        }
    }
    files.retain(|file| file.digest.is_none_or(|digest| digest.items() > 0) && file.stamp.size > 0);
    files
}

impl<'a> KnownFiles<'a> {
    pub fn new(units: &'a [Receipt], hasher: &InputHasher) -> Self {
        let mut known = Self::default();
        for file in files_of(units) {
            if let Some(digest) = file.digest {
                known.by_digest.entry(hasher.partition_of(file.path)).or_default().insert(digest, file.path);
                known.first_lines.insert(file.first_line);
                known.most_lines = known.most_lines.max(digest.items());
            } else {
                known.unhashed.insert(file.stamp.size, file.path);
            }
            known.by_path.insert(file.path, file);
        }
        known
    }

    /// Judges a whole file as it is now. Unless it begins as an old one does, only its first line is read.
    pub fn judge(&self, file: &Part, hasher: &InputHasher) -> Result<Verdict<'a>> {
        let path = &file.path;
        let namesake = self.by_path.get(path);
        if namesake.is_some_and(|known| file.stamp == Some(known.stamp) && file.has_telling_stamp()) {
            return Ok(Verdict::Known);
        }
        let (read, longest_start) = self.longest_known_start(file, hasher)?;
        Ok(match (longest_start, namesake) {
            (Some(_), Some(known)) if known.digest == read => Verdict::Known,
            (Some((old, start)), _) if Some(start) == read => Verdict::CopyOf(old),
            (Some((old, start)), _) => Verdict::Changed(describe_growth(path, old, start)),
            (None, Some(known)) if known.stamp.size != file.end => {
                Verdict::Changed(format!("{path} had {} bytes and now has {}", known.stamp.size, file.end))
            }
            (None, Some(KnownFile { digest: Some(_), .. })) => {
                Verdict::Changed(format!("the contents of {path} have changed"))
            }
            (None, Some(_)) => {
                Verdict::Changed(format!("{path} has been touched, and the store has no hash of it to compare with"))
            }
            (None, None) if let Some(old) = self.unhashed.get(&file.end) => Verdict::Changed(format!(
                "{path} may be {old} moved, and the store has no hash of that to compare with"
            )),
            (None, None) if read.is_some_and(|read| read.items() == 0) => Verdict::Empty,
            (None, None) => Verdict::New,
        })
    }

    /// Returns the digest of the lines that were read, and the longest old file that they begin with.
    #[allow(clippy::type_complexity)]
    fn longest_known_start(
        &self,
        file: &Part,
        hasher: &InputHasher,
    ) -> Result<(Option<Digest>, Option<(&'a Location, Digest)>)> {
        let mut start = None;
        let mut reader = FileReader::new(vec![file.clone()], hasher.reading.clone());
        let by_digest = self.by_digest.get(&hasher.partition_of(&file.path));
        let read = hasher.each_prefix(&mut reader, |digest| {
            start = by_digest.and_then(|known| known.get(&digest)).map(|&path| (path, digest)).or(start);
            let may_be_known = || [Some(digest), None].iter().any(|line| self.first_lines.contains(line));
            digest.items() <= self.most_lines && (digest.items() > 1 || may_be_known())
        });
        match read {
            // Encoding the file will report the damage, with its line.
            Err(error) if error.is_about_an_input_file() => Ok((None, start)),
            read => Ok((Some(read?), start)),
        }
    }
}

/// It counts lines, blank ones too, since the user will cut the file by that number.
fn describe_growth(grown: &Location, old: &Location, start: Digest) -> String {
    format!("{grown} has all the records of {old} in its first {} lines or rows, and then more", start.items())
}

/// Leaves out each file that has the records of an earlier one among them, and returns what it left out. Fails if one
/// is the start of another.
pub(super) fn remove_copies(
    paths: &mut Vec<Location>,
    hasher: &InputHasher,
    threads: usize,
    progress: &Progress,
) -> Result<Vec<String>> {
    if paths.len() < 2 {
        return Ok(Vec::new());
    }
    let digest = |path: &Location, lines| {
        progress.check()?;
        let hashed = hasher.hash_files(&[Part::whole(path)?], lines)?;
        Ok(hashed.map(|hashed| hashed.input).filter(|digest| digest.items() > 0))
    };
    let first_lines: Vec<_> = parallel::try_map(paths.iter(), threads, |path| digest(path, 1))?;
    let mut alike = HashMap::<_, usize>::new();
    first_lines.iter().for_each(|line| *alike.entry(line).or_default() += 1);
    let whole = |(path, line)| if alike[line] > 1 { digest(path, u64::MAX) } else { Result::Ok(None) };
    let digests = parallel::try_map(paths.iter().zip(&first_lines), threads, whole)?;

    let mut originals = HashMap::new();
    let mut copies = Vec::new();
    for (path, digest) in std::mem::take(paths).into_iter().zip(digests) {
        let key = digest.map(|digest| (hasher.partition_of(&path), digest));
        match key.as_ref().and_then(|key| originals.get(key)) {
            Some(original) => copies.push(format!("{path} equals {original}")),
            None => {
                originals.extend(key.map(|key| (key, path.clone())));
                paths.push(path);
            }
        }
    }
    parallel::try_map(originals.iter(), threads, |((partition, whole), path)| {
        let mut start = None;
        let mut reader = FileReader::new(vec![Part::whole(path)?], hasher.reading.clone());
        hasher.each_prefix(&mut reader, |digest| {
            start = originals.get_key_value(&(partition.clone(), digest)).filter(|_| digest != *whole);
            start.is_none()
        })?;
        let Some((&(_, start), shorter)) = start else { return Ok(()) };
        let error = Error::mismatch(Reason::OtherData, describe_growth(path, shorter, start));
        Err(error.about(path).with_cure("Leave out the shorter file"))
    })?;
    Ok(copies)
}

/// The notice for files that an append passes over, since it has their records from another file.
pub(super) fn notice_of_copies(copies: &[String]) -> Option<String> {
    let first = copies.first()?;
    Some(format!("{} of the files are copies of others, and are not added again: {first}", copies.len()))
}
