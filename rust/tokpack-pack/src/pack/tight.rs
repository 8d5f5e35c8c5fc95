//! Packs tighter than best-fit, by filling packs exactly.
//!
//! A pass takes the longest piece left and completes its pack with one piece, or with the most plentiful
//! pair, so that no size runs out early. That fails where there are too few short pieces to go round: they
//! are then better spent on the pieces that need the fewest of them. So the search sets the longest pieces
//! aside for best-fit, and looks for the number to set aside that gives the fewest packs.

use std::collections::BTreeMap;

use super::best_fit::best_fit;
use super::histogram::{Bin, Histogram, Pattern, count_packs, lower_bound};

/// The budget, in sizes looked at. It does not depend on the machine, so neither does the result.
const MAX_WORK: u64 = 300_000_000;
const WORK_PER_PIECE: u64 = 4_000;
/// Of more pairs than this, an evenly spread sample is looked at.
const MAX_PAIRS: usize = 2048;
/// A pass keeps a table with an entry for every size.
const MAX_ROOM: u32 = 1 << 22;

/// Searches for a packing with fewer packs than best-fit's, within a fixed amount of work.
pub(super) fn tight(histogram: &[(u32, u64)], bin: Bin) -> Vec<Pattern> {
    let pieces: u64 = histogram.iter().map(|entry| entry.1).sum();
    let best = best_fit(histogram, bin);
    let bound = lower_bound(histogram, bin);
    let mut search = Search {
        histogram,
        bin,
        bound,
        best,
        work: MAX_WORK.min(pieces.saturating_mul(WORK_PER_PIECE)),
        tried: BTreeMap::new(),
    };
    if bin.room > MAX_ROOM {
        return search.best;
    }
    // A coarse look at all shares, then ever finer ones around the best.
    let mut centre = 0;
    let mut step = pieces.div_ceil(6);
    let mut candidates: Vec<u64> = (0..6).map(|sixths| sixths * step).collect();
    while step > 0 && !search.is_over() {
        for aside in candidates.into_iter().filter(|&aside| aside < pieces) {
            search.try_with(aside);
        }
        centre = search.tried.iter().min_by_key(|(_, packs)| **packs).map_or(centre, |(aside, _)| *aside);
        step /= 2;
        candidates = vec![centre.saturating_sub(step), centre + step];
    }
    search.best
}

struct Search<'a> {
    histogram: &'a [(u32, u64)],
    bin: Bin,
    bound: u64,
    best: Vec<Pattern>,
    work: u64,
    /// The packs needed, by the number of pieces set aside.
    tried: BTreeMap<u64, u64>,
}

impl Search<'_> {
    /// Within one pack in 100,000 of the bound, there is nothing left to win.
    fn is_over(&self) -> bool {
        self.work == 0 || count_packs(&self.best) <= self.bound + self.bound / 100_000
    }

    fn try_with(&mut self, aside: u64) {
        if self.is_over() || self.tried.contains_key(&aside) {
            return;
        }
        let mut pass = Pass::new(self.histogram, self.bin, aside);
        let mut patterns = pass.fill_packs(self.work);
        let mut rest: Histogram = self.histogram.to_vec();
        for Pattern { count, sizes } in &patterns {
            for &(size, times) in sizes {
                rest[self.histogram.partition_point(|entry| entry.0 > size)].1 -= count * u64::from(times);
            }
        }
        rest.retain(|entry| entry.1 > 0);
        patterns.extend(best_fit(&rest, self.bin));
        self.work = self.work.saturating_sub(pass.work + 200 * patterns.len() as u64);
        self.tried.insert(aside, count_packs(&patterns));
        if count_packs(&patterns) < count_packs(&self.best) {
            self.best = patterns;
        }
    }
}

struct Pass {
    bin: Bin,
    /// The pieces left, by size.
    counts: Vec<u64>,
    /// The sizes of which there are pieces left, rising.
    sizes: Vec<u32>,
    /// The pack being put together.
    chosen: Vec<u32>,
    work: u64,
}

impl Pass {
    fn new(histogram: &[(u32, u64)], bin: Bin, mut aside: u64) -> Self {
        let mut counts = vec![0; bin.room as usize + 1];
        for &(size, count) in histogram {
            counts[size as usize] = count.saturating_sub(aside);
            aside = aside.saturating_sub(count);
        }
        let sizes = histogram.iter().rev().map(|entry| entry.0).filter(|&size| counts[size as usize] > 0).collect();
        Self { bin, counts, sizes, chosen: Vec::new(), work: u64::from(bin.room) }
    }

    fn fill_packs(&mut self, max_work: u64) -> Vec<Pattern> {
        let mut patterns = Vec::new();
        while let Some(&longest) = self.sizes.last().filter(|_| self.work < max_work) {
            self.take(longest);
            self.complete(self.bin.room - longest);
            self.chosen.sort_unstable_by(|a, b| b.cmp(a));
            let sizes: Vec<_> = self.chosen.chunk_by(u32::eq).map(|same| (same[0], same.len() as u32)).collect();
            // Repeat it while it stays a good choice: the longest size may run out, but the others only by half.
            let spare = |&(size, times): &(u32, u32)| {
                self.counts[size as usize] / u64::from(times) / if size == longest { 1 } else { 2 }
            };
            let repeats = sizes.iter().map(spare).min().unwrap_or(0);
            for &(size, times) in sizes.iter() {
                self.remove(size, repeats * u64::from(times));
            }
            self.chosen.clear();
            patterns.push(Pattern { count: repeats + 1, sizes });
        }
        patterns
    }

    fn complete(&mut self, mut room: u32) {
        while let (Some(single), slots @ 1..) = (self.longest_within(room), self.bin.slots - self.chosen.len() as u32) {
            let shortest = self.sizes[0];
            if single == room || slots == 1 || room - shortest < shortest {
                return self.take(single);
            }
            if let Some(shorter) = self.most_plentiful_pair(room) {
                return [shorter, room - shorter].into_iter().for_each(|size| self.take(size));
            }
            match self.longest_within(room - 2 * shortest).filter(|_| slots > 2) {
                // Go on with a piece that leaves room for a pair.
                Some(size) => {
                    self.take(size);
                    room -= size;
                }
                None => return self.take_fullest(room, single),
            }
        }
    }

    fn longest_within(&mut self, room: u32) -> Option<u32> {
        self.work += 16;
        self.sizes[..self.sizes.partition_point(|&size| size <= room)].last().copied()
    }

    /// The shorter of the two.
    fn most_plentiful_pair(&mut self, room: u32) -> Option<u32> {
        let min = room.saturating_sub(*self.sizes.last()?);
        let shorter = self.sizes.get(
            self.sizes.partition_point(|&size| size < min)..self.sizes.partition_point(|&size| size <= room / 2),
        )?;
        let stride = shorter.len() / MAX_PAIRS + 1;
        let mut max = 0;
        let mut best = None;
        for &size in shorter.iter().skip(self.work as usize % stride).step_by(stride) {
            let count = self.counts[size as usize];
            let partners = self.counts[(room - size) as usize];
            let pairs = if 2 * size == room { count / 2 } else { count.min(partners) };
            if pairs > max {
                max = pairs;
                best = Some(size);
            }
        }
        self.work += (shorter.len() / stride) as u64;
        best
    }

    /// Takes the pair that leaves the least room, or `single` if that leaves no more.
    fn take_fullest(&mut self, room: u32, single: u32) {
        let mut low = 0;
        let mut high = self.sizes.partition_point(|&size| size <= room - self.sizes[0]);
        let mut fullest = single;
        let mut best = vec![single];
        self.work += high as u64;
        while low < high {
            let pair = [self.sizes[low], self.sizes[high - 1]];
            if pair[0] + pair[1] > room {
                high -= 1;
                continue;
            }
            if pair[0] + pair[1] > fullest && (pair[0] != pair[1] || self.counts[pair[0] as usize] > 1) {
                fullest = pair[0] + pair[1];
                best = pair.to_vec();
            }
            low += 1;
        }
        for size in best {
            self.take(size);
        }
    }

    fn take(&mut self, size: u32) {
        self.chosen.push(size);
        self.remove(size, 1);
    }

    fn remove(&mut self, size: u32, count: u64) {
        self.counts[size as usize] -= count;
        if count > 0 && self.counts[size as usize] == 0 {
            self.work += self.sizes.len() as u64 / 64;
            self.sizes.remove(self.sizes.partition_point(|&other| other < size));
        }
    }
}
