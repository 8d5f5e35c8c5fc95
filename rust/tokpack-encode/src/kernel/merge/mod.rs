//! The BPE merge loop: join the adjacent pair of lowest rank, leftmost first, until none is left.
//!
//! `short` does it for the pieces of ordinary text, and `long` for those of any length.

mod long;
mod short;
#[cfg(test)]
mod tests;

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

pub(super) struct Merges {
    /// Open addressing. An entry is the pair's key above its rank, and 0 is free.
    pairs: Table<u64>,
    shift: u32,
    merged_by_rank: Vec<u32>,
    /// The tokens of the pairs whose rank is [`TIED`].
    tied: foldhash::HashMap<(u32, u32), u32>,
}

impl Merges {
    /// A repeated pair takes its last rank, as in Hugging Face's library.
    pub fn new(list: &[Merge]) -> Result<Self> {
        const LOOK_AHEAD: usize = 16;
        let ranks = list.iter().map(|merge| merge.rank as usize + 1).max().unwrap_or(0);
        if ranks > NO_RANK as usize {
            return Err(Error::new("it has over four million merges"));
        }
        let slots = (list.len() * 3).next_power_of_two().max(2);
        let mut merges = Self {
            pairs: Table::zeroed(slots),
            shift: 64 - slots.ilog2(),
            merged_by_rank: vec![UNUSED; ranks],
            tied: Default::default(),
        };
        for (index, merge) in list.iter().enumerate() {
            if let Some(later) = list.get(index + LOOK_AHEAD) {
                prefetch(&merges.pairs[merges.home(pair_key(later.left, later.right))]);
            }
            let key = pair_key(merge.left, merge.right);
            let slot = merges.slot(&merges.pairs, key);
            merges.pairs[slot] = key << RANK_BITS | u64::from(merge.rank);
            let merged = &mut merges.merged_by_rank[merge.rank as usize];
            *merged = if *merged == UNUSED || *merged == merge.merged { merge.merged } else { TIED };
        }
        let tied = list.iter().filter(|merge| merges.merged_by_rank[merge.rank as usize] == TIED);
        merges.tied = tied.map(|merge| ((merge.left, merge.right), merge.merged)).collect();
        Ok(merges)
    }

    /// Appends the ids that merging makes of `symbols`.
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
    fn rank(&self, pairs: &[u64], left: u32, right: u32) -> u32 {
        let entry = pairs[self.slot(pairs, pair_key(left, right))];
        if entry == 0 { NO_RANK } else { entry as u32 & NO_RANK }
    }

    /// The token that a pair of that rank becomes.
    #[inline(always)]
    fn merged(&self, rank: u32, left: u32, right: u32) -> u32 {
        match self.merged_by_rank[rank as usize] {
            TIED => self.tied[&(left, right)],
            merged => merged,
        }
    }

    /// The slot that holds `key`, or the free one where it belongs.
    #[inline(always)]
    fn slot(&self, pairs: &[u64], key: u64) -> usize {
        let mut slot = self.home(key);
        while pairs[slot] != 0 && pairs[slot] >> RANK_BITS != key {
            slot = (slot + 1) & (pairs.len() - 1);
        }
        slot
    }

    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> self.shift) as usize
    }
}

fn pair_key(left: u32, right: u32) -> u64 {
    u64::from(left + 1) << ID_BITS | u64::from(right)
}
