//! Bytes in memory, or in a file that is opened on first use and never kept open. `blob` checks them.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokpack_io::remote::{self, BlockCache, CachedObject, Expected, RangeRequests};
use tokpack_io::{Error, IoContext, Location, Reason, Result, memory};

use super::mapping::{Change, Mapping};
use super::replaced::{FileIdentity, replaced_file};

/// A quarter of what Linux allows a process by default. Further files are served by plain reads.
const MAX_MAPPINGS: usize = 16_384;
/// The same for further tokens and masks. Page tables are private memory, and grow to a 512th of what is mapped.
const MAX_MAPPED_BULK: u64 = 64 << 30;
static MAPPED_BULK: AtomicU64 = AtomicU64::new(0);
/// An object of up to this size is fetched whole for a pass that reads it several times.
const MAX_DOWNLOAD: u64 = 1 << 30;

pub(super) struct RawFile {
    pub path: Location,
    pub len: u64,
    pub role: FileRole,
    backing: Backing,
    /// For a file on disk whose name does not stand for its contents.
    identity: Option<FileIdentity>,
}

enum Backing {
    Memory(Bytes),
    Mapped(PathBuf, OnceLock<Box<Mapping>>),
    Read(PathBuf),
    Remote(Arc<CachedObject>),
}

/// How files are read.
#[derive(Clone, Default)]
pub struct Access {
    /// Whether files on disk are mapped, or read with system calls.
    pub mmap: bool,
    /// For objects. The default keeps nothing.
    pub cache: Arc<BlockCache>,
}

impl Access {
    pub fn on_disk(mmap: bool) -> Self {
        Self { mmap, ..Self::default() }
    }
}

/// What a file holds, which decides whether it is worth mapping, or keeping if it is in a bucket.
#[derive(Clone, Copy, PartialEq)]
pub enum FileRole {
    /// Tokens or masks.
    Bulk,
    /// A few bytes for each document.
    Lookups,
}

impl RawFile {
    pub fn memory(bytes: Bytes) -> Self {
        let (path, len) = (Location::parse("<memory>"), bytes.len() as u64);
        Self { path, len, role: FileRole::Bulk, backing: Backing::Memory(bytes), identity: None }
    }

    /// A file that must be `len` bytes long.
    pub fn expected(path: Location, len: u64, role: FileRole, access: &Access) -> Self {
        Self::new(path, Expected { size: len, version: None }, None, role, access)
    }

    /// A file as it is now.
    pub fn found(path: &Location, role: FileRole, access: &Access) -> Result<Self> {
        let (expected, identity) = match path {
            Location::Disk(file) => {
                let found = file.metadata().io_context("open", path)?;
                (Expected { size: found.len(), version: None }, Some(FileIdentity::of(&found)))
            }
            Location::Remote(url) => {
                let found = remote::head(url).io_context("open", path)?;
                (Expected { size: found.size, version: Some(found.version) }, None)
            }
        };
        Ok(Self::new(path.clone(), expected, identity, role, access))
    }

    fn new(
        path: Location,
        expected: Expected,
        identity: Option<FileIdentity>,
        role: FileRole,
        access: &Access,
    ) -> Self {
        let backing = match path.clone() {
            Location::Disk(file) if access.mmap => Backing::Mapped(file.to_path_buf(), OnceLock::new()),
            Location::Disk(file) => Backing::Read(file.to_path_buf()),
            Location::Remote(url) => {
                Backing::Remote(CachedObject::new(url, expected, access.cache.clone(), role == FileRole::Bulk).into())
            }
        };
        Self { path, len: expected.size, role, backing, identity }
    }

    /// Returns the same file, to be read as it is stored now, and not from a mapping or a cache.
    pub fn reopened(&self) -> Self {
        self.with_backing(match &self.backing {
            Backing::Memory(bytes) => Backing::Memory(bytes.clone()),
            Backing::Mapped(path, _) => Backing::Mapped(path.clone(), OnceLock::new()),
            Backing::Read(path) => Backing::Read(path.clone()),
            Backing::Remote(object) => Backing::Remote(object.uncached().into()),
        })
    }

    /// Like [`Self::reopened`], for a pass that reads all of it several times.
    pub fn downloaded(&self) -> Result<Self> {
        let file = self.reopened();
        if !self.is_remote() || self.len > MAX_DOWNLOAD {
            return Ok(file);
        }
        Ok(self.with_backing(Backing::Memory(file.read(0..self.len)?.into_owned().into())))
    }

    fn with_backing(&self, backing: Backing) -> Self {
        Self { path: self.path.clone(), len: self.len, role: self.role, backing, identity: self.identity }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.backing, Backing::Remote(_))
    }

    pub fn avoids_mapping(&self) -> bool {
        matches!(self.backing, Backing::Read(_))
    }

    /// Lists a range to be fetched, if this is an object. One that lies outside it is left for the read to refuse.
    pub fn want(&self, range: Range<u64>, wanted: &mut RangeRequests) {
        if let Backing::Remote(object) = &self.backing
            && range.end <= self.len
        {
            wanted.add(object, range);
        }
    }

    /// Drops a range from the block cache, if this is an object.
    pub fn evict(&self, range: Range<u64>) {
        if let Backing::Remote(object) = &self.backing {
            object.evict(range);
        }
    }

    /// Returns a range if it is in memory, or in a mapping that was looked at a moment ago.
    #[inline]
    pub fn at_hand(&self, range: Range<u64>) -> Option<&[u8]> {
        let whole = match &self.backing {
            Backing::Memory(bytes) => bytes,
            Backing::Mapped(_, slot) => slot.get().filter(|mapping| !mapping.is_due_a_look())?.bytes(),
            Backing::Read(_) | Backing::Remote(_) => return None,
        };
        whole.get(range.start as usize..range.end as usize)
    }

    /// Returns whether the file has a new time since the last look. It fails if its mapping can no longer be read.
    pub fn was_touched(&self) -> Result<bool> {
        let Backing::Mapped(path, slot) = &self.backing else { return Ok(false) };
        match slot.get().map_or(Change::None, |mapping| mapping.look()) {
            Change::Overwritten => {
                let text = format!("{} was overwritten while it was in use", path.display());
                let cure = "Open it again, and replace a file by renaming, as mv and rsync do";
                Err(Error::mismatch(Reason::Changed, text).about(path).with_cure(cure))
            }
            change => Ok(change == Change::Touched),
        }
    }

    /// Reads a range, which must lie within it. [`Self::was_touched`] must have passed just before.
    pub fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        let within = range.start as usize..range.end as usize;
        match &self.backing {
            Backing::Memory(bytes) => Ok(bytes[within].into()),
            Backing::Mapped(_, slot) if let Some(mapping) = slot.get() => Ok(mapping.bytes()[within].into()),
            Backing::Mapped(path, slot) if self.may_be_mapped() => {
                let mapping = Mapping::new(&self.open(path)?, path)?;
                // It may have been cut since it was opened.
                self.check_size(mapping.bytes().len() as u64)?;
                if slot.set(mapping.into()).is_ok() {
                    MAPPED_BULK.fetch_add(self.bulk_bytes(), Relaxed);
                }
                self.read(range)
            }
            Backing::Mapped(path, _) | Backing::Read(path) => {
                let file = self.open(path)?;
                let mut bytes = memory::zeroed(within.len())?;
                file.read_exact_at(&mut bytes, range.start).io_context("read", path)?;
                Ok(bytes.into())
            }
            Backing::Remote(object) => Ok(object.read(range).io_context("read", &self.path)?.into()),
        }
    }

    fn bulk_bytes(&self) -> u64 {
        if self.role == FileRole::Bulk { self.len } else { 0 }
    }

    fn may_be_mapped(&self) -> bool {
        let has_room = MAPPED_BULK.load(Relaxed).saturating_add(self.len) <= MAX_MAPPED_BULK;
        Mapping::count() < MAX_MAPPINGS && (has_room || self.role == FileRole::Lookups)
    }

    /// Opens the file, and fails unless it is still the one that it should be.
    fn open(&self, path: &Path) -> Result<File> {
        let file = File::open(path).io_context("open", path)?;
        let found = file.metadata().io_context("open", path)?;
        if self.identity.is_some_and(|identity| identity.is_replaced_by(FileIdentity::of(&found))) {
            return Err(replaced_file(path));
        }
        self.check_size(found.len()).map(|()| file)
    }

    fn check_size(&self, found: u64) -> Result<()> {
        if found == self.len { Ok(()) } else { Err(wrong_size(&self.path, found, self.len)) }
    }
}

impl Drop for RawFile {
    fn drop(&mut self) {
        if matches!(&self.backing, Backing::Mapped(_, slot) if slot.get().is_some()) {
            MAPPED_BULK.fetch_sub(self.bulk_bytes(), Relaxed);
        }
    }
}

pub(super) fn wrong_size(path: &Location, found: u64, expected: u64) -> Error {
    Error::damaged(path, format!("it has {found} bytes instead of {expected}"))
}
