//! The folders of a store's unfinished jobs, each with the job's file and its receipts.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use tokpack_io::{Error, ErrorKind, Location, Part, Result, parallel};

use super::manifest::{MANIFEST, VERSION, is_hex};
use super::sealed::{Seal, seal_of};
use super::{Receipt, Recipe, UnitReceipts};

pub(super) const JOBS: &str = "unfinished";
pub(super) const JOB_FILE: &str = "job.json";

#[derive(Serialize, Deserialize)]
pub(super) struct JobFile {
    pub version: u64,
    pub recipe: Recipe,
    pub date: i64,
    pub units: Vec<Vec<Part>>,
}

/// How far a job has come.
#[derive(Serialize)]
pub struct Unfinished {
    pub recipe: Recipe,
    /// None are planned for a stream.
    pub units: usize,
    pub units_done: usize,
    pub missing_units: Vec<usize>,
    pub bytes_left: u64,
    pub replaces_a_store: bool,
}

/// The progress of the job in `root`, if one has begun and not finished.
pub fn unfinished(root: &Location) -> Result<Option<Unfinished>> {
    for path in jobs(root)? {
        let Some(job) = read_job(&path)? else { continue };
        let receipts = read_receipts(&path, |_| true)?;
        let done: HashSet<_> =
            UnitReceipts::all_of(&receipts).filter(|unit| unit.is_complete()).map(UnitReceipts::parts).collect();
        let missing_units: Vec<_> = (0..job.units.len()).filter(|&unit| !done.contains(&job.units[unit][..])).collect();
        let left = missing_units.iter().flat_map(|&unit| &job.units[unit]);
        return Ok(Some(Unfinished {
            bytes_left: left.map(|part| part.end.saturating_sub(part.start)).fold(0, u64::saturating_add),
            units_done: if job.units.is_empty() { receipts.len() } else { job.units.len() - missing_units.len() },
            units: job.units.len(),
            replaces_a_store: root.join(MANIFEST).size()?.is_some(),
            recipe: job.recipe,
            missing_units,
        }));
    }
    Ok(None)
}

/// The recipe of a job in `root` that has finished some of its work.
pub fn recipe_of_unfinished_job(root: &Location) -> Result<Option<Recipe>> {
    for job in jobs(root)? {
        // A job with no receipt has nothing to go on from.
        if let (Some(file), [_, ..]) = (read_job(&job)?, &receipt_paths(&job)?[..]) {
            return Ok(Some(file.recipe));
        }
    }
    Ok(None)
}

pub(super) fn jobs(root: &Location) -> Result<Vec<Location>> {
    let mut jobs = Vec::new();
    for job in root.join(JOBS).list()?.into_iter().filter(|path| is_hex(path.name(), 32)) {
        // Some servers go on listing a folder whose objects are gone. On a disk, an empty one has just been begun.
        if job.on_disk().is_some() || !job.list()?.is_empty() {
            jobs.push(job);
        }
    }
    Ok(jobs)
}

pub(super) fn read_job(job: &Location) -> Result<Option<JobFile>> {
    let path = job.join(JOB_FILE);
    let Some(bytes) = path.read_if_present()? else { return Ok(None) };
    let file: serde_json::Value = serde_json::from_slice(&bytes).map_err(|error| Error::damaged(&path, error))?;
    match file["version"].as_u64() {
        Some(found) if found > VERSION => Err(Error::newer_format(ErrorKind::Store, &path, found, VERSION)),
        _ => serde_json::from_value(file).map(Some).map_err(|error| Error::damaged(&path, error)),
    }
}

pub(super) fn receipt_paths(job: &Location) -> Result<Vec<Location>> {
    let is_a_receipt = |path: &Location| path.name().starts_with(|first: char| first.is_ascii_digit());
    Ok(job.list()?.into_iter().filter(is_a_receipt).collect())
}

/// A receipt that cannot be understood counts as missing, so its unit is done again.
pub(super) fn read_receipts(job: &Location, is_wanted: impl Fn(usize) -> bool) -> Result<Vec<Receipt>> {
    let mut paths = receipt_paths(job)?;
    paths.retain(|path| path.name().split('-').next().and_then(|index| index.parse().ok()).is_some_and(&is_wanted));
    let read = |path: &Location| Ok(path.read_if_present()?.and_then(|bytes| parse_receipt(&bytes)));
    let receipts: Result<Vec<Option<Receipt>>> = parallel::try_map(paths.iter(), job.concurrency(), read);
    let mut receipts: Vec<_> = receipts?.into_iter().flatten().collect();
    // The shards of one version of a file become neighbours. A file that is an input twice needs them only once.
    receipts.sort_by(|one, other| one.place_in_input().cmp(&other.place_in_input()));
    receipts.dedup_by(|next, before| next.shard.is_some() && next.place_in_input() == before.place_in_input());
    Ok(receipts)
}

fn parse_receipt(bytes: &[u8]) -> Option<Receipt> {
    let receipt: Receipt = serde_json::from_slice(bytes).ok()?;
    let seal = seal_of(bytes);
    let is_sound = seal == Seal::Intact || seal == Seal::Absent && receipt.checksums.is_none();
    (is_sound && receipt.is_consistent(None)).then_some(receipt)
}

/// Ends another run's job. That run may add drafts until it finds its folder gone, and must not take this one with it.
pub(super) fn remove_job(job: &Location) -> Result<()> {
    const MAX_ATTEMPTS: usize = 100;
    let was_refilled =
        |removed: &Result<()>| removed.as_ref().is_err_and(|error| error.errno() == Some(libc::ENOTEMPTY));
    let mut attempts = std::iter::repeat_with(|| job.remove()).take(MAX_ATTEMPTS);
    attempts.find(|removed| !was_refilled(removed)).unwrap_or_else(|| job.remove())
}
