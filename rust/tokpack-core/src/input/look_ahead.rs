//! Reads the start of some files, to learn what they hold before the work begins.

use std::sync::Arc;

use super::{Block, Budget, FileReader, Part, ReadOptions, Reader};

/// Shows `visit` the first blocks of `parts` for as long as it returns true.
///
/// It stops at any damage, which is left for whoever encodes the records to report, with its line.
pub fn look_ahead_in(parts: Vec<Part>, options: ReadOptions, mut visit: impl FnMut(&Block) -> bool) {
    let mut reader = FileReader::new(parts, Arc::new(options));
    let mut block = Block::default();
    let budget = Budget::new(usize::MAX);
    let lease = budget.lease();
    while reader.next(&mut block, &lease).unwrap_or(false) && block.load(&lease).is_ok() && visit(&block) {
        block.clear();
    }
}
