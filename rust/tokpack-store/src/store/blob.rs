//! Bytes in memory, or in a file that is opened on first use and never kept open.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;
use tokpack_io::remote::{self, BlockCache, CachedObject, Expected, RangeRequests};
use tokpack_io::{Error, IoContext, Location, Reason, Result, memory};

use super::replaced::{FileIdentity, diagnose_replacement, replaced_file};

/// A quarter of what Linux allows a process by default. Further files are served by plain reads.
const MAX_MAPPINGS: usize = 16_384;
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
/// The same for further tokens and masks. Page tables are private memory, and grow to a 512th of what is mapped.
const MAX_MAPPED_BULK: u64 = 64 << 30;
static MAPPED_BULK: AtomicU64 = AtomicU64::new(0);

pub struct Blob {
    path: Location,
    len: u64,
    backing: Backing,
    holding: FileRole,
    /// For a file on disk whose name does not stand for its contents.
    identity: Option<FileIdentity>,
}

enum Backing {
    Memory(Vec<u8>),
    Mapped(PathBuf, OnceLock<Mmap>),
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

impl Blob {
    pub fn memory(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        let path = Location::parse("<memory>");
        Self { path, len, backing: Backing::Memory(bytes), holding: FileRole::Bulk, identity: None }
    }

    /// A file that must be `len` bytes long.
    pub fn expected(path: Location, len: u64, holding: FileRole, access: &Access) -> Self {
        Self::new(path, Expected { size: len, version: None }, holding, access)
    }

    /// A file as it is now.
    pub fn found(path: &Location, holding: FileRole, access: &Access) -> Result<Self> {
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
        let mut blob = Self::new(path.clone(), expected, holding, access);
        blob.identity = identity;
        Ok(blob)
    }

    fn new(path: Location, expected: Expected, holding: FileRole, access: &Access) -> Self {
        let backing = match path.clone() {
            Location::Disk(file) if access.mmap => Backing::Mapped(file, OnceLock::new()),
            Location::Disk(file) => Backing::Read(file),
            Location::Remote(url) => Backing::Remote(
                CachedObject::new(url, expected, access.cache.clone(), holding == FileRole::Bulk).into(),
            ),
        };
        Self { path, len: expected.size, backing, holding, identity: None }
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

    pub fn path(&self) -> &Location {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.len
    }

    /// All its bytes, if they are in memory or mapped already.
    #[inline]
    pub fn at_hand(&self) -> Option<&[u8]> {
        match &self.backing {
            Backing::Memory(bytes) => Some(bytes),
            Backing::Mapped(_, map) => map.get().map(|map| &map[..]),
            Backing::Read(_) | Backing::Remote(..) => None,
        }
    }

    #[inline]
    pub fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        match self.at_hand().and_then(|whole| whole.get(range.start as usize..range.end as usize)) {
            Some(bytes) => Ok(bytes.into()),
            None => self.open_and_read(range).map_err(diagnose_replacement),
        }
    }

    #[inline]
    pub fn array<const N: usize>(&self, at: u64) -> Result<[u8; N]> {
        Ok(bytemuck::pod_read_unaligned(&self.read(at..at.saturating_add(N as u64))?))
    }

    #[cold]
    fn open_and_read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::damaged(
                &self.path,
                format!("it has {} bytes, and bytes {range:?} are needed", self.len),
            ));
        }
        match &self.backing {
            Backing::Memory(bytes) => Ok(bytes[range.start as usize..range.end as usize].into()),
            Backing::Mapped(path, slot) if self.may_be_mapped() => {
                let map = map_file(&self.open(path)?, path)?;
                if slot.set(map).is_ok() {
                    MAPPINGS.fetch_add(1, Ordering::Relaxed);
                    MAPPED_BULK.fetch_add(self.bulk_bytes(), Ordering::Relaxed);
                }
                self.read(range)
            }
            Backing::Mapped(path, _) | Backing::Read(path) => {
                let file = self.open(path)?;
                let mut bytes = memory::zeroed((range.end - range.start) as usize)?;
                file.read_exact_at(&mut bytes, range.start).io_context("read", path)?;
                Ok(bytes.into())
            }
            Backing::Remote(object) => Ok(object.read(range).io_context("read", &self.path)?.into()),
        }
    }

    fn bulk_bytes(&self) -> u64 {
        if self.holding == FileRole::Bulk { self.len } else { 0 }
    }

    fn may_be_mapped(&self) -> bool {
        let has_room = MAPPED_BULK.load(Ordering::Relaxed).saturating_add(self.len) <= MAX_MAPPED_BULK;
        MAPPINGS.load(Ordering::Relaxed) < MAX_MAPPINGS && (has_room || self.holding == FileRole::Lookups)
    }

    /// Fails unless it is still the file that it should be.
    fn open(&self, path: &Path) -> Result<File> {
        let file = File::open(path).io_context("open", path)?;
        let found = file.metadata().io_context("open", path)?;
        if self.identity.is_some_and(|identity| identity.is_replaced_by(FileIdentity::of(&found))) {
            return Err(replaced_file(path));
        }
        if found.len() != self.len {
            return Err(Error::damaged(path, format!("it has {} bytes instead of {}", found.len(), self.len)));
        }
        Ok(file)
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if matches!(&self.backing, Backing::Mapped(_, slot) if slot.get().is_some()) {
            MAPPINGS.fetch_sub(1, Ordering::Relaxed);
            MAPPED_BULK.fetch_sub(self.bulk_bytes(), Ordering::Relaxed);
        }
    }
}

/// Up to `count` bytes from the start of a file or an object, or None if there is none.
pub fn first_bytes(path: &Location, count: u64) -> Result<Option<Vec<u8>>> {
    match Blob::found(path, FileRole::Bulk, &Access::default()) {
        Err(error) if error.reason() == Reason::NotFound => Ok(None),
        blob => blob.and_then(|blob| Ok(Some(blob.read(0..count.min(blob.size()))?.into_owned()))),
    }
}

#[allow(unsafe_code)]
pub fn map_file(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: tokpack replaces files by renaming and never writes into one that is published. The bytes are
    // only ever taken as integers, for which any value is valid, and every index made from them is checked.
    unsafe { Mmap::map(file) }.io_context("map", path)
}
