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

/// One stream of random numbers, named by a seed and by what it is used for.
#[derive(Clone, Copy)]
pub struct Key(u64);

impl Key {
    pub fn new(seed: u64, purpose: &[u64]) -> Self {
        purpose.iter().fold(Self(0).with(seed), |key, &word| key.with(word))
    }

    #[inline]
    fn draw(self, index: u64) -> u64 {
        mix(self.0.wrapping_add(index.wrapping_mul(GAMMA)))
    }

    /// A further stream, named by this one's purpose and then `word`.
    pub fn with(self, word: u64) -> Self {
        Self(mix((self.0 ^ word).wrapping_add(GAMMA)))
    }

    /// Where a permutation of `0..len` sends `index`, with no table: a Feistel network on the smallest even
    /// number of bits that holds `len`, applied again until the result is in range.
    pub fn permute(self, mut index: u64, len: u64) -> u64 {
        loop {
            [index] = self.feistel([index], len);
            if index < len {
                return index;
            }
        }
    }

    /// [`Self::permute`] of each of `indices`. It is several times as fast, since the processor overlaps their steps.
    pub fn permute_all(self, indices: Range<u64>, len: u64) -> Vec<u64> {
        const LANES: usize = 8;
        let mut results: Vec<u64> = indices.collect();
        let mut unfinished: Vec<usize> = (0..results.len()).collect();
        while !unfinished.is_empty() {
            for places in unfinished.chunks(LANES) {
                let values: [u64; LANES] = std::array::from_fn(|lane| places.get(lane).map_or(0, |&at| results[at]));
                for (&at, value) in places.iter().zip(self.feistel(values, len)) {
                    results[at] = value;
                }
            }
            unfinished.retain(|&at| results[at] >= len);
        }
        results
    }

    #[inline]
    fn feistel<const N: usize>(self, values: [u64; N], len: u64) -> [u64; N] {
        const ROUNDS: u64 = 12;
        let half = (u64::BITS - len.leading_zeros()).div_ceil(2).max(2);
        let mask = (1 << half) - 1;
        let mut halves = values.map(|value| (value >> half, value & mask));
        for round in 0..ROUNDS {
            for (left, right) in &mut halves {
                (*left, *right) = (*right, *left ^ self.draw(round << 32 | *right) & mask);
            }
        }
        halves.map(|(left, right)| left << half | right)
    }

    /// Fisher-Yates, from the front.
    pub fn shuffle<T>(self, items: &mut [T]) {
        for index in 1..items.len() {
            let other = (u128::from(self.draw(index as u64)) * (index as u128 + 1)) >> 64;
            items.swap(index, other as usize);
        }
    }
}
