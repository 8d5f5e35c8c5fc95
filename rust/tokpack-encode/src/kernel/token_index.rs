//! Finds a token's id by its bytes, mostly with one read from memory, which can be asked for ahead.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::table::{Table, prefetch};

/// A key has a token of up to this many bytes whole, and then its length. Of a longer token it has a hash.
const INLINE_BYTES: usize = 11;
const HASHED: u128 = 0xFF << (8 * INLINE_BYTES);
const KEY_BITS: usize = 8 * (INLINE_BYTES + 1);

/// A search whose memory has been asked for.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    key: u128,
    slot: usize,
}

pub(super) struct TokenIndex {
    /// An id above its key, or 0. What does not fit in its slot goes to the next free one.
    slots: Table<u128>,
    hasher: RandomState,
}

impl TokenIndex {
    pub fn with_room_for(tokens: usize) -> Self {
        Self { slots: Table::zeroed(2 * tokens + 1), hasher: RandomState::default() }
    }

    /// Starts a search for the first `len` of these bytes. It is quickest if there are 16 of them or more.
    #[inline(always)]
    pub fn probe(&self, bytes: &[u8], len: usize) -> Probe {
        let key = if len > INLINE_BYTES {
            HASHED | u128::from(self.hasher.hash_one(&bytes[..len]))
        } else {
            let padded = bytes.first_chunk().copied().unwrap_or_else(|| {
                let mut padded = [0; 16];
                padded[..len].copy_from_slice(&bytes[..len]);
                padded
            });
            u128::from_le_bytes(padded) & ((1 << (8 * len)) - 1) | (len as u128) << (8 * INLINE_BYTES)
        };
        let mixed = self.hasher.hash_one(key).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let slot = ((u128::from(mixed) * self.slots.len() as u128) >> 64) as usize;
        prefetch(&self.slots[slot]);
        Probe { key, slot }
    }

    /// The token must not be empty.
    pub fn insert(&mut self, probe: &Probe, id: u32) {
        let slots = &mut *self.slots;
        let mut slot = probe.slot;
        while slots[slot] != 0 {
            slot = if slot + 1 == slots.len() { 0 } else { slot + 1 };
        }
        slots[slot] = u128::from(id) << KEY_BITS | probe.key;
    }

    /// Ends a search. `has_the_bytes` confirms an id that only a hash has led to.
    #[inline(always)]
    pub fn find(&self, probe: &Probe, has_the_bytes: impl Fn(u32) -> bool) -> Option<u32> {
        let slots = &*self.slots;
        let mut slot = probe.slot;
        while slots[slot] != 0 {
            let id = (slots[slot] >> KEY_BITS) as u32;
            if slots[slot] & ((1 << KEY_BITS) - 1) == probe.key && (probe.key < HASHED || has_the_bytes(id)) {
                return Some(id);
            }
            slot = if slot + 1 == slots.len() { 0 } else { slot + 1 };
        }
        None
    }
}
