//! Cuts one large compressed file or table into shards as it is read, since it cannot be cut beforehand.

use tokpack_io::Result;

use super::{Block, FileReader, Lease, Reader};

/// Ends after each `shard_bytes` of records, until it is told to go on.
///
/// A block of a plain file is loaded later and has no size yet, so such a file is never cut here.
pub struct ShardReader {
    file: FileReader,
    shard_bytes: u64,
    bytes_left: u64,
    /// The lines at the start that earlier shards have already.
    lines_to_skip: u64,
    /// The first block of the next shard, which was read to see whether there is one.
    next: Option<Result<Block>>,
}

impl ShardReader {
    pub fn new(file: FileReader, shard_bytes: u64, lines_to_skip: u64) -> Self {
        Self { file, shard_bytes, bytes_left: shard_bytes, lines_to_skip, next: None }
    }

    fn read(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        let mut skipped_bytes = 0;
        while self.file.next(block, lease)? {
            let must_skip = self.lines_to_skip > 0;
            while self.lines_to_skip > 0 && block.take_record().is_some() {
                self.lines_to_skip -= 1;
            }
            if !must_skip || block.records().next().is_some() {
                block.input_bytes += skipped_bytes;
                return Ok(true);
            }
            skipped_bytes += block.input_bytes;
            block.clear();
        }
        Ok(false)
    }
}

impl Reader for ShardReader {
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        if self.bytes_left == 0 {
            return Ok(false);
        }
        if let Some(next) = self.next.take() {
            *block = next?;
            lease.hold(block.size())?;
        } else if !self.read(block, lease)? {
            return Ok(false);
        }
        self.bytes_left = self.bytes_left.saturating_sub(block.size() as u64);
        Ok(true)
    }

    fn next_shard(&mut self, lease: &Lease) -> bool {
        if self.bytes_left == 0 {
            self.bytes_left = self.shard_bytes;
            let mut block = Block::default();
            // An error is kept, to be reported in its place.
            self.next = self.read(&mut block, lease).map(|is_read| is_read.then_some(block)).transpose();
        }
        self.next.is_some()
    }
}
