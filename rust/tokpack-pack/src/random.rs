//! The seeded generator. Saved plans, loader states and their golden tests depend on every bit of it.

use std::ops::Range;

const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// SplitMix64's output function.
#[inline]
fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

/// Turns a hash into a number from 0 to below 1, which decides its side of a split. `docs/format.md` specifies it.
pub fn split_draw(hash: u64, seed: u64) -> f64 {
    (mix(hash ^ mix(seed)) >> 11) as f64 / (1u64 << 53) as f64
}

/// One stream of random numbers, named by a seed and by what it is used for.
#[derive(Clone, Copy)]
pub struct RngKey(u64);

impl RngKey {
    pub fn new(seed: u64, purpose: &[u64]) -> Self {
        purpose.iter().fold(Self(0).with(seed), |key, &word| key.with(word))
    }

    /// A further stream, named by this one's purpose and then `word`.
    pub fn with(self, word: u64) -> Self {
        Self(mix((self.0 ^ word).wrapping_add(GAMMA)))
    }

    #[inline]
    fn draw(self, index: u64) -> u64 {
        mix(self.0.wrapping_add(index.wrapping_mul(GAMMA)))
    }

    /// A number below `bound`.
    #[inline]
    fn draw_below(self, index: u64, bound: u64) -> u64 {
        ((u128::from(self.draw(index)) * u128::from(bound)) >> 64) as u64
    }

    /// Where a permutation of `0..len` sends `index`, with no table: a Feistel network on the smallest even
    /// number of bits that holds `len`, applied again until the result is in range.
    pub fn permute(self, mut index: u64, len: u64) -> u64 {
        const ROUNDS: u64 = 12;
        let half = (u64::BITS - len.leading_zeros()).div_ceil(2).max(2);
        let mask = (1 << half) - 1;
        loop {
            let mut left = index >> half;
            let mut right = index & mask;
            for round in 0..ROUNDS {
                (left, right) = (right, left ^ self.draw(round << 32 | right) & mask);
            }
            index = left << half | right;
            if index < len {
                return index;
            }
        }
    }

    /// Where another permutation of `0..len` sends each of `indices`. A run needs it for every document, so it is five
    /// times as quick as [`Self::permute`]: its Feistel network is on a square grid, which `0..len` nearly fills.
    pub fn permute_on_grid(self, indices: Range<u64>, len: u64) -> Vec<u64> {
        const ROUNDS: u64 = 6;
        // The processor overlaps the steps of this many.
        const LANES: usize = 8;
        let side = len.saturating_sub(1).isqrt() + 1;
        let network = |indices: [u64; LANES]| {
            let mut cells = indices.map(|index| (index / side, index % side));
            for round in 0..ROUNDS {
                for (left, right) in &mut cells {
                    let sum = *left + self.draw_below(round << 32 | *right, side);
                    (*left, *right) = (*right, sum.min(sum.wrapping_sub(side)));
                }
            }
            cells.map(|(left, right)| left * side + right)
        };
        let firsts = indices.clone().step_by(LANES);
        let lanes = firsts.map(|first| network(std::array::from_fn(|lane| (first + lane as u64).min(len - 1))));
        let mut results: Vec<u64> = lanes.collect::<Vec<_>>().into_flattened();
        results.truncate(indices.count());
        for result in &mut results {
            while *result >= len {
                *result = network([*result; LANES])[0];
            }
        }
        results
    }

    /// Fisher-Yates, from the front.
    pub fn shuffle<T>(self, items: &mut [T]) {
        for index in 1..items.len() {
            items.swap(index, self.draw_below(index as u64, index as u64 + 1) as usize);
        }
    }
}
