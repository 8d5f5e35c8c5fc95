//! Inputs to records: cuts files into units, and reads each unit as a series of blocks.

mod ambiguity;
mod array;
mod arrow_values;
mod block;
mod budget;
mod bytes;
pub mod chat;
mod columnar;
mod decode_ahead;
mod file;
mod format;
mod gzip;
pub mod json;
mod lines;
pub mod names;
mod parquet_file;
mod preview;
mod random_access;
mod record_error;
mod shards;
mod sheets;
mod stream;
mod table_rows;
mod text_file;
mod timestamps;
pub mod tokens;
mod units;

use std::sync::{Arc, OnceLock};

use tokpack_io::Result;

pub use self::block::{Block, Record};
pub use self::budget::{Budget, Lease};
pub use self::record_error::{RecordError, list_fields};

pub use self::ambiguity::{Ambiguity, COMPETING_FIELDS, rival_among};
pub use self::bytes::COMPRESSION_ENDINGS;
pub use self::file::{FileReader, is_plain_lines, lines_before, position_of};
pub use self::format::{FileOptions, SampleBy};
pub use self::preview::{Preview, RecordId};
pub use self::shards::ShardReader;
pub use self::stream::{Batch, BatchQueue, Stream};
pub use self::table_rows::KeptFields;
pub use self::units::{for_each_file, plan_units};
pub use tokpack_io::{FileStamp, Part};

/// About how much input one thread takes at a time.
const BLOCK_BYTES: usize = 1 << 20;

/// What a reader needs to know of the job.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// The fields to take from columnar input. If only the first is there and holds text, it is taken as it is.
    pub fields: Vec<String>,
    /// Further fields that a shape looks at if they are there.
    pub side_fields: Vec<String>,
    /// The only fields beside the first and the kept ones that are taken from a table of text.
    pub competing_fields: Vec<String>,
    /// The fields that `keep` names.
    pub kept_fields: Arc<KeptFields>,
    /// Whether every column is taken.
    pub takes_all_columns: bool,
    /// Whether a table in none of the plainest layouts has every column taken, since any may be a part of a question.
    pub is_layout_open: bool,
    /// Whether a column is taken if its name says that it is a part of a prompt.
    pub takes_prompt_parts: bool,
    /// Whether the input is text if its first row has text in the first field.
    pub may_be_text: bool,
    is_text: OnceLock<bool>,
    pub max_record_bytes: usize,
    /// Whether to read on after a record that is too large.
    pub skip_oversized: bool,
    pub block_bytes: usize,
    pub files: FileOptions,
}

impl ReadOptions {
    pub fn new(fields: Vec<String>, max_record_bytes: usize, skip_oversized: bool, unit_bytes: u64) -> Self {
        let block_bytes = unit_bytes.min(BLOCK_BYTES as u64) as usize;
        Self { fields, max_record_bytes, skip_oversized, block_bytes, ..Self::default() }
    }
}

/// Gives the blocks of a unit in order, to one thread at a time.
pub trait Reader: Send {
    /// Puts the next block in `block`, or returns false at the end. Reading that can be done
    /// without the reader is left to [`Block::load`], so that threads do it side by side.
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool>;

    /// Replaces `block` by the next one, and loads it. Returns false at the end.
    fn load_next(&mut self, block: &mut Block, budget: &Budget) -> Result<bool> {
        let lease = budget.lease();
        block.clear();
        Ok(self.next(block, &lease)? && block.load(&lease).map(|()| true)?)
    }

    /// After the end: whether that was only a shard's. If so, [`Self::next`] now gives the blocks of the next shard.
    fn next_shard(&mut self, _: &Lease) -> bool {
        false
    }
}
