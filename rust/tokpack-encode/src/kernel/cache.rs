//! One thread's memory of pieces and their ids. Its size is fixed; what does not fit is forgotten.

use std::hash::BuildHasher;

use bytemuck::{Pod, Zeroable};

use super::table::{Table, prefetch};

/// The longest piece whose bytes fit in a [`Key`].
pub(super) const SHORT_BYTES: usize = 15;
/// Longer pieces hardly ever repeat.
const LONG_BYTES: usize = 256;
const BUCKET_BITS: u32 = 17;
const LONG_SLOT_BITS: u32 = 18;
const ARENA_WORDS: usize = 3 << 20;

/// A short piece: its bytes, zero-padded, with its length and two flags in the last byte.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Key([u64; 2]);

/// Marks an entry whose ids are in the arena, so that the fast path's one comparison fails on it.
const SPILLED: u64 = 1 << 63;
/// Marks a part of a piece, where its ids may differ from those of an equal whole piece.
const PART: u64 = 1 << 62;

/// For each length, the bits to keep and the bits to set. Every longer piece gets one key that is never stored.
static KEY_SHAPES: [(u128, u128); SHORT_BYTES + 2] = {
    let mut shapes = [(0, 16 << 120); _];
    let mut len = 0;
    while len <= SHORT_BYTES {
        shapes[len] = ((1 << (8 * len)) - 1, (len as u128) << 120);
        len += 1;
    }
    shapes
};

impl Key {
    /// The key of the first `len` of these bytes.
    #[inline(always)]
    pub fn new(bytes: &[u8; 16], len: usize) -> Self {
        let (keep, set) = KEY_SHAPES[len.min(SHORT_BYTES + 1)];
        let key = u128::from_le_bytes(*bytes) & keep | set;
        Self([key as u64, (key >> 64) as u64])
    }

    pub fn of_part(self) -> Self {
        Self([self.0[0], self.0[1] | PART])
    }

    fn spilled(self) -> Self {
        Self([self.0[0], self.0[1] | SPILLED])
    }

    #[inline(always)]
    pub fn bucket(self) -> usize {
        let mixed = (self.0[0] ^ self.0[1].wrapping_mul(0xD6E8_FEB8_6659_FD93).rotate_left(32))
            .wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (mixed >> (64 - BUCKET_BITS)) as usize
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub key: Key,
    /// Up to four ids with their count in the top byte, or a start and a count in the arena.
    ids: [u32; 4],
}

impl Entry {
    /// Four ids, and how many of them count.
    #[inline(always)]
    pub fn inline_ids(&self) -> ([u32; 4], usize) {
        let mask = [u32::MAX, u32::MAX, u32::MAX, 0xFF_FFFF];
        (std::array::from_fn(|lane| self.ids[lane] & mask[lane]), (self.ids[3] >> 24) as usize)
    }
}

/// One cache line, with the more recently used entry first.
pub(super) type Bucket = [Entry; 2];
pub(super) type Buckets = [Bucket; 1 << BUCKET_BITS];

pub(super) struct Cache {
    buckets: Table<Bucket>,
    /// For long pieces: part of the hash, and where the arena has `[length, count, bytes.., ids..]`.
    long_slots: Table<[u32; 2]>,
    arena: Table<u32>,
    arena_used: usize,
    hasher: foldhash::fast::FixedState,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            buckets: Table::zeroed(1 << BUCKET_BITS),
            long_slots: Table::zeroed(1 << LONG_SLOT_BITS),
            arena: Table::zeroed(ARENA_WORDS),
            arena_used: 1,
            hasher: Default::default(),
        }
    }
}

impl Cache {
    #[inline(always)]
    pub fn buckets(&self) -> &Buckets {
        self.buckets.first_chunk().expect("the table has that size")
    }

    /// Appends the ids of a short piece, if it is known.
    #[inline]
    pub fn get_short(&mut self, key: Key, ids: &mut Vec<u32>) -> bool {
        let bucket = &mut self.buckets[key.bucket()];
        if bucket[0].key.spilled() != key.spilled() {
            if bucket[1].key.spilled() != key.spilled() {
                return false;
            }
            bucket.swap(0, 1);
        }
        let entry = &bucket[0];
        if entry.key == key {
            let (inline, count) = entry.inline_ids();
            append_first(ids, &inline, count);
        } else {
            let spilled: &[u32; 16] =
                self.arena[entry.ids[0] as usize..].first_chunk().expect("the arena ends in slack");
            append_first(ids, spilled, entry.ids[1] as usize);
        }
        true
    }

    pub fn put_short(&mut self, key: Key, ids: &[u32]) {
        let mut entry = Entry { key, ids: [0; 4] };
        if ids.len() <= 4 {
            entry.ids[..ids.len()].copy_from_slice(ids);
            entry.ids[3] |= (ids.len() as u32) << 24;
        } else {
            let start = self.allocate(ids.len());
            self.arena[start..][..ids.len()].copy_from_slice(ids);
            entry = Entry { key: key.spilled(), ids: [start as u32, ids.len() as u32, 0, 0] };
        }
        let bucket = &mut self.buckets[key.bucket()];
        *bucket = [entry, bucket[0]];
    }

    #[inline]
    pub fn prefetch_long(&self, piece: &[u8]) {
        prefetch(&self.long_slots[self.long_slot(piece).0]);
    }

    /// Appends the ids of a long piece, if it is known.
    #[inline]
    pub fn get_long(&self, piece: &[u8], ids: &mut Vec<u32>) -> bool {
        let (slot, tag) = self.long_slot(piece);
        let [found, start] = self.long_slots[slot];
        if found != tag {
            return false;
        }
        let record = &self.arena[start as usize..];
        let words = piece.len().div_ceil(4);
        if record[0] as usize != piece.len() || bytemuck::cast_slice::<_, u8>(&record[2..])[..piece.len()] != *piece {
            return false;
        }
        ids.extend_from_slice(&record[2 + words..][..record[1] as usize]);
        true
    }

    pub fn put_long(&mut self, piece: &[u8], ids: &[u32]) {
        if piece.len() > LONG_BYTES {
            return;
        }
        let words = piece.len().div_ceil(4);
        let start = self.allocate(2 + words + ids.len());
        let record = &mut self.arena[start..];
        record[..2].copy_from_slice(&[piece.len() as u32, ids.len() as u32]);
        bytemuck::cast_slice_mut(&mut record[2..])[..piece.len()].copy_from_slice(piece);
        record[2 + words..][..ids.len()].copy_from_slice(ids);
        let (slot, tag) = self.long_slot(piece);
        self.long_slots[slot] = [tag, start as u32];
    }

    #[inline]
    fn long_slot(&self, piece: &[u8]) -> (usize, u32) {
        let hash = self.hasher.hash_one(piece);
        ((hash >> (64 - LONG_SLOT_BITS)) as usize, hash as u32)
    }

    /// Word 0 stays zero, so that an unused long slot points to a record that matches nothing.
    fn allocate(&mut self, words: usize) -> usize {
        if self.arena_used + words + 16 > ARENA_WORDS {
            self.long_slots.fill([0; 2]);
            for entry in self.buckets.as_flattened_mut().iter_mut().filter(|entry| entry.key == entry.key.spilled()) {
                entry.key = Key::default();
            }
            self.arena_used = 1;
        }
        self.arena_used += words;
        self.arena_used - words
    }
}

/// Copying a fixed amount and cutting back is quicker than a copy of varying length.
#[inline(always)]
fn append_first<const N: usize>(ids: &mut Vec<u32>, source: &[u32; N], count: usize) {
    let len = ids.len();
    ids.extend_from_slice(source);
    ids.truncate(len + count);
}
