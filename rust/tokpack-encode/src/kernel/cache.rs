//! One thread's memory of pieces and their ids. Its size is fixed; what does not fit is forgotten.

use std::hash::BuildHasher;
use std::hint::select_unpredictable;

use bytemuck::{Pod, Zeroable, cast};
use foldhash::fast::FixedState;

use super::table::{Table, prefetch};
use super::vectors::{Vectors, Wide};

/// The longest piece whose bytes fit in a [`Key`].
pub(super) const SHORT_BYTES: usize = 15;
/// Longer pieces hardly ever repeat.
const LONG_BYTES: usize = 256;
/// Nor do longer pieces outside ASCII, which are whole phrases. Their parts do.
const PHRASE_BYTES: usize = 32;
const BUCKET_BITS: u32 = 17;
const LONG_SLOT_BITS: u32 = 18;
const ARENA_WORDS: usize = 2 << 20;

/// A part of a piece may have other ids than an equal whole piece, so the two are kept apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyKind {
    Piece,
    Part,
}

/// Where the cache would have some bytes.
#[derive(Clone, Copy)]
pub(super) enum Address {
    /// The key and its hash.
    Short(Key, u32),
    /// A hash of the bytes.
    Long(u64),
    /// They are not worth keeping.
    Nowhere,
}

impl Address {
    /// Whether the piece with this address is ASCII. A key says so with no loop to mispredict.
    #[inline(always)]
    pub fn is_ascii(self, piece: &[u8]) -> bool {
        match self {
            Self::Short(Key([low, high]), _) => {
                let top_bits = (low & 0x8080_8080_8080_8080).count_ones() + (high & 0x8080_8080_8080_8080).count_ones();
                top_bits as usize == piece.len()
            }
            _ => piece.is_ascii(),
        }
    }

    #[inline(always)]
    pub fn hash(self) -> Option<u32> {
        match self {
            Self::Short(_, hash) => Some(hash),
            Self::Long(hash) => Some(hash as u32),
            Self::Nowhere => None,
        }
    }
}

/// A short piece: its bytes inverted, then zeros, and flags in the last byte.
///
/// UTF-8 has no byte above 0xF4. So the zeros show the length, and the sixteenth byte of a longer piece is never
/// taken for flags: its key is one that is never stored.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(16))]
pub(super) struct Key(Wide);

const PART: u64 = 1 << 56;
/// Marks an entry whose ids are in the arena, so that the fast path's one comparison fails on it.
const SPILLED: u64 = 2 << 56;

/// The 16 bytes from `16 - len` on are a mask for the first `len`.
#[repr(align(32))]
struct Masks([[u8; 16]; 2]);
static MASKS: Masks = Masks([[0xFF; 16], [0; 16]]);

impl Key {
    /// The key of the first `len` of these bytes.
    #[inline(always)]
    pub fn new(vectors: impl Vectors, bytes: &[u8; 16], len: usize, kind: KeyKind) -> Self {
        let mask: [u8; 16] = *MASKS.0.as_flattened()[16_usize.saturating_sub(len)..].first_chunk().expect("it has 32");
        let [low, high] = vectors.and_not(cast(mask), cast(*bytes));
        Self([low, if kind == KeyKind::Part { high ^ PART } else { high }])
    }

    #[inline(always)]
    pub fn hash(self, vectors: impl Vectors) -> u32 {
        vectors.hash(self.0)
    }

    #[inline(always)]
    fn spilled(self) -> Self {
        Self([self.0[0], self.0[1] | SPILLED])
    }
}

/// The bucket of a key with this hash. Its bits are those of the bucket's offset in bytes, which spares a shift.
#[inline(always)]
pub(super) fn bucket_of(hash: u32) -> usize {
    hash as usize / size_of::<Bucket>() % (1 << BUCKET_BITS)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    key: Key,
    /// Up to four ids with their count in the last byte, or a start and a count in the arena.
    ids: [u32; 4],
}

impl Entry {
    /// A piece's own key is that of an entry with its ids inline.
    #[inline(always)]
    pub fn has_key(&self, vectors: impl Vectors, key: Key) -> bool {
        vectors.equal(self.key.0, key.0)
    }

    #[inline(always)]
    fn is_for(&self, vectors: impl Vectors, key: Key) -> bool {
        self.has_key(vectors, key) | self.has_key(vectors, key.spilled())
    }

    /// Four ids, and how many of them count, which is at most four.
    #[inline(always)]
    pub fn inline_ids(&self, vectors: impl Vectors) -> ([u32; 4], usize) {
        let count = bytemuck::bytes_of(&self.ids)[15];
        (cast(vectors.and_not(cast(self.ids), cast([0, 0, 0, 0xFF00_0000_u32]))), count.into())
    }

    fn is_spilled(&self) -> bool {
        self.key == self.key.spilled()
    }
}

/// Whether the cache has a short piece, and where its ids are.
pub(super) struct Presence {
    pub is_inline: bool,
    pub is_spilled: bool,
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
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            buckets: Table::zeroed(1 << BUCKET_BITS),
            long_slots: Table::zeroed(1 << LONG_SLOT_BITS),
            arena: Table::zeroed(ARENA_WORDS),
            arena_used: 1,
        }
    }
}

impl Cache {
    #[inline(always)]
    pub fn buckets(&self) -> &Buckets {
        self.buckets.first_chunk().expect("the table has that size")
    }

    /// Looks in both entries of a bucket, with no branch, and makes the piece's the first. It appends the piece's ids
    /// if they are inline, and else junk. If they are spilled, it asks for their memory.
    #[inline(always)]
    pub fn get_inline(&mut self, vectors: impl Vectors, key: Key, hash: u32, ids: &mut Vec<u32>) -> Presence {
        let bucket = &mut self.buckets[bucket_of(hash)];
        let way = usize::from(bucket[1].is_for(vectors, key));
        let entry = bucket[way];
        *bucket = [entry, bucket[1 - way]];
        let (inline, count) = entry.inline_ids(vectors);
        append_first(ids, &inline, count);
        let is_spilled = entry.has_key(vectors, key.spilled());
        prefetch(&self.arena[select_unpredictable(is_spilled, entry.ids[0] as usize, 0)]);
        Presence { is_inline: entry.has_key(vectors, key), is_spilled }
    }

    /// Appends the ids of a piece that [`Self::get_inline`] has found spilled, with no `put` since.
    #[inline(always)]
    pub fn get_spilled(&self, vectors: impl Vectors, key: Key, hash: u32, ids: &mut Vec<u32>) {
        let bucket = &self.buckets[bucket_of(hash)];
        let [start, count, ..] = bucket[usize::from(bucket[1].is_for(vectors, key))].ids;
        let spilled: &[u32; 16] = self.arena[start as usize..].first_chunk().expect("the arena ends in slack");
        append_first(ids, spilled, count as usize);
    }

    /// Returns a long piece's address, and asks for the memory that [`Self::prefetch_record`] reads.
    #[inline(always)]
    pub fn prefetch_slot(&self, piece: &[u8], kind: KeyKind) -> Address {
        if piece.len() > LONG_BYTES || piece.len() > PHRASE_BYTES && kind == KeyKind::Piece && !piece.is_ascii() {
            return Address::Nowhere;
        }
        // The lowest bit is part of the tag, so one kind is never taken for the other.
        let hash = FixedState::default().hash_one(piece) & !1 | kind as u64;
        prefetch(&self.long_slots[long_slot(hash)]);
        Address::Long(hash)
    }

    /// Asks for the memory that [`Self::get_long`] reads.
    #[inline(always)]
    pub fn prefetch_record(&self, address: Address) {
        if let Address::Long(hash) = address {
            prefetch(&self.arena[self.long_slots[long_slot(hash)][1] as usize]);
        }
    }

    /// Keeps the first `count` of `ids` for a piece that the cache lacks. `ids` has four at least.
    #[inline(always)]
    pub fn put(&mut self, address: Address, piece: &[u8], ids: &[u32], count: usize) {
        match address {
            Address::Short(key, hash) => self.put_short(key, hash, ids, count),
            Address::Long(hash) => self.put_long(hash, piece, &ids[..count]),
            Address::Nowhere => {}
        }
    }

    #[inline(always)]
    fn put_short(&mut self, key: Key, hash: u32, ids: &[u32], count: usize) {
        let entry = if count <= 4 {
            Entry { key, ids: [ids[0], ids[1], ids[2], ids[3] & 0xFF_FFFF | (count as u32) << 24] }
        } else {
            let start = self.allocate(count);
            self.arena[start..][..count].copy_from_slice(&ids[..count]);
            Entry { key: key.spilled(), ids: [start as u32, count as u32, 0, 0] }
        };
        let bucket = &mut self.buckets[bucket_of(hash)];
        *bucket = [entry, bucket[0]];
    }

    /// Appends the ids of a long piece, if it is known.
    #[inline(always)]
    pub fn get_long(&self, address: Address, piece: &[u8], ids: &mut Vec<u32>) -> bool {
        let Address::Long(hash) = address else { return false };
        let [tag, start] = self.long_slots[long_slot(hash)];
        if tag != hash as u32 {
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

    fn put_long(&mut self, hash: u64, piece: &[u8], ids: &[u32]) {
        let words = piece.len().div_ceil(4);
        let start = self.allocate(2 + words + ids.len());
        let record = &mut self.arena[start..];
        record[..2].copy_from_slice(&[piece.len() as u32, ids.len() as u32]);
        bytemuck::cast_slice_mut(&mut record[2..])[..piece.len()].copy_from_slice(piece);
        record[2 + words..][..ids.len()].copy_from_slice(ids);
        self.long_slots[long_slot(hash)] = [hash as u32, start as u32];
    }

    /// Word 0 stays zero, so that an unused long slot points to a record that matches nothing.
    fn allocate(&mut self, words: usize) -> usize {
        if self.arena_used + words + 16 > ARENA_WORDS {
            self.long_slots.fill([0; 2]);
            for entry in self.buckets.as_flattened_mut().iter_mut().filter(|entry| entry.is_spilled()) {
                entry.key = Key::default();
            }
            self.arena_used = 1;
        }
        self.arena_used += words;
        self.arena_used - words
    }
}

#[inline(always)]
fn long_slot(hash: u64) -> usize {
    (hash >> (64 - LONG_SLOT_BITS)) as usize
}

/// Copying a fixed amount and cutting back is quicker than a copy of varying length.
#[inline(always)]
fn append_first<const N: usize>(ids: &mut Vec<u32>, source: &[u32; N], count: usize) {
    let len = ids.len();
    ids.extend_from_slice(source);
    ids.truncate(len + count);
}
