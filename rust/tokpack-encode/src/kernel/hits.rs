//! The loop that nearly all pieces pass through and no other: it copies the ids of those that are first in their bucket.

use std::hint::{assert_unchecked, cold_path};

use super::cache::{Buckets, Key, KeyKind, bucket_of};
use super::table::prefetch;
use super::vectors::{Vectors, Work};

/// How many pieces before its use a bucket is asked for.
const LOOK_AHEAD: usize = 128;
/// The loop takes this many pieces in each turn.
const UNROLLED: usize = 4;

/// A piece that is not first in its bucket, or has too many bytes or ids to be there.
#[derive(Clone, Copy, Default)]
pub(super) struct Gap {
    pub piece: u32,
    /// How many ids the hits before it have.
    pub place: u32,
}

/// The buffers keep their lengths, so that the loop needs no call to grow them.
pub(super) struct Hits {
    /// The key and hash of piece `i` wait in place `i % LOOK_AHEAD`.
    waiting: [(Key, u32); LOOK_AHEAD],
    /// For each piece, by how many bytes it is shorter than 16.
    shortfalls: Vec<u32>,
    ids: Vec<u32>,
    id_count: usize,
    gaps: Vec<Gap>,
    gap_count: usize,
}

impl Default for Hits {
    fn default() -> Self {
        Self {
            waiting: [Default::default(); _],
            shortfalls: Vec::new(),
            ids: Vec::new(),
            id_count: 0,
            gaps: Vec::new(),
            gap_count: 0,
        }
    }
}

impl Hits {
    pub const SPARE_IDS: usize = 32;

    /// The ids of all pieces but the gaps, followed by at least `SPARE_IDS` of junk.
    pub fn padded_ids(&self) -> &[u32] {
        &self.ids
    }

    pub fn id_count(&self) -> usize {
        self.id_count
    }

    pub fn gaps(&self) -> &[Gap] {
        &self.gaps[..self.gap_count]
    }

    /// Piece `i` is `text[bounds[i]..bounds[i + 1]]`, and 16 bytes of padding follow the last.
    #[inline(always)]
    pub fn find(&mut self, vectors: impl Vectors, buckets: &Buckets, text: &[u8], bounds: &[u32], kind: KeyKind) {
        if self.gaps.len() < bounds.len() {
            self.gaps.resize(bounds.len(), Gap::default());
            self.shortfalls.resize(bounds.len(), 0);
            self.ids.resize(4 * bounds.len() + Self::SPARE_IDS, 0);
        }
        match kind {
            KeyKind::Piece => vectors.run(FindHits::<false> { hits: self, buckets, text, bounds }),
            KeyKind::Part => vectors.run(FindHits::<true> { hits: self, buckets, text, bounds }),
        }
    }
}

/// Alone in a function, the loop has all its values in registers.
struct FindHits<'a, const ARE_PARTS: bool> {
    hits: &'a mut Hits,
    buckets: &'a Buckets,
    text: &'a [u8],
    bounds: &'a [u32],
}

impl<const ARE_PARTS: bool> Work for FindHits<'_, ARE_PARTS> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        let Self { hits, buckets, text, bounds } = self;
        let count = bounds.len() - 1;
        let starts = &bounds[..count];
        let shortfalls = &mut hits.shortfalls[..count];
        // In a loop of its own this is vectorized, and takes a quarter of the instructions out of the main one.
        let mut last_start = 0;
        for ((shortfall, &start), &end) in shortfalls.iter_mut().zip(starts).zip(&bounds[1..]) {
            *shortfall = 16 - end.wrapping_sub(start).min(16);
            last_start = last_start.max(start);
        }
        assert!(last_start as usize + 16 <= text.len() && hits.ids.len() >= 4 * count);

        let mut cursor = Cursor {
            vectors,
            kind: if ARE_PARTS { KeyKind::Part } else { KeyKind::Piece },
            buckets,
            text,
            ids: &mut hits.ids,
            id_count: 0,
            gaps: &mut hits.gaps,
            gap_count: 0,
        };
        let ahead = count.min(LOOK_AHEAD);
        for piece in 0..ahead {
            hits.waiting[piece] = cursor.ask(starts[piece], shortfalls[piece]);
        }
        let start_groups = starts[ahead..].as_chunks::<UNROLLED>().0.chunks(LOOK_AHEAD / UNROLLED);
        let shortfall_groups = shortfalls[ahead..].as_chunks::<UNROLLED>().0.chunks(LOOK_AHEAD / UNROLLED);
        let mut taken = 0;
        for (starts, shortfalls) in start_groups.zip(shortfall_groups) {
            let places = hits.waiting.as_chunks_mut::<UNROLLED>().0;
            for ((places, starts), shortfalls) in places.iter_mut().zip(starts).zip(shortfalls) {
                for index in 0..UNROLLED {
                    cursor.take(taken + index, places[index]);
                    places[index] = cursor.ask(starts[index], shortfalls[index]);
                }
                taken += UNROLLED;
            }
        }
        for piece in ahead + taken..count {
            cursor.take(taken, hits.waiting[taken % LOOK_AHEAD]);
            hits.waiting[taken % LOOK_AHEAD] = cursor.ask(starts[piece], shortfalls[piece]);
            taken += 1;
        }
        for piece in taken..count {
            cursor.take(piece, hits.waiting[piece % LOOK_AHEAD]);
        }
        (hits.id_count, hits.gap_count) = (cursor.id_count, cursor.gap_count);
    }
}

struct Cursor<'a, V> {
    vectors: V,
    kind: KeyKind,
    buckets: &'a Buckets,
    text: &'a [u8],
    /// It has room for four ids of every piece.
    ids: &'a mut [u32],
    id_count: usize,
    gaps: &'a mut [Gap],
    gap_count: usize,
}

#[allow(unsafe_code)]
impl<V: Vectors> Cursor<'_, V> {
    /// Asks for the bucket of one of the pieces, and returns its key and hash.
    #[inline(always)]
    fn ask(&self, start: u32, shortfall: u32) -> (Key, u32) {
        // SAFETY: `run` has checked that 16 bytes follow every start, and has made each shortfall at most 16.
        let bytes = unsafe {
            assert_unchecked(shortfall <= 16);
            &*self.text.as_ptr().add(start as usize).cast::<[u8; 16]>()
        };
        let key = Key::new(self.vectors, bytes, 16 - shortfall as usize, self.kind);
        let hash = key.hash(self.vectors);
        prefetch(&self.buckets[bucket_of(hash)]);
        (key, hash)
    }

    /// Copies a piece's ids, or notes a gap. Call it once for each piece.
    #[inline(always)]
    fn take(&mut self, piece: usize, (key, hash): (Key, u32)) {
        let entry = &self.buckets[bucket_of(hash)][0];
        if entry.has_key(self.vectors, key) {
            let (four, count) = entry.inline_ids(self.vectors);
            // SAFETY: `ids` has room for four of each piece, and each piece before this one has counted at most four.
            unsafe { self.ids.as_mut_ptr().add(self.id_count).cast::<[u32; 4]>().write(four) };
            self.id_count += count;
        } else {
            cold_path();
            self.gaps[self.gap_count] = Gap { piece: piece as u32, place: self.id_count as u32 };
            self.gap_count += 1;
        }
    }
}
