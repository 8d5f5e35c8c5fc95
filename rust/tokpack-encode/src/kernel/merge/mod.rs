//! The BPE merge loop: join the adjacent pair of lowest rank, leftmost first, until none is left.
//!
//! `lanes` does it for many short pieces at once, `short` for one, and `long` for a piece of any length.

mod lanes;
mod long;
mod short;
#[cfg(test)]
mod tests;

use std::hint::{cold_path, select_unpredictable};

pub(super) use self::lanes::{LANE_SYMBOLS, Lane, MAX_LANES};
pub(super) use self::short::MAX_SHORT_SYMBOLS;
use super::table::{Table, prefetch};
use super::vocabulary::ID_BITS;
use crate::{Error, Result};

const RANK_BITS: u32 = 64 - 2 * ID_BITS;
pub(super) const NO_RANK: u32 = (1 << RANK_BITS) - 1;
const UNUSED: u32 = u32::MAX;
/// In place of a rank's token, where several have that rank.
const TIED: u32 = u32::MAX - 1;

/// The rule that two neighbouring tokens become a third. Lower ranks go first.
#[derive(Clone, Copy)]
pub(crate) struct Merge {
    pub left: u32,
    pub right: u32,
    pub merged: u32,
    pub rank: u32,
}

/// Entries are a pair's key above its rank. They fill from the front, and 0 is free.
type Bucket = [u64; 4];

pub(super) struct Merges {
    /// A full bucket overflows into the next.
    pairs: Table<Bucket>,
    shift: u32,
    /// Ends in an entry that stands for [`NO_RANK`].
    merged_by_rank: Vec<u32>,
    /// The tokens of the pairs whose rank is [`TIED`].
    tied: foldhash::HashMap<(u32, u32), u32>,
}

impl Merges {
    pub fn new(list: &[Merge]) -> Result<Self> {
        const LOOK_AHEAD: usize = 16;
        let ranks = list.iter().map(|merge| merge.rank as usize + 1).max().unwrap_or(0);
        if ranks > NO_RANK as usize {
            return Err(Error::new("it has over four million merges"));
        }
        let buckets = (list.len() * 3 / 4).next_power_of_two().max(4);
        let mut merges = Self {
            pairs: Table::zeroed(buckets),
            shift: 64 - buckets.ilog2(),
            merged_by_rank: vec![UNUSED; ranks + 1],
            tied: Default::default(),
        };
        for (index, merge) in list.iter().enumerate() {
            if let Some(later) = list.get(index + LOOK_AHEAD) {
                prefetch(&merges.pairs[merges.home(pair_key(later.left, later.right))]);
            }
            merges.insert(merge);
        }
        let tied = list.iter().filter(|merge| merges.merged_by_rank[merge.rank as usize] == TIED);
        merges.tied = tied.map(|merge| ((merge.left, merge.right), merge.merged)).collect();
        Ok(merges)
    }

    /// A repeated pair takes its last rank, as in Hugging Face's library.
    fn insert(&mut self, merge: &Merge) {
        let key = pair_key(merge.left, merge.right);
        let mut slot = self.home(key) * 4;
        let entries = self.pairs.as_flattened_mut();
        while entries[slot] != 0 && entries[slot] ^ key > NO_RANK.into() {
            slot = (slot + 1) & (entries.len() - 1);
        }
        entries[slot] = key | u64::from(merge.rank);
        let merged = &mut self.merged_by_rank[merge.rank as usize];
        *merged = if *merged == UNUSED || *merged == merge.merged { merge.merged } else { TIED };
    }

    /// Appends the ids that merging makes of `symbols`.
    #[inline(always)]
    pub fn apply(&self, symbols: &[u32], ids: &mut Vec<u32>) {
        if symbols.len() > MAX_SHORT_SYMBOLS {
            return self.apply_long(symbols, long::WINDOW_SYMBOLS, ids);
        }
        let pairs = &*self.pairs;
        self.apply_short(symbols.len(), |at| symbols[at], |at| self.rank(pairs, symbols[at], symbols[at + 1]), ids);
    }

    /// [`NO_RANK`] for a pair that is not merged.
    pub fn rank_of(&self, left: u32, right: u32) -> u32 {
        self.rank(&self.pairs, left, right)
    }

    #[inline(always)]
    fn rank(&self, pairs: &[Bucket], left: u32, right: u32) -> u32 {
        let key = pair_key(left, right);
        rank_from(pairs, self.home(key), key)
    }

    /// What a pair of that rank becomes, or [`TIED`].
    #[inline(always)]
    fn merged_by_rank(&self, rank: u32) -> u32 {
        *self.merged_by_rank_entry(rank)
    }

    #[inline(always)]
    fn merged_by_rank_entry(&self, rank: u32) -> &u32 {
        &self.merged_by_rank[(rank as usize).min(self.merged_by_rank.len() - 1)]
    }

    /// What a pair becomes, given what its rank says.
    #[inline(always)]
    fn untie(&self, merged: u32, left: u32, right: u32) -> u32 {
        if merged == TIED { self.tied_token(left, right) } else { merged }
    }

    /// Out of line, where it takes no registers from the loops.
    #[cold]
    #[inline(never)]
    fn tied_token(&self, left: u32, right: u32) -> u32 {
        self.tied[&(left, right)]
    }

    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> self.shift) as usize
    }
}

/// The rank of a key whose home bucket is at `index`. Whether it is there is a toss-up, so no branch hangs on that.
#[inline(always)]
fn rank_from(pairs: &[Bucket], mut index: usize, key: u64) -> u32 {
    let lower = |left: u64, right: u64| select_unpredictable(left < right, left, right);
    let mut rank = u64::from(NO_RANK);
    loop {
        let bucket = &pairs[index];
        // Only the pair's own entry loses its high bits.
        let [a, b, c, d] = bucket.map(|entry| entry ^ key);
        rank = lower(rank, lower(lower(a, b), lower(c, d)));
        if bucket[3] == 0 {
            return rank as u32;
        }
        cold_path();
        index = (index + 1) & (pairs.len() - 1);
    }
}

/// Never 0, and with room for a rank below it.
#[inline(always)]
fn pair_key(left: u32, right: u32) -> u64 {
    (u64::from(left + 1) << ID_BITS | u64::from(right)) << RANK_BITS
}
