//! Inputs to records: cuts files into units, and reads each unit as a series of blocks.

mod array;
mod arrow_values;
mod block;
mod budget;
pub mod chat;
mod columnar;
mod decode_ahead;
mod fault;
mod file;
pub mod json;
mod lines;
mod parquet_file;
mod random_access;
mod shards;
mod stream;
mod table_rows;
pub mod tokens;
mod units;

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use self::arrow_values::ArrowValues;
pub use self::block::{Block, Record};
pub use self::budget::{Budget, Lease};
pub use self::fault::{Fault, offer_fields};
pub(crate) use self::file::position_of;
pub use self::file::{FileReader, is_plain_lines, lines_before};
pub use self::shards::ShardReader;
pub use self::stream::{Batch, Feed, Stream};
pub use self::units::{Part, Stamp, plan_units};
use crate::Result;

/// About how much input one thread takes at a time.
const BLOCK_BYTES: usize = 1 << 20;

/// What a reader needs to know of the job.
#[derive(Clone, Debug)]
pub struct ReadOptions {
    /// The fields to take from columnar input. If only the first is there and holds text, it is taken as it is.
    pub fields: Vec<String>,
    /// Further fields, which are not taken from a table of text. Its rows are hashed, and must stay as they were.
    pub later_fields: Vec<String>,
    /// Fields that are taken only from a table of pairs, for the same reason.
    pub pair_fields: Vec<String>,
    has_pairs: OnceLock<bool>,
    /// The fields that `keep` names.
    pub kept_fields: Vec<String>,
    /// Whether the input is text if its first row has text in the first field.
    pub may_be_text: bool,
    is_text: OnceLock<bool>,
    /// None to write Arrow's values as the first release did.
    arrow_values: Option<Arc<ArrowValues>>,
    pub max_record_bytes: usize,
    /// Whether to read on after a record that is too large.
    pub skip_oversized: bool,
    pub block_bytes: usize,
}

impl ReadOptions {
    pub fn new(fields: Vec<String>, max_record_bytes: usize, skip_oversized: bool, unit_bytes: u64) -> Self {
        Self {
            fields,
            later_fields: Vec::new(),
            pair_fields: Vec::new(),
            has_pairs: OnceLock::new(),
            kept_fields: Vec::new(),
            may_be_text: false,
            is_text: OnceLock::new(),
            arrow_values: Some(Arc::default()),
            max_record_bytes,
            skip_oversized,
            block_bytes: unit_bytes.min(BLOCK_BYTES as u64) as usize,
        }
    }

    /// Gives a table's rows the bytes that the first release hashed. They are not fit to be tokenized.
    pub fn as_first_release(self) -> Self {
        Self { later_fields: Vec::new(), pair_fields: Vec::new(), arrow_values: None, ..self }
    }

    /// Whether a table has had a column that the first release read as other text.
    pub fn has_corrected_a_column(&self) -> bool {
        self.arrow_values.as_ref().is_some_and(|values| values.has_corrected.load(Ordering::Relaxed))
    }
}

/// Gives the blocks of a unit in order, to one thread at a time.
pub trait Reader: Send {
    /// Puts the next block in `block`, or returns false at the end. Reading that can be done
    /// without the reader is left to [`Block::load`], so that threads do it side by side.
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool>;

    /// After the end: whether that was only a shard's. If so, [`Self::next`] now gives the blocks of the next shard.
    fn goes_on(&mut self, _: &Lease) -> bool {
        false
    }
}
