//! What has been done of one unit, which is one shard or, for a large compressed file or table, several.

use serde::{Deserialize, Serialize};
use tokpack_io::{Digest, Part};

use super::Receipt;

/// A shard's place in a unit that has several.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardPlace {
    pub number: u64,
    /// How many of the file's lines the shards before it have.
    pub first_line: u64,
    pub is_last: bool,
}

/// The receipts of a unit's first shards, or of all of them. There is at least one.
#[derive(Clone, Copy)]
pub struct UnitReceipts<'a>(&'a [Receipt]);

impl Receipt {
    fn follows(&self, before: &Self) -> bool {
        let (Some(own), Some(earlier)) = (self.shard, before.shard) else { return false };
        !earlier.is_last
            && own.number == earlier.number.saturating_add(1)
            && own.first_line == earlier.first_line.saturating_add(before.input.items())
            && self.parts == before.parts
    }

    fn shard_number(&self) -> u64 {
        self.shard.map_or(0, |place| place.number)
    }

    pub(super) fn place_in_input(&self) -> impl Ord {
        (&self.parts, self.shard.is_some(), self.shard_number())
    }
}

impl<'a> UnitReceipts<'a> {
    /// Joins neighbouring receipts by unit. Those that come after a missing shard are left out.
    pub fn all_of(receipts: &'a [Receipt]) -> impl Iterator<Item = Self> {
        let runs = receipts.chunk_by(|before, next| next.follows(before));
        runs.filter(|shards| shards[0].shard_number() == 0).map(Self)
    }

    pub fn shards(self) -> &'a [Receipt] {
        self.0
    }

    pub fn first(self) -> &'a Receipt {
        &self.0[0]
    }

    pub fn last(self) -> &'a Receipt {
        &self.0[self.0.len() - 1]
    }

    pub fn parts(self) -> &'a [Part] {
        &self.first().parts
    }

    pub fn is_complete(self) -> bool {
        self.last().shard.is_none_or(|place| place.is_last)
    }

    /// The digest of all lines that were read.
    pub fn input(self) -> Digest {
        self.0.iter().map(|receipt| receipt.input).collect()
    }

    /// The digest of one part's lines, if it is known.
    pub fn input_of(self, part: usize) -> Option<Digest> {
        if self.parts().len() == 1 { Some(self.input()) } else { self.first().part_inputs.get(part).copied() }
    }

    pub fn tokens(self) -> u64 {
        self.0.iter().map(|receipt| receipt.counts.tokens).sum()
    }

    /// What was left of `max_tokens` as the unit began, if that ended it.
    pub fn token_limit(self) -> Option<u64> {
        self.last().token_limit.map(|left| left.saturating_add(self.tokens() - self.last().counts.tokens))
    }

    /// How many lines stand behind its digest, if it did not read to the end.
    pub fn max_lines(self) -> u64 {
        if self.is_complete() && self.token_limit().is_none() { u64::MAX } else { self.input().items() }
    }

    /// Whether it would come out as it did, with `limit` tokens left.
    pub fn fits(self, limit: Option<u64>) -> bool {
        match self.token_limit() {
            Some(own) => limit == Some(own),
            None => limit.is_none_or(|limit| self.tokens() < limit),
        }
    }
}
