//! Merges many short pieces side by side, one merge of each at a time.
//!
//! Each merge of one piece waits for a read from memory that the merge before has chosen. Those of different pieces
//! do not depend on each other, so their reads overlap, and no branch hangs on their results.

use std::hint::select_unpredictable;

use super::{Merges, NO_RANK, pair_key, rank_from};
use crate::kernel::table::prefetch;

pub(in crate::kernel) const LANE_SYMBOLS: usize = 32;
pub(in crate::kernel) const MAX_LANES: usize = 64;

const NO_CANDIDATE: i32 = candidate(NO_RANK, 0);
/// In place of the key of a pair that lacks a side. No pair has it.
const NO_PAIR: u64 = !(NO_RANK as u64);

/// With the position below the rank, a plain minimum is also the leftmost.
#[inline(always)]
const fn candidate(rank: u32, position: usize) -> i32 {
    (rank * LANE_SYMBOLS as u32 + position as u32) as i32
}

/// One piece. Symbols stay at their first position, and `alive` has a bit for each.
#[derive(Clone)]
#[repr(C, align(64))]
pub(in crate::kernel) struct Lane {
    /// For the pair that starts at each position.
    candidates: [i32; LANE_SYMBOLS],
    pub symbols: [u32; LANE_SYMBOLS],
    alive: u32,
    best: i32,
    /// The two that the last merge has made.
    new_pairs: [Pair; 2],
}

#[derive(Clone, Copy, Default)]
struct Pair {
    position: usize,
    key: u64,
    home: usize,
}

impl Default for Lane {
    fn default() -> Self {
        Self { candidates: [0; _], symbols: [0; _], alive: 0, best: 0, new_pairs: Default::default() }
    }
}

impl Lane {
    /// Starts on the first `len` of its symbols. The ranks of their pairs must be set next.
    #[inline(always)]
    pub fn start(&mut self, len: usize) {
        self.candidates = [NO_CANDIDATE; _];
        self.alive = ((1_u64 << len) - 1) as u32;
    }

    #[inline(always)]
    pub fn set_rank(&mut self, position: usize, rank: u32) {
        self.candidates[position % LANE_SYMBOLS] = candidate(rank, position);
    }

    #[inline(always)]
    pub fn append_ids(&self, ids: &mut Vec<u32>) {
        let mut alive = self.alive;
        ids.extend((0..alive.count_ones()).map(|_| {
            let position = alive.trailing_zeros() as usize;
            alive &= alive - 1;
            self.symbols[position % LANE_SYMBOLS]
        }));
    }

    /// The keys of all its pairs, before any merge.
    #[inline(always)]
    fn first_pairs(&self) -> impl Iterator<Item = u64> {
        self.symbols[..self.alive.count_ones() as usize].windows(2).map(|pair| pair_key(pair[0], pair[1]))
    }
}

impl Merges {
    /// Sets the ranks in lanes that have just started.
    #[inline(always)]
    pub(in crate::kernel) fn rank_lanes(&self, lanes: &mut [Lane]) {
        let pairs = &*self.pairs;
        for lane in lanes.iter() {
            lane.first_pairs().for_each(|key| prefetch(&pairs[self.home(key)]));
        }
        for lane in lanes {
            for position in 1..lane.alive.count_ones() as usize {
                lane.set_rank(position - 1, self.rank(pairs, lane.symbols[position - 1], lane.symbols[position]));
            }
        }
    }

    /// Merges the first `count` lanes to their ends.
    #[inline(always)]
    pub(in crate::kernel) fn apply_in_lanes(&self, lanes: &mut [Lane; MAX_LANES], mut count: usize) {
        let pairs = &*self.pairs;
        let mut active: [u8; MAX_LANES] = std::array::from_fn(|lane| lane as u8);
        while count > 0 {
            let mut still_active = 0;
            for index in 0..count {
                let number = active[index % MAX_LANES];
                let lane = &mut lanes[usize::from(number) % MAX_LANES];
                lane.best = lane.candidates.iter().fold(i32::MAX, |best, &next| best.min(next));
                prefetch(self.merged_by_rank_entry(lane.best as u32 / LANE_SYMBOLS as u32));
                active[still_active % MAX_LANES] = number;
                still_active += usize::from(lane.best < NO_CANDIDATE);
            }
            count = still_active;
            for &number in &active[..count] {
                let lane = &mut lanes[usize::from(number) % MAX_LANES];
                self.merge_best(lane);
                for pair in lane.new_pairs {
                    prefetch(pairs.as_ptr().wrapping_add(pair.home));
                }
            }
            for &number in &active[..count] {
                let lane = &mut lanes[usize::from(number) % MAX_LANES];
                for Pair { position, key, home } in lane.new_pairs {
                    lane.set_rank(position, rank_from(pairs, home, key));
                }
            }
        }
    }

    #[inline(always)]
    fn merge_best(&self, lane: &mut Lane) {
        let Lane { candidates, symbols, alive, best, new_pairs } = lane;
        let position = *best as usize % LANE_SYMBOLS;
        let absorbed = (*alive & (!1 << position)).trailing_zeros() as usize % LANE_SYMBOLS;
        let by_rank = self.merged_by_rank(*best as u32 / LANE_SYMBOLS as u32);
        let merged = self.untie(by_rank, symbols[position], symbols[absorbed]);
        *alive &= !(1 << absorbed);
        symbols[position] = merged;
        candidates[absorbed] = NO_CANDIDATE;

        // Without a neighbour before it, the absorbed symbol's slot takes a rank that never counts.
        let earlier = *alive & !(u32::MAX << position);
        let later = *alive & (!1 << position);
        let previous = select_unpredictable(earlier == 0, absorbed, (earlier | 1).ilog2() as usize % LANE_SYMBOLS);
        let next = later.trailing_zeros() as usize % LANE_SYMBOLS;
        let pair = |position, key| Pair { position, key, home: self.home(key) };
        *new_pairs = [
            pair(previous, select_unpredictable(earlier == 0, NO_PAIR, pair_key(symbols[previous], merged))),
            pair(position, select_unpredictable(later == 0, NO_PAIR, pair_key(merged, symbols[next]))),
        ];
    }
}
