//! Looks many pieces up in the cache at once, and keeps their order while the unknown ones are worked out.
//!
//! A read from main memory takes as long as fifty pieces that are in the processor's cache. So each step asks for the
//! memory of all its pieces before the next step reads any, and no piece waits for the one before it.

use std::ops::Range;

use super::cache::{Address, Cache, Kind};
use super::hits::Hits;
use super::vectors::Vectors;

const RECENT_BITS: u32 = 10;
/// Ids are copied this many at a time, and each buffer has as many to spare at its end.
const COPY_IDS: usize = Hits::SPARE_IDS;

/// What is known of the piece in one of the hits' gaps.
struct Miss {
    bytes: Range<usize>,
    address: Address,
    /// Its index in [`Answers`].
    answer: usize,
}

/// A piece that the cache lacks.
pub(super) struct Unknown {
    pub bytes: Range<usize>,
    pub address: Address,
    /// Its index in [`Answers`].
    pub answer: usize,
}

/// The ids of the misses.
#[derive(Default)]
pub(super) struct Answers {
    ids: Vec<u32>,
    ranges: Vec<Range<usize>>,
}

impl Answers {
    /// Sets an answer to the ids that `append` appends.
    #[inline(always)]
    pub fn set(&mut self, answer: usize, append: impl FnOnce(&mut Vec<u32>)) {
        let start = self.ids.len();
        append(&mut self.ids);
        self.ranges[answer] = start..self.ids.len();
    }
}

/// Use it in three steps: [`Self::ask`], set the answer of each of `unknown`, and [`Self::finish`].
pub(super) struct Lookup {
    /// Each only once, however often it occurs.
    pub unknown: Vec<Unknown>,
    pub answers: Answers,
    hits: Hits,
    misses: Vec<Miss>,
    /// By hash, an index in `unknown`. It is never cleared, so it is only a guess.
    recent: Box<[u16; 1 << RECENT_BITS]>,
}

impl Default for Lookup {
    fn default() -> Self {
        Self {
            unknown: Vec::new(),
            answers: Answers::default(),
            hits: Hits::default(),
            misses: Vec::new(),
            recent: Box::new([0; _]),
        }
    }
}

impl Lookup {
    /// Piece `i` is `text[bounds[i]..bounds[i + 1]]`, and 16 bytes of padding follow the last.
    #[inline(always)]
    pub fn ask(&mut self, vectors: impl Vectors, cache: &mut Cache, text: &[u8], bounds: &[u32], kind: Kind) {
        self.misses.clear();
        self.unknown.clear();
        self.hits.find(vectors, cache.buckets(), text, bounds, kind);
        for (answer, gap) in self.hits.gaps().iter().enumerate() {
            let bytes = bounds[gap.piece as usize] as usize..bounds[gap.piece as usize + 1] as usize;
            let address = Address::new(vectors, &text[bytes.start..], bytes.len(), kind);
            cache.prefetch_slot(address);
            self.misses.push(Miss { bytes, address, answer });
        }
        for miss in &self.misses {
            cache.prefetch_ids(miss.address);
        }
        self.answers.ids.clear();
        self.answers.ranges.resize(self.misses.len(), 0..0);
        for miss in &mut self.misses {
            let piece = &text[miss.bytes.clone()];
            let first = self.answers.ids.len();
            if cache.get(vectors, miss.address, piece, &mut self.answers.ids) {
                self.answers.ranges[miss.answer] = first..self.answers.ids.len();
                continue;
            }
            // A new word often comes several times in a paragraph.
            if let Some(hash) = miss.address.hash() {
                let recent = &mut self.recent[(hash >> (32 - RECENT_BITS)) as usize];
                let is_same =
                    |earlier: &&Unknown| earlier.address.hash() == Some(hash) && text[earlier.bytes.clone()] == *piece;
                if let Some(earlier) = self.unknown.get(usize::from(*recent)).filter(is_same) {
                    miss.answer = earlier.answer;
                    continue;
                }
                *recent = self.unknown.len() as u16;
            }
            self.unknown.push(Unknown { bytes: miss.bytes.clone(), address: miss.address, answer: miss.answer });
        }
    }

    /// Teaches the cache the answers, and appends the ids of all the pieces.
    #[inline(always)]
    pub fn finish(&mut self, cache: &mut Cache, text: &[u8], ids: &mut Vec<u32>) {
        let Answers { ids: answers, ranges } = &mut self.answers;
        for unknown in &self.unknown {
            cache.put(unknown.address, &text[unknown.bytes.clone()], &answers[ranges[unknown.answer].clone()]);
        }
        answers.extend([0; COPY_IDS]);
        let mut copied = 0;
        let hits = self.hits.padded_ids();
        for (gap, miss) in self.hits.gaps().iter().zip(&self.misses) {
            append(ids, hits, copied..gap.place as usize);
            append(ids, answers, ranges[miss.answer].clone());
            copied = gap.place as usize;
        }
        ids.extend_from_slice(&hits[copied..self.hits.id_count()]);
    }
}

/// Appends `source[range]`. Most ranges are short, and a copy of a fixed length has no branch to mispredict.
#[inline(always)]
fn append(ids: &mut Vec<u32>, source: &[u32], range: Range<usize>) {
    if range.len() > COPY_IDS {
        return ids.extend_from_slice(&source[range]);
    }
    let len = ids.len();
    ids.extend_from_slice(&source[range.start..][..COPY_IDS]);
    ids.truncate(len + range.len());
}
