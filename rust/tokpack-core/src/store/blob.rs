//! Bytes in memory, or in a file that is opened on first use and never kept open.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use crate::error::Doing;
use crate::storage::Location;
use crate::storage::remote::{BlockCache, Url};
use crate::{Error, Result, memory};

/// A quarter of what Linux allows a process by default. Further files are served by plain reads.
const MAX_MAPPINGS: usize = 16_384;
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

pub struct Blob {
    path: Location,
    len: u64,
    backing: Backing,
}

enum Backing {
    Memory(Vec<u8>),
    Mapped(PathBuf, OnceLock<Mmap>),
    Read(PathBuf),
    Remote(Url, Arc<BlockCache>),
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

    /// Runs `read`, which goes through documents in order. Without a cache, each would cost several requests.
    pub(crate) fn for_one_pass<T>(root: &Location, read: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        const CACHE_BYTES: u64 = 256 << 20;
        if root.on_disk().is_some() {
            return read(&Self::on_disk(true));
        }
        let folder = tempfile::tempdir().doing("write in", std::env::temp_dir())?;
        read(&Self { mmap: false, cache: BlockCache::new(folder.path().into(), CACHE_BYTES).into() })
    }
}

impl Blob {
    pub fn memory(bytes: Vec<u8>) -> Self {
        Self { path: Location::parse("<memory>"), len: bytes.len() as u64, backing: Backing::Memory(bytes) }
    }

    /// A file that must be `len` bytes long.
    pub fn expected(path: Location, len: u64, access: &Access) -> Self {
        let backing = match path.clone() {
            Location::Disk(file) if access.mmap => Backing::Mapped(file, OnceLock::new()),
            Location::Disk(file) => Backing::Read(file),
            Location::Remote(url) => Backing::Remote(url, access.cache.clone()),
        };
        Self { path, len, backing }
    }

    /// A file on disk, with the size that it has now.
    pub fn found(path: &Path, mmap: bool) -> Result<Self> {
        Ok(Self::expected(path.into(), path.metadata().doing("open", path)?.len(), &Access::on_disk(mmap)))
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
            None => self.open_and_read(range),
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
            Backing::Mapped(path, slot) if MAPPINGS.load(Ordering::Relaxed) < MAX_MAPPINGS => {
                let map = map_file(&File::open(path).doing("open", path)?, path)?;
                self.check_size(map.len() as u64)?;
                if slot.set(map).is_ok() {
                    MAPPINGS.fetch_add(1, Ordering::Relaxed);
                }
                self.read(range)
            }
            Backing::Mapped(path, _) | Backing::Read(path) => {
                let file = File::open(path).doing("open", path)?;
                self.check_size(file.metadata().doing("open", path)?.len())?;
                let mut bytes = memory::zeroed((range.end - range.start) as usize)?;
                file.read_exact_at(&mut bytes, range.start).doing("read", path)?;
                Ok(bytes.into())
            }
            Backing::Remote(url, cache) => {
                let mut bytes = memory::zeroed((range.end - range.start) as usize)?;
                cache.read(url, self.len, range.start, &mut bytes)?;
                Ok(bytes.into())
            }
        }
    }

    fn check_size(&self, found: u64) -> Result<()> {
        if found != self.len {
            return Err(Error::damaged(&self.path, format!("it has {found} bytes instead of {}", self.len)));
        }
        Ok(())
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if matches!(&self.backing, Backing::Mapped(_, slot) if slot.get().is_some()) {
            MAPPINGS.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

#[allow(unsafe_code)]
pub fn map_file(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: tokpack replaces files by renaming and never writes into one that is published. The bytes are
    // only ever taken as integers, for which any value is valid, and every index made from them is checked.
    unsafe { Mmap::map(file) }.doing("map", path)
}
