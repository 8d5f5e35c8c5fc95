//! The loop that nearly all pieces pass through and no other: it copies the ids of those that are first in their bucket.

use std::hint::cold_path;

use super::cache::{Buckets, Key, Kind, bucket_of};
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
    ids: Vec<u32>,
    id_count: usize,
    gaps: Vec<Gap>,
    gap_count: usize,
}

impl Default for Hits {
    fn default() -> Self {
        Self { waiting: [Default::default(); _], ids: Vec::new(), id_count: 0, gaps: Vec::new(), gap_count: 0 }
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
    pub fn find(&mut self, vectors: impl Vectors, buckets: &Buckets, text: &[u8], bounds: &[u32], kind: Kind) {
        if self.gaps.len() < bounds.len() {
            self.gaps.resize(bounds.len(), Gap::default());
            self.ids.resize(4 * bounds.len() + Self::SPARE_IDS, 0);
        }
        match kind {
            Kind::Piece => vectors.run(FindHits::<false> { hits: self, buckets, text, bounds }),
            Kind::Part => vectors.run(FindHits::<true> { hits: self, buckets, text, bounds }),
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
        assert!(hits.ids.len() >= 4 * count);
        let mut cursor = Cursor {
            vectors,
            kind: if ARE_PARTS { Kind::Part } else { Kind::Piece },
            buckets,
            text,
            last_start: text.len().checked_sub(16).expect("the text is padded"),
            start: bounds[0] as usize,
            ids: &mut hits.ids,
            id_count: 0,
            gaps: &mut hits.gaps,
            gap_count: 0,
        };
        let (first_ends, later_ends) = bounds[1..].split_at(count.min(LOOK_AHEAD));
        for (place, &end) in hits.waiting.iter_mut().zip(first_ends) {
            *place = cursor.ask(end);
        }
        let (groups, last_ends) = later_ends.as_chunks::<UNROLLED>();
        let mut taken = 0;
        for groups in groups.chunks(LOOK_AHEAD / UNROLLED) {
            for (places, ends) in hits.waiting.as_chunks_mut::<UNROLLED>().0.iter_mut().zip(groups) {
                for index in 0..UNROLLED {
                    cursor.take(taken + index, places[index]);
                    places[index] = cursor.ask(ends[index]);
                }
                taken += UNROLLED;
            }
        }
        for &end in last_ends {
            cursor.take(taken, hits.waiting[taken % LOOK_AHEAD]);
            hits.waiting[taken % LOOK_AHEAD] = cursor.ask(end);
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
    kind: Kind,
    buckets: &'a Buckets,
    text: &'a [u8],
    /// The last position in the text that 16 bytes follow.
    last_start: usize,
    /// Of the next piece to ask for.
    start: usize,
    /// It has room for four ids of every piece.
    ids: &'a mut [u32],
    id_count: usize,
    gaps: &'a mut [Gap],
    gap_count: usize,
}

#[allow(unsafe_code)]
impl<V: Vectors> Cursor<'_, V> {
    /// Asks for the bucket of the next piece, and returns its key and hash.
    #[inline(always)]
    fn ask(&mut self, end: u32) -> (Key, u32) {
        let start = std::mem::replace(&mut self.start, end as usize);
        assert!(start <= self.last_start);
        // SAFETY: 16 bytes follow `last_start`, and so they follow `start`.
        let bytes = unsafe { &*self.text.as_ptr().add(start).cast::<[u8; 16]>() };
        let key = Key::new(self.vectors, bytes, (end as usize).wrapping_sub(start), self.kind);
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
