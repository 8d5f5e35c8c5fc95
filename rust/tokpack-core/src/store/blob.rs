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
use crate::remote::BlockCache;
use crate::{Error, Result};

/// A quarter of what Linux allows a process by default. Further files are served by plain reads.
const MOST_MAPPINGS: usize = 16_384;
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

pub struct Blob {
    path: PathBuf,
    len: u64,
    place: Place,
}

enum Place {
    Memory(Vec<u8>),
    Mapped(OnceLock<Mmap>),
    Read,
    Remote(Arc<BlockCache>),
}

/// How a store's files are read.
#[derive(Clone)]
pub enum Access {
    Map,
    Read,
    Remote(Arc<BlockCache>),
}

impl From<bool> for Access {
    fn from(mmap: bool) -> Self {
        if mmap { Self::Map } else { Self::Read }
    }
}

impl Blob {
    pub fn memory(bytes: Vec<u8>) -> Self {
        Self { path: "<memory>".into(), len: bytes.len() as u64, place: Place::Memory(bytes) }
    }

    /// A file that must be `len` bytes long.
    pub fn expected(path: PathBuf, len: u64, access: impl Into<Access>) -> Self {
        let place = match access.into() {
            Access::Map => Place::Mapped(OnceLock::new()),
            Access::Read => Place::Read,
            Access::Remote(cache) => Place::Remote(cache),
        };
        Self { path, len, place }
    }

    pub fn found(path: &Path, mmap: bool) -> Result<Self> {
        Ok(Self::expected(path.into(), path.metadata().doing("open", path)?.len(), mmap))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.len
    }

    #[inline]
    pub fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        let whole = match &self.place {
            Place::Memory(bytes) => Some(&bytes[..]),
            Place::Mapped(map) => map.get().map(|map| &map[..]),
            Place::Read | Place::Remote(_) => None,
        };
        match whole.and_then(|whole| whole.get(range.start as usize..range.end as usize)) {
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
        if let Place::Remote(cache) = &self.place {
            let mut bytes = crate::memory::zeroed((range.end - range.start) as usize)?;
            return cache.read(&self.path, self.len, range.start, &mut bytes).map(|()| bytes.into());
        }
        let file = File::open(&self.path).doing("open", &self.path)?;
        let check_size = |found: u64| match found == self.len {
            true => Ok(()),
            false => Err(Error::damaged(&self.path, format!("it has {found} bytes instead of {}", self.len))),
        };
        if let Place::Mapped(slot) = &self.place
            && MAPPINGS.load(Ordering::Relaxed) < MOST_MAPPINGS
        {
            let map = map_file(&file, &self.path)?;
            check_size(map.len() as u64)?;
            MAPPINGS.fetch_add(usize::from(slot.set(map).is_ok()), Ordering::Relaxed);
            return self.read(range);
        }
        check_size(file.metadata().doing("open", &self.path)?.len())?;
        let mut bytes = crate::memory::zeroed((range.end - range.start) as usize)?;
        file.read_exact_at(&mut bytes, range.start).doing("read", &self.path)?;
        Ok(bytes.into())
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if matches!(&self.place, Place::Mapped(slot) if slot.get().is_some()) {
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
