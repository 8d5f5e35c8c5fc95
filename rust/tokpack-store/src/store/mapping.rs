//! Mapped files, which another program can write over while they are in use.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use memmap2::Mmap;
use rustix::time::{ClockId, clock_gettime};
use tokpack_io::{IoContext, Result};
use twox_hash::XxHash3_64;

use super::replaced::FileIdentity;

/// A file is looked at no more often, since that takes as long as building a row.
const LOOK_EVERY_MS: u64 = 5;
/// With more files than this, each is looked at more rarely, since on a network file system a look is a request.
const FILES_AT_FULL_RATE: usize = 8;
/// This much of each end of a file tells new contents from a `touch`. A plan's header fits in it.
const END_BYTES: usize = 2048;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// A mapped file. If it is written over, as by `cp`, the mapping gives other bytes or ends the process.
pub struct Mapping {
    map: Mmap,
    path: PathBuf,
    identity: FileIdentity,
    hash_of_ends: u64,
    /// The time of its last change, as of the last look.
    modified: AtomicU64,
    /// By the clock of [`now_ms`].
    next_look: AtomicU64,
}

/// What has happened to a mapped file since the last look.
#[derive(PartialEq)]
pub enum Change {
    None,
    /// It has a new time, but its size and both its ends are as they were.
    Touched,
    Overwritten,
}

impl Mapping {
    pub fn new(file: &File, path: &Path) -> Result<Self> {
        let identity = FileIdentity::of(&file.metadata().io_context("open", path)?);
        let map = map_file(file, path)?;
        MAPPINGS.fetch_add(1, Relaxed);
        let (modified, next_look) = (identity.modified_ns.into(), next_look().into());
        Ok(Self { hash_of_ends: hash_of_ends(&map), map, path: path.into(), identity, modified, next_look })
    }

    /// How many this process has.
    pub(super) fn count() -> usize {
        MAPPINGS.load(Relaxed)
    }

    /// Returns its bytes, which are safe to read for a moment after [`Self::look`].
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    #[inline]
    pub(super) fn is_due_a_look(&self) -> bool {
        now_ms() >= self.next_look.load(Relaxed)
    }

    /// Looks whether the file has been written to, unless the last look was a moment ago.
    pub fn look(&self) -> Change {
        if !self.is_due_a_look() {
            return Change::None;
        }
        let mut change = Change::None;
        // A file that was renamed over or deleted stays mapped as it was.
        if let Ok(found) = self.path.metadata().map(|file| FileIdentity::of(&file))
            && found.inode == self.identity.inode
            && (found.size, found.modified_ns) != (self.identity.size, self.modified.load(Relaxed))
        {
            if found.size != self.identity.size || hash_of_ends(&self.map) != self.hash_of_ends {
                return Change::Overwritten;
            }
            self.modified.store(found.modified_ns, Relaxed);
            change = Change::Touched;
        }
        self.next_look.store(next_look(), Relaxed);
        change
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}

fn hash_of_ends(bytes: &[u8]) -> u64 {
    let head = XxHash3_64::oneshot(&bytes[..bytes.len().min(END_BYTES)]);
    XxHash3_64::oneshot_with_seed(head, &bytes[bytes.len().saturating_sub(END_BYTES)..])
}

fn next_look() -> u64 {
    now_ms() + LOOK_EVERY_MS * (Mapping::count() / FILES_AT_FULL_RATE).max(1) as u64
}

/// Reads a clock that is cheap enough for every read of a document.
#[inline]
fn now_ms() -> u64 {
    #[cfg(target_os = "linux")]
    let time = clock_gettime(ClockId::MonotonicCoarse);
    #[cfg(not(target_os = "linux"))]
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

#[allow(unsafe_code)]
pub fn map_file(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: tokpack replaces files by renaming and never writes into one that is published. The bytes are
    // only ever taken as integers, for which any value is valid, and every index made from them is checked.
    unsafe { Mmap::map(file) }.io_context("map", path)
}
