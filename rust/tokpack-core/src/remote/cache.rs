//! Blocks of a remote store on local disk, shared by all processes with no locks.
//!
//! There is a fixed number of slots, a file each, which bounds the size. A block may lie in one of two, and replaces the
//! older by a rename. A store's files are named by their contents, so a block never goes stale.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::error::Doing;
use crate::{Result, files};

const BLOCK_BYTES: u64 = 256 << 10;

pub struct BlockCache {
    folder: PathBuf,
    slots: u64,
}

impl BlockCache {
    pub fn new(folder: PathBuf, bytes: u64) -> Self {
        Self { folder, slots: (bytes / (BLOCK_BYTES + 16)).max(1) }
    }

    /// Fills `out` from byte `start` on, of an object that must have `size` bytes.
    pub fn read(&self, url: &Path, size: u64, mut start: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let block = start / BLOCK_BYTES * BLOCK_BYTES..size.min((start / BLOCK_BYTES + 1) * BLOCK_BYTES);
            let part = out.split_off_mut(..out.len().min((block.end - start) as usize)).unwrap_or_default();
            self.read_within(url, size, block.clone(), start - block.start, part)?;
            start = block.end;
        }
        Ok(())
    }

    fn read_within(&self, url: &Path, size: u64, block: Range<u64>, offset: u64, out: &mut [u8]) -> Result<()> {
        let key = xxhash_rust::xxh3::xxh3_128_with_seed(url.as_os_str().as_encoded_bytes(), block.start);
        let slots = [key as u64, (key >> 64) as u64]
            .map(|hash| self.folder.join(format!("tokpack-block-{}", hash % self.slots)));
        // The key comes last in the file, so a slot that was cut short has none.
        let mut is_hit = |slot: &PathBuf| {
            let (file, mut found) = (File::open(slot).ok()?, [0; 16]);
            file.read_exact_at(&mut found, block.end - block.start).ok().filter(|()| found == key.to_le_bytes())?;
            file.read_exact_at(out, offset).ok()
        };
        if slots.iter().any(|slot| is_hit(slot).is_some()) {
            return Ok(());
        }
        let bytes = super::read_range(url, block, size, None).doing("read", url)?;
        out.copy_from_slice(&bytes[offset as usize..][..out.len()]);
        // Training goes on without the cache if its disk is full or read-only.
        let older = slots.iter().min_by_key(|slot| files::modified(slot)).unwrap_or(&slots[0]);
        let _ = self.keep(&bytes, key, older);
        Ok(())
    }

    fn keep(&self, block: &[u8], key: u128, slot: &Path) -> std::io::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        let mut draft = tempfile::Builder::new().prefix(".draft-").tempfile_in(&self.folder)?;
        draft.write_all(block)?;
        draft.write_all(&key.to_le_bytes())?;
        Ok(draft.persist(slot).map(drop)?)
    }
}
