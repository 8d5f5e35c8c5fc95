//! Looks many pieces up in the cache at once, and keeps their order while the unknown ones are worked out.
//!
//! A read from main memory takes as long as fifty pieces that are in the processor's cache, and a mispredicted branch
//! as long as two. So the pieces in the hits' gaps are sorted by what they need, and each sort has a loop of its own,
//! whose memory an earlier loop has asked for.

use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::cache::{Address, Cache, Key, KeyKind, Presence, SHORT_BYTES};
use super::hits::Hits;
use super::vectors::Vectors;

const RECENT_BITS: u32 = 10;
/// Ids are copied this many at a time, and each buffer has as many to spare at its end.
const COPY_IDS: usize = Hits::SPARE_IDS;

/// No vocabulary has this id. The top byte of every other is 0, so its bytes occur nowhere else among ids.
pub(super) const SEPARATOR_ID: u32 = u32::MAX;

/// The place of each run of ids that [`SEPARATOR_ID`] follows.
pub(super) fn separated(ids: &[u32]) -> impl Iterator<Item = Range<usize>> {
    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(bytemuck::bytes_of(&SEPARATOR_ID)));
    let mut start = 0;
    std::iter::from_fn(move || {
        let run = start..start + FINDER.find(bytemuck::cast_slice(&ids[start..]))? / 4;
        start = run.end + 1;
        Some(run)
    })
}

/// A piece that the cache lacks.
pub(super) struct Unknown {
    pub bytes: Range<usize>,
    pub address: Address,
    /// The index of its gap.
    pub gap: usize,
}

/// The ids for each of the hits' gaps.
#[derive(Default)]
pub(super) struct Answers {
    ids: Vec<u32>,
    ranges: Vec<Range<usize>>,
}

impl Answers {
    /// Sets a gap's answer to the ids that `append` appends.
    #[inline(always)]
    pub fn set<T>(&mut self, gap: usize, append: impl FnOnce(&mut Vec<u32>) -> T) -> T {
        let start = self.ids.len();
        let result = append(&mut self.ids);
        self.end(gap, start);
        result
    }

    /// Sets the answers of several gaps. In `ids`, [`SEPARATOR_ID`] follows each.
    pub fn set_separated(&mut self, gaps: &[usize], ids: &[u32]) {
        let first = self.ids.len();
        self.ids.extend_from_slice(ids);
        for (&gap, run) in gaps.iter().zip(separated(ids)) {
            self.ranges[gap] = first + run.start..first + run.end;
        }
    }

    /// Makes the ids from `start` on a gap's answer. Vector code calls this itself: in a closure, it would not be inlined.
    #[inline(always)]
    fn end(&mut self, gap: usize, start: usize) {
        self.ranges[gap] = start..self.ids.len();
    }
}

/// Indices of gaps, to which one can be added or not without a branch.
#[derive(Default)]
struct Selection {
    gaps: Vec<u32>,
    len: usize,
}

impl Selection {
    #[inline(always)]
    fn start(&mut self, room: usize) {
        if self.gaps.len() < room {
            self.gaps.resize(room, 0);
        }
        self.len = 0;
    }

    #[inline(always)]
    fn add_if(&mut self, is_wanted: bool, gap: usize) {
        self.gaps[self.len] = gap as u32;
        self.len += usize::from(is_wanted);
    }

    #[inline(always)]
    fn iter(&self) -> impl Iterator<Item = usize> {
        self.gaps[..self.len].iter().map(|&gap| gap as usize)
    }
}

/// The pieces that the cache lacks, each only once: a new word often comes several times in a paragraph.
struct UnknownSet {
    pieces: Vec<Unknown>,
    /// The gap of each repeat, and that of the first of its kind.
    repeats: Vec<(usize, usize)>,
    /// By hash: the hash and an index in `pieces`. It is never cleared, so it is only a guess.
    recent: Box<[[u32; 2]; 1 << RECENT_BITS]>,
}

impl Default for UnknownSet {
    fn default() -> Self {
        Self { pieces: Vec::new(), repeats: Vec::new(), recent: Box::new([[0; 2]; _]) }
    }
}

impl UnknownSet {
    #[inline(always)]
    fn add(&mut self, text: &[u8], piece: Unknown) {
        if let Some(hash) = piece.address.hash() {
            let recent = &mut self.recent[(hash >> (32 - RECENT_BITS)) as usize];
            if recent[0] == hash
                && let Some(earlier) = self.pieces.get(recent[1] as usize)
                && text[earlier.bytes.clone()] == text[piece.bytes.clone()]
            {
                return self.repeats.push((piece.gap, earlier.gap));
            }
            *recent = [hash, self.pieces.len() as u32];
        }
        self.pieces.push(piece);
    }
}

/// Use it in three steps: [`Self::ask`], set the answers that [`Self::questions`] wants, and [`Self::finish`].
#[derive(Default)]
pub(super) struct Lookup {
    hits: Hits,
    answers: Answers,
    unknown: UnknownSet,
    /// Each gap's key and its hash.
    keys: Vec<(Key, u32)>,
    long_addresses: Vec<Address>,
    long: Selection,
    spilled: Selection,
    absent: Selection,
}

impl Lookup {
    /// Piece `i` is `text[bounds[i]..bounds[i + 1]]`, and 16 bytes of padding follow the last.
    #[inline(always)]
    pub fn ask(&mut self, vectors: impl Vectors, cache: &mut Cache, text: &[u8], bounds: &[u32], kind: KeyKind) {
        let Self { hits, answers, unknown, keys, long_addresses, long, spilled, absent } = self;
        hits.find(vectors, cache.buckets(), text, bounds, kind);
        let gaps = hits.gaps();
        let bytes_of =
            |gap: usize| bounds[gaps[gap].piece as usize] as usize..bounds[gaps[gap].piece as usize + 1] as usize;
        answers.ids.clear();
        answers.ranges.resize(gaps.len(), 0..0);
        unknown.pieces.clear();
        unknown.repeats.clear();
        keys.clear();
        for selection in [&mut *long, spilled, absent] {
            selection.start(gaps.len());
        }

        for gap in 0..gaps.len() {
            let bytes = bytes_of(gap);
            let key = Key::new(vectors, text[bytes.start..].first_chunk().expect("padded"), bytes.len(), kind);
            let hash = key.hash(vectors);
            keys.push((key, hash));
            let first = answers.ids.len();
            let Presence { is_inline, is_spilled } = cache.get_inline(vectors, key, hash, &mut answers.ids);
            answers.end(gap, first);
            let is_long = bytes.len() > SHORT_BYTES;
            long.add_if(is_long, gap);
            spilled.add_if(is_spilled & !is_long, gap);
            absent.add_if(!(is_inline | is_spilled | is_long), gap);
        }
        long_addresses.clear();
        for gap in long.iter() {
            long_addresses.push(cache.prefetch_slot(&text[bytes_of(gap)], kind));
        }
        for gap in absent.iter() {
            let (key, hash) = keys[gap];
            unknown.add(text, Unknown { bytes: bytes_of(gap), address: Address::Short(key, hash), gap });
        }
        for &address in long_addresses.iter() {
            cache.prefetch_record(address);
        }
        for gap in spilled.iter() {
            let (key, hash) = keys[gap];
            let first = answers.ids.len();
            cache.get_spilled(vectors, key, hash, &mut answers.ids);
            answers.end(gap, first);
        }
        for (gap, &address) in long.iter().zip(long_addresses.iter()) {
            if !answers.set(gap, |ids| cache.get_long(address, &text[bytes_of(gap)], ids)) {
                unknown.add(text, Unknown { bytes: bytes_of(gap), address, gap });
            }
        }
    }

    #[inline(always)]
    pub fn questions(&mut self) -> (&[Unknown], &mut Answers) {
        (&self.unknown.pieces, &mut self.answers)
    }

    /// Teaches the cache the answers, and appends the ids of all the pieces.
    #[inline(always)]
    pub fn finish(&mut self, cache: &mut Cache, text: &[u8], ids: &mut Vec<u32>) {
        let Answers { ids: answers, ranges } = &mut self.answers;
        answers.extend([0; COPY_IDS]);
        for unknown in &self.unknown.pieces {
            let own = &ranges[unknown.gap];
            cache.put(unknown.address, &text[unknown.bytes.clone()], &answers[own.start..], own.len());
        }
        for &(repeat, first) in &self.unknown.repeats {
            ranges[repeat] = ranges[first].clone();
        }
        let hits = self.hits.padded_ids();
        let mut copied = 0;
        for (gap, answer) in self.hits.gaps().iter().zip(ranges) {
            append::<COPY_IDS>(ids, hits, copied..gap.place as usize);
            append::<{ COPY_IDS / 2 }>(ids, answers, answer.clone());
            copied = gap.place as usize;
        }
        ids.extend_from_slice(&hits[copied..self.hits.id_count()]);
    }
}

/// Appends `source[range]`, `N` ids at a time. Most ranges take one turn, so its branch is seldom mispredicted.
#[inline(always)]
fn append<const N: usize>(ids: &mut Vec<u32>, source: &[u32], range: Range<usize>) {
    let len = ids.len() + range.len();
    let mut start = range.start;
    loop {
        ids.extend_from_slice(&source[start..][..N]);
        start += N;
        if start >= range.end {
            return ids.truncate(len);
        }
    }
}
