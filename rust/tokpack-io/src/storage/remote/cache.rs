//! Blocks of remote stores on local disk, shared by all processes with no locks.
//!
//! There is a fixed number of slots, a file each, which bounds the size. A block may lie in one of two, and replaces the
//! older by a rename. Its key stands for its object's contents, so a block never goes stale. A slot has the block, its
//! checksums and its key.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::Url;
use crate::checksums::{self, BlockSums};
use crate::storage::{Location, write_cache_file};

pub(super) const BLOCK_BYTES: u64 = 256 << 10;
const KEY_BYTES: u64 = 16;

static IN_USE: Mutex<Vec<Weak<BlockCache>>> = Mutex::new(Vec::new());

/// The default has no slots, and keeps nothing.
#[derive(Default)]
pub struct BlockCache {
    folder: PathBuf,
    slots: u64,
    /// A block that was written later than this is probably still wanted.
    opened: Option<SystemTime>,
    /// The hashes of the objects that are read through it, and the blocks that they have in all.
    objects: Mutex<HashSet<u64>>,
    blocks_wanted: AtomicU64,
    is_unwritable: AtomicBool,
}

/// One block of an object.
pub(super) struct Block {
    pub key: u128,
    pub range: Range<u64>,
}

impl Block {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl BlockCache {
    /// All stores that this process has open with one folder and size get one cache, as they must fit in it together.
    pub fn shared(folder: PathBuf, bytes: u64) -> Arc<Self> {
        let slots = (bytes / (BLOCK_BYTES + checksums::size(BLOCK_BYTES) + KEY_BYTES)).max(1);
        let mut in_use = IN_USE.lock();
        in_use.retain(|cache| cache.strong_count() > 0);
        let is_the_same = |cache: &Arc<Self>| cache.folder == folder && cache.slots == slots;
        in_use.iter().filter_map(Weak::upgrade).find(is_the_same).unwrap_or_else(|| {
            let cache = Arc::new(Self { folder, slots, opened: Some(SystemTime::now()), ..Self::default() });
            in_use.push(Arc::downgrade(&cache));
            cache
        })
    }

    /// Counts an object among those that are read through it.
    pub(super) fn expect(&self, url: &Url, size: u64) {
        if self.objects.lock().insert(twox_hash::XxHash3_64::oneshot(url.as_ref().as_encoded_bytes())) {
            self.blocks_wanted.fetch_add(size.div_ceil(BLOCK_BYTES), Relaxed);
        }
    }

    pub(super) fn has_slots(&self) -> bool {
        self.slots > 0
    }

    pub(super) fn has_room_for_all(&self) -> bool {
        self.blocks_wanted.load(Relaxed) <= self.slots
    }

    fn slots_of(&self, block: &Block) -> impl Iterator<Item = PathBuf> {
        let hashes = [block.key as u64, (block.key >> 64) as u64];
        let numbers = hashes.into_iter().filter_map(|hash| hash.checked_rem(self.slots));
        numbers.map(|number| self.folder.join(format!("tokpack-block-{number}")))
    }

    /// Returns the slot that has this block, opened.
    fn find(&self, block: &Block) -> Option<(PathBuf, File)> {
        self.slots_of(block).find_map(|slot| {
            let file = File::open(&slot).ok()?;
            // The key comes last in the file, so a slot that was cut short has none.
            let mut key = [0; KEY_BYTES as usize];
            file.read_exact_at(&mut key, block.size() + checksums::size(block.size())).ok()?;
            (key == block.key.to_le_bytes()).then_some((slot, file))
        })
    }

    /// Returns some bytes of an object, if the block that has them is here. A damaged block is dropped.
    pub(super) fn read(&self, block: &Block, wanted: &Range<u64>) -> Option<Vec<u8>> {
        let (_, file) = self.find(block)?;
        let read = |range: Range<u64>, skipped: u64| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, skipped + range.start).ok().map(|()| bytes)
        };
        let wanted = wanted.start - block.range.start..wanted.end - block.range.start;
        let widened = checksums::whole_blocks(&wanted, block.size());
        let mut bytes = read(widened.clone(), 0)?;
        if !checksums::agree(&bytes, &read(checksums::range_of_sums(&widened), block.size())?) {
            self.evict(block);
            return None;
        }
        bytes.truncate((wanted.end - widened.start) as usize);
        bytes.drain(..(wanted.start - widened.start) as usize);
        Some(bytes)
    }

    /// Drops a block, if it is here.
    pub(super) fn evict(&self, block: &Block) {
        if let Some((slot, _)) = self.find(block) {
            let _ = std::fs::remove_file(slot);
        }
    }

    /// Where a block may go. Blocks that push each other out would be fetched again and again for a few bytes each, so
    /// only one that is needed whole takes the place of another that this cache has written.
    pub(super) fn slot_for(&self, block: &Block, is_needed_whole: bool) -> Option<PathBuf> {
        let with_age = |slot: PathBuf| (Location::from(slot.as_path()).modified(), slot);
        let (written, slot) = self.slots_of(block).map(with_age).min()?;
        let is_free = is_needed_whole || written < self.opened;
        (is_free && !self.is_unwritable.load(Relaxed)).then_some(slot)
    }

    /// Training goes on without new blocks if the disk is full or read-only.
    pub(super) fn write(&self, slot: &std::path::Path, block: &Block, bytes: &[u8]) {
        if write_cache_file(slot, &[bytes, &BlockSums::of(bytes), &block.key.to_le_bytes()]).is_err() {
            self.is_unwritable.store(true, Relaxed);
        }
    }
}
