//! Checksums of a file's small blocks, so that any range can be checked without reading much else.
//!
//! The checksums of a file are an array of u32: its CRC-32 up to the start of each block, and then up to its end.
//! A CRC can go on from any of them, so a run of blocks is checked in one fast pass, by its first and last entries.

use std::ops::Range;

use crc32fast::Hasher;

/// It is short, since a read from a bucket must fetch whole blocks.
pub const BLOCK_BYTES: u64 = 256;
const SUM_BYTES: u64 = 4;

/// Returns the size of the checksums of a file of `len` bytes.
#[inline]
pub fn size(len: u64) -> u64 {
    (len.div_ceil(BLOCK_BYTES) + 1) * SUM_BYTES
}

/// Widens a range of a file of `len` bytes to whole blocks.
#[inline]
pub fn whole_blocks(range: &Range<u64>, len: u64) -> Range<u64> {
    range.start / BLOCK_BYTES * BLOCK_BYTES..range.end.next_multiple_of(BLOCK_BYTES).min(len)
}

/// Returns which bytes of the checksums belong to a range of whole blocks.
#[inline]
pub fn range_of_sums(blocks: &Range<u64>) -> Range<u64> {
    blocks.start / BLOCK_BYTES * SUM_BYTES..size(blocks.end)
}

/// Returns whether a run of whole blocks leads from the first of its `sums` to the last.
#[inline]
pub fn agree(blocks: &[u8], sums: &[u8]) -> bool {
    let Some((&before, &after)) = sums.first_chunk().zip(sums.last_chunk()) else { return false };
    let mut crc = Hasher::new_with_initial(u32::from_le_bytes(before));
    crc.update(blocks);
    crc.finalize() == u32::from_le_bytes(after)
}

/// Computes the checksums of bytes that come in pieces of any size.
#[derive(Default)]
pub struct BlockSums {
    sums: Vec<u8>,
    crc: Hasher,
    /// How many more bytes the current block takes.
    room: usize,
}

impl BlockSums {
    /// Returns the checksums of all of `bytes`.
    pub fn of(bytes: &[u8]) -> Vec<u8> {
        let mut sums = Self::default();
        sums.add(bytes);
        sums.finish()
    }

    /// Takes the next bytes of the file.
    pub fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.room == 0 {
                self.push_sum();
                self.room = BLOCK_BYTES as usize;
            }
            let (own, rest) = bytes.split_at(self.room.min(bytes.len()));
            self.crc.update(own);
            self.room -= own.len();
            bytes = rest;
        }
    }

    /// Ends the file, and returns its checksums.
    pub fn finish(mut self) -> Vec<u8> {
        self.push_sum();
        self.sums
    }

    fn push_sum(&mut self) {
        self.sums.extend(self.crc.clone().finalize().to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_is_checked_however_the_file_was_written() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let mut bytes: Vec<u8> = (0..random.usize(1..1000)).map(|_| random.u8(..)).collect();
            let len = bytes.len() as u64;
            let mut writer = BlockSums::default();
            bytes.chunks(random.usize(1..500)).for_each(|piece| writer.add(piece));
            let sums = writer.finish();
            assert_eq!(sums.len() as u64, size(len));

            let start = random.u64(..len);
            let range = start..random.u64(start + 1..=len);
            let blocks = whole_blocks(&range, len);
            let of_sums = range_of_sums(&blocks);
            let sums = &sums[of_sums.start as usize..of_sums.end as usize];
            assert!(agree(&bytes[blocks.start as usize..blocks.end as usize], sums));
            bytes[random.u64(range) as usize] ^= 1 << random.u8(..8);
            assert!(!agree(&bytes[blocks.start as usize..blocks.end as usize], sums));
        }
    }
}
