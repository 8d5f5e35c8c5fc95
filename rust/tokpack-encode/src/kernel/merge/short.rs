//! Merges a short piece in arrays of fixed size, where a scan for the lowest rank beats a heap.

use super::{Merges, NO_RANK};

pub(in crate::kernel) const MAX_SHORT_SYMBOLS: usize = 64;

impl Merges {
    /// Appends the ids of `len` symbols, given each one and the rank of the pair that it starts.
    #[inline]
    pub(in crate::kernel) fn apply_short(
        &self,
        len: usize,
        symbol_at: impl Fn(usize) -> u32,
        rank_at: impl Fn(usize) -> u32,
        ids: &mut Vec<u32>,
    ) {
        match len {
            0 => {}
            1 => ids.push(symbol_at(0)),
            2..=8 => self.scan::<8>(len, symbol_at, rank_at, ids),
            9..=16 => self.scan::<16>(len, symbol_at, rank_at, ids),
            17..=32 => self.scan::<32>(len, symbol_at, rank_at, ids),
            _ => self.scan::<MAX_SHORT_SYMBOLS>(len, symbol_at, rank_at, ids),
        }
    }

    /// Symbols stay at their first position, and `alive` has a bit for each.
    #[inline]
    fn scan<const N: usize>(
        &self,
        len: usize,
        symbol_at: impl Fn(usize) -> u32,
        rank_at: impl Fn(usize) -> u32,
        ids: &mut Vec<u32>,
    ) {
        let pairs = &*self.pairs;
        // With the position below the rank, a plain minimum is also the leftmost.
        let candidate = |rank: u32, position: usize| (rank << 6 | position as u32) as i32;
        let mut symbols = [0; N];
        let mut candidates = [candidate(NO_RANK, 0); N];
        for (position, symbol) in symbols[..len].iter_mut().enumerate() {
            *symbol = symbol_at(position);
        }
        for (position, slot) in candidates[..len - 1].iter_mut().enumerate() {
            *slot = candidate(rank_at(position), position);
        }
        let mut alive = u64::MAX >> (64 - len);
        loop {
            let best = candidates.iter().fold(i32::MAX, |best, &next| best.min(next)) as u32;
            let (rank, position) = (best >> 6, best as usize % N);
            if rank == NO_RANK {
                break;
            }
            let later = alive & (!1 << position);
            let absorbed = later.trailing_zeros() as usize % N;
            let merged = self.merged(rank, symbols[position], symbols[absorbed]);
            alive &= !(1 << absorbed);
            symbols[position] = merged;
            candidates[absorbed] = candidate(NO_RANK, 0);
            candidates[position] = match later & (later - 1) {
                0 => candidate(NO_RANK, 0),
                next => candidate(self.rank(pairs, merged, symbols[next.trailing_zeros() as usize % N]), position),
            };
            if let Some(previous) = (alive & !(u64::MAX << position)).checked_ilog2() {
                let previous = previous as usize % N;
                candidates[previous] = candidate(self.rank(pairs, symbols[previous], merged), previous);
            }
        }
        while alive != 0 {
            ids.push(symbols[alive.trailing_zeros() as usize % N]);
            alive &= alive - 1;
        }
    }
}
