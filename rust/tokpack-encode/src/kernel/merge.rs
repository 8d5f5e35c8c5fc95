//! The BPE merge loop: join the adjacent pair of lowest rank, leftmost first, until none is left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::seams::Seams;
use super::table::Table;
use super::vocabulary::{ID_BITS, Spelling, Vocabulary, unspell};

const RANK_BITS: u32 = 64 - 2 * ID_BITS;
const NO_RANK: u32 = (1 << RANK_BITS) - 1;
/// Up to this length a scan for the lowest rank beats a heap.
const SCANNED_BYTES: usize = 64;

pub(super) struct Merges {
    byte_ids: [u32; 256],
    /// The rank of every pair of single bytes, which is what each piece starts with.
    byte_ranks: Vec<u32>,
    /// Open addressing. An entry is the pair's key above its rank, and 0 is free.
    pairs: Table<u64>,
    shift: u32,
    merged_ids: Vec<u32>,
    pub seams: Seams,
    /// Bytes of UTF-8 that have no token. The library leaves them out, and merges across them.
    pub missing_bytes: Vec<u8>,
}

impl Merges {
    pub fn parse(json: &RawValue, vocabulary: &Vocabulary) -> Option<Self> {
        let rules: Vec<Rule> = serde_json::from_str(json.get()).ok()?;
        if rules.len() >= NO_RANK as usize {
            return None;
        }
        let slots = (rules.len() * 3).next_power_of_two().max(2);
        let mut merges = Self {
            byte_ids: [0; 256],
            byte_ranks: vec![NO_RANK; 1 << 16],
            pairs: Table::zeroed(slots),
            shift: 64 - slots.ilog2(),
            merged_ids: Vec::with_capacity(rules.len()),
            seams: Seams::default(),
            missing_bytes: Vec::new(),
        };
        for byte in 0..=255u8 {
            let never_in_utf8 = matches!(byte, 0xC0 | 0xC1 | 0xF5..);
            match vocabulary.id(&[byte]) {
                Some(id) => merges.byte_ids[byte as usize] = id,
                None => merges.missing_bytes.extend((!never_in_utf8).then_some(byte)),
            }
        }
        let mut joined = Vec::new();
        for (rule, rank) in rules.iter().zip(0..) {
            let (left, right) = rule.sides()?;
            joined.clear();
            unspell(left, &mut joined)?;
            let middle = joined.len();
            unspell(right, &mut joined)?;
            let (left, right) = joined.split_at(middle);
            merges.insert(vocabulary.id(left)?, vocabulary.id(right)?, rank);
            merges.merged_ids.push(vocabulary.id(&joined)?);
            merges.seams.insert(left, right);
            if let (&[first], &[second]) = (left, right) {
                merges.byte_ranks[byte_pair(first, second)] = rank;
            }
        }
        Some(merges)
    }

    /// Appends the ids that merging makes of `bytes`.
    pub fn apply(&self, bytes: &[u8], ids: &mut Vec<u32>) {
        match bytes.len() {
            0..=8 => self.apply_by_scan::<8>(bytes, ids),
            9..=16 => self.apply_by_scan::<16>(bytes, ids),
            17..=32 => self.apply_by_scan::<32>(bytes, ids),
            33..=SCANNED_BYTES => self.apply_by_scan::<SCANNED_BYTES>(bytes, ids),
            _ => self.apply_by_heap(bytes, ids),
        }
    }

    /// Symbols stay at their first byte's position, and `alive` has a bit for each.
    #[inline]
    fn apply_by_scan<const N: usize>(&self, bytes: &[u8], ids: &mut Vec<u32>) {
        let pairs = &*self.pairs;
        // With the position below the rank, a plain minimum is also the leftmost.
        let candidate = |rank: u32, position: usize| (rank << 6 | position as u32) as i32;
        let mut symbols = [0; N];
        let mut candidates = [candidate(NO_RANK, 0); N];
        for (symbol, &byte) in symbols.iter_mut().zip(bytes) {
            *symbol = self.byte_ids[byte as usize];
        }
        for (position, pair) in bytes.windows(2).enumerate() {
            candidates[position] = candidate(self.byte_ranks[byte_pair(pair[0], pair[1])], position);
        }
        let mut alive = u64::MAX.unbounded_shr(64 - bytes.len() as u32);
        loop {
            let best = candidates.iter().fold(i32::MAX, |best, &next| best.min(next)) as u32;
            let (rank, position) = (best >> 6, best as usize % N);
            if rank == NO_RANK {
                break;
            }
            let merged = self.merged_ids[rank as usize];
            let later = alive & (!1 << position);
            let absorbed = later.trailing_zeros() as usize % N;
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

    /// Takes O(n log n) time. Entries that a merge has outdated stay in the heap and are passed over.
    fn apply_by_heap(&self, bytes: &[u8], ids: &mut Vec<u32>) {
        #[derive(Clone, Copy)]
        struct Symbol {
            id: u32,
            /// Of the pair that starts here.
            rank: u32,
            /// The symbol's length, at both its first and its last byte, so that it links both ways.
            len: u32,
        }
        let pairs = &*self.pairs;
        let entry = |rank: u32, position: usize| Reverse((position as u64) | u64::from(rank) << (64 - RANK_BITS));
        let mut symbols: Vec<Symbol> =
            bytes.iter().map(|&byte| Symbol { id: self.byte_ids[byte as usize], rank: NO_RANK, len: 1 }).collect();
        for (symbol, pair) in symbols.iter_mut().zip(bytes.windows(2)) {
            symbol.rank = self.byte_ranks[byte_pair(pair[0], pair[1])];
        }
        let mergeable = symbols.iter().enumerate().filter(|(_, symbol)| symbol.rank != NO_RANK);
        let mut heap: BinaryHeap<_> = mergeable.map(|(position, symbol)| entry(symbol.rank, position)).collect();
        while let Some(Reverse(best)) = heap.pop() {
            let (rank, position) = ((best >> (64 - RANK_BITS)) as u32, (best << RANK_BITS >> RANK_BITS) as usize);
            if symbols[position].rank != rank {
                continue;
            }
            let absorbed = position + symbols[position].len as usize;
            let len = symbols[position].len + symbols[absorbed].len;
            let end = position + len as usize;
            symbols[absorbed].rank = NO_RANK;
            symbols[end - 1].len = len;
            symbols[position] = Symbol { id: self.merged_ids[rank as usize], rank: NO_RANK, len };
            let before = position.checked_sub(1).map(|last| (position - symbols[last].len as usize, position));
            for (left, right) in before.into_iter().chain((end < symbols.len()).then_some((position, end))) {
                symbols[left].rank = self.rank(pairs, symbols[left].id, symbols[right].id);
                if symbols[left].rank != NO_RANK {
                    heap.push(entry(symbols[left].rank, left));
                }
            }
        }
        let mut position = 0;
        while let Some(symbol) = symbols.get(position) {
            ids.push(symbol.id);
            position += symbol.len as usize;
        }
    }

    #[inline(always)]
    fn rank(&self, pairs: &[u64], left: u32, right: u32) -> u32 {
        let entry = pairs[self.slot(pairs, pair_key(left, right))];
        if entry == 0 { NO_RANK } else { entry as u32 & NO_RANK }
    }

    /// A repeated pair takes its last rank, as in the library.
    fn insert(&mut self, left: u32, right: u32, rank: u32) {
        let key = pair_key(left, right);
        let slot = self.slot(&self.pairs, key);
        self.pairs[slot] = key << RANK_BITS | u64::from(rank);
    }

    /// The slot that holds `key`, or the free one where it belongs.
    #[inline(always)]
    fn slot(&self, pairs: &[u64], key: u64) -> usize {
        let mut slot = (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> self.shift) as usize;
        while pairs[slot] != 0 && pairs[slot] >> RANK_BITS != key {
            slot = (slot + 1) & (pairs.len() - 1);
        }
        slot
    }
}

fn pair_key(left: u32, right: u32) -> u64 {
    u64::from(left + 1) << ID_BITS | u64::from(right)
}

fn byte_pair(first: u8, second: u8) -> usize {
    usize::from(first) << 8 | usize::from(second)
}

/// A merge as files write it: `"a b"` or `["a", "b"]`.
enum Rule<'a> {
    Joined(Spelling<'a>),
    Pair(Spelling<'a>, Spelling<'a>),
}

impl Rule<'_> {
    fn sides(&self) -> Option<(&str, &str)> {
        match self {
            Self::Joined(Spelling(both)) => both.split_once(' '),
            Self::Pair(Spelling(left), Spelling(right)) => Some((left, right)),
        }
    }
}

// Written out because `#[serde(untagged)]` buffers every rule, which doubles the load time.
impl<'de> Deserialize<'de> for Rule<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Rule<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a merge")
            }

            fn visit_borrowed_str<E>(self, both: &'de str) -> Result<Rule<'de>, E> {
                Ok(Rule::Joined(Spelling(both.into())))
            }

            fn visit_str<E>(self, both: &str) -> Result<Rule<'de>, E> {
                Ok(Rule::Joined(Spelling(both.to_owned().into())))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut sides: A) -> Result<Rule<'de>, A::Error> {
                let mut side = || sides.next_element()?.ok_or_else(|| de::Error::custom("a merge has two sides"));
                Ok(Rule::Pair(side()?, side()?))
            }
        }
        deserializer.deserialize_any(Either)
    }
}
