//! The Jaccard similarity of two sets of shingles: how many they share, over how many they have together.

use tokpack_io::{Result, cancel, simd};

/// The lowest two bits of a slot say which of the sets have its shingle. An empty slot has neither.
const SIDES: u32 = 0b11;
/// A huge document can be cancelled after every so many shingles.
const CHECK_EVERY: usize = 1 << 20;

/// A hash table with linear probing, which one thread uses again and again.
#[derive(Default)]
pub(super) struct Jaccard {
    slots: Vec<u32>,
}

impl Jaccard {
    /// Either list may repeat shingles. Two empty ones are equal.
    pub fn similarity(&mut self, one: &[u32], other: &[u32]) -> Result<f64> {
        // What both lists begin or end with is in both sets, so it is entered only once.
        let start = one.iter().zip(other).take_while(|(one, other)| one == other).count();
        if start == one.len() && start == other.len() {
            return Ok(1.0);
        }
        let from_the_end = one[start..].iter().rev().zip(other[start..].iter().rev());
        let end = from_the_end.take_while(|(one, other)| one == other).count();
        let (own, others) = (&one[start..one.len() - end], &other[start..other.len() - end]);

        self.slots.clear();
        self.slots.resize((3 * (one.len() + others.len())).next_power_of_two(), 0);
        self.enter(&one[..start], SIDES)?;
        self.enter(&one[one.len() - end..], SIDES)?;
        self.enter(own, 0b01)?;
        self.enter(others, 0b10)?;
        let (shared, all) = simd::vectorized(
            #[inline(always)]
            || {
                let shared = self.slots.iter().filter(|&slot| slot & SIDES == SIDES).count();
                (shared, self.slots.iter().filter(|&&slot| slot != 0).count())
            },
        );
        Ok(shared as f64 / all as f64)
    }

    fn enter(&mut self, shingles: &[u32], sides: u32) -> Result<()> {
        let last = self.slots.len() - 1;
        for block in shingles.chunks(CHECK_EVERY) {
            if block.len() == CHECK_EVERY {
                cancel::check()?;
            }
            for &shingle in block {
                let key = shingle & !SIDES;
                let mut at = (shingle >> 2) as usize & last;
                // One comparison covers an empty slot and the shingle's own, so that repeats cost no wrong guess.
                while self.slots[at].min((self.slots[at] & !SIDES) ^ key) != 0 {
                    at = (at + 1) & last;
                }
                self.slots[at] |= key | sides;
            }
        }
        Ok(())
    }
}
