//! One file of a store in a bucket. Its bytes come from the cache, as whole blocks for the cache, or just as needed.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::Url;
use super::cache::{BLOCK_BYTES, Block, BlockCache};
use super::client::Connection;
use super::network::PendingBytes;
use super::ranges::{Expected, cut_at, fetch};

const LARGEST_REQUEST: u64 = 4 << 20;
/// For one long range.
const REQUESTS_AT_ONCE: usize = 16;
/// After this many reads that each went on from an earlier one, the next ones likely will too.
const READS_IN_ORDER: u64 = 4;
/// A shorter read may be fetched alone, and later again with its block. This bounds what is fetched twice.
const SMALL_READ: u64 = BLOCK_BYTES / 16;

pub struct CachedObject {
    url: Url,
    expected: Expected,
    cache: Arc<BlockCache>,
    /// Whether it has tokens or masks. The other files are small, and each of their blocks serves many documents.
    is_bulk: bool,
    recent: Mutex<RecentReads>,
}

#[derive(Default)]
struct RecentReads {
    /// Four, since a shard's checksums are read in that many places by turns.
    ranges: [Range<u64>; 4],
    in_order: u64,
    /// The numbers of the blocks in which a small read was fetched alone.
    touched_blocks: HashSet<u64>,
}

impl RecentReads {
    /// Returns whether the reads, with this one, go through the object in order.
    fn note(&mut self, range: &Range<u64>) -> bool {
        let follows = self.ranges.iter().any(|earlier| earlier.start <= range.start && range.start <= earlier.end);
        self.in_order = if follows { self.in_order + 1 } else { 0 };
        self.ranges.rotate_right(1);
        self.ranges[0] = range.clone();
        self.in_order >= READS_IN_ORDER
    }
}

/// What is done about a range that is not at hand.
#[derive(Clone, Copy, PartialEq)]
enum CachePolicy {
    /// Just the range is fetched.
    Nothing,
    /// Its blocks are fetched and kept, if there is room for them.
    IfThereIsRoom,
    /// They push others out, since the next reads will need the rest of them.
    Always,
}

impl CachedObject {
    pub fn new(url: Url, expected: Expected, cache: Arc<BlockCache>, is_bulk: bool) -> Self {
        // Nothing would show that such an object has changed.
        let cache = if expected.version == Some(super::NO_VERSION) { Arc::default() } else { cache };
        cache.expect(&url, expected.size);
        Self { url, expected, cache, is_bulk, recent: Mutex::default() }
    }

    /// Reads a range within the object, from what this thread has read ahead if it is there.
    pub fn read(self: &Arc<Self>, range: Range<u64>) -> io::Result<Vec<u8>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        super::prefetch::held_bytes(self, &range).map_or_else(|| self.start(range, &mut None)?.wait(), Ok)
    }

    /// Returns the same object, to be read from its server alone.
    pub fn uncached(&self) -> Self {
        Self::new(self.url.clone(), self.expected, Arc::default(), self.is_bulk)
    }

    /// Drops the cached blocks that hold some of a range.
    pub fn evict(&self, range: Range<u64>) {
        cut_at(range, BLOCK_BYTES).for_each(|part| self.cache.evict(&self.block_at(part.start)));
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Starts to get a range. `connection` is this object's, and is made when it is first needed.
    pub(super) fn start(
        self: &Arc<Self>,
        range: Range<u64>,
        connection: &mut Option<Arc<Connection>>,
    ) -> io::Result<PendingBytes> {
        let mut keeping = if self.cache.has_slots() { self.cache_policy_for(&range) } else { CachePolicy::Nothing };
        if keeping != CachePolicy::Nothing
            && let Some(bytes) = self.cached(&range)
        {
            return Ok(PendingBytes::Ready(bytes));
        }
        // A sample of documents, or a short run, never comes back to most blocks.
        if keeping == CachePolicy::IfThereIsRoom && self.note_first_small_read(&range) {
            keeping = CachePolicy::Nothing;
        }
        let connection = match connection {
            Some(connection) => connection.clone(),
            none => none.insert(Connection::of(&self.url)?.into()).clone(),
        };
        let object = self.clone();
        Ok(PendingBytes::InFlight(
            connection.network.download(async move { object.load(&connection, range, keeping).await }),
        ))
    }

    fn cache_policy_for(&self, range: &Range<u64>) -> CachePolicy {
        // It is only a hint, and in a forked process the lock may never be released.
        let is_in_order = self.recent.try_lock().is_some_and(|mut recent| recent.note(range));
        if is_in_order && range.end - range.start < BLOCK_BYTES {
            CachePolicy::Always
        } else if !self.is_bulk || self.cache.has_room_for_all() {
            CachePolicy::IfThereIsRoom
        } else {
            CachePolicy::Nothing
        }
    }

    /// Returns whether this is the first small read in its block of tokens or masks, and remembers it.
    fn note_first_small_read(&self, range: &Range<u64>) -> bool {
        let is_small = self.is_bulk && range.end - range.start < SMALL_READ;
        let block = range.start / BLOCK_BYTES;
        is_small && self.recent.try_lock().is_some_and(|mut recent| recent.touched_blocks.insert(block))
    }

    fn block_at(&self, offset: u64) -> Block {
        let start = offset / BLOCK_BYTES * BLOCK_BYTES;
        let name = twox_hash::XxHash3_128::oneshot_with_seed(start, self.url.as_ref().as_encoded_bytes());
        // Another tool's file may be replaced under its name.
        let version = self.expected.version.map_or(0, |version| (version as u128) << 64 | self.expected.size as u128);
        Block { key: name ^ version, range: start..self.expected.size.min(start + BLOCK_BYTES) }
    }

    fn cached(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        let mut parts =
            cut_at(range.clone(), BLOCK_BYTES).map(|part| self.cache.read(&self.block_at(part.start), &part));
        parts.try_fold(Vec::new(), |bytes, part| Some(appended(bytes, part?)))
    }

    async fn load(&self, connection: &Connection, range: Range<u64>, keeping: CachePolicy) -> io::Result<Vec<u8>> {
        let step = if keeping == CachePolicy::Nothing { LARGEST_REQUEST } else { BLOCK_BYTES };
        let parts = stream::iter(cut_at(range, step)).map(|part| self.load_part(connection, part, keeping));
        parts.buffered(REQUESTS_AT_ONCE).try_fold(Vec::new(), async |bytes, part| Ok(appended(bytes, part))).await
    }

    async fn load_part(&self, connection: &Connection, part: Range<u64>, keeping: CachePolicy) -> io::Result<Vec<u8>> {
        if keeping != CachePolicy::Nothing {
            let block = self.block_at(part.start);
            let _turn = connection.network.turn_at_block(block.key).await;
            if let Some(bytes) = self.cache.read(&block, &part) {
                return Ok(bytes);
            }
            if let Some(slot) = self.cache.slot_for(&block, keeping == CachePolicy::Always) {
                let bytes = fetch(connection, block.range.clone(), self.expected).await?;
                self.cache.write(&slot, &block, &bytes);
                let within = |offset: u64| (offset - block.range.start) as usize;
                return Ok(bytes[within(part.start)..within(part.end)].into());
            }
        }
        fetch(connection, part, self.expected).await
    }
}

fn appended(mut bytes: Vec<u8>, part: Vec<u8>) -> Vec<u8> {
    if bytes.is_empty() {
        return part;
    }
    bytes.extend_from_slice(&part);
    bytes
}
