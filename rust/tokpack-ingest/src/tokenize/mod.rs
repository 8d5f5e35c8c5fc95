//! Records to a store.
//!
//! `job` plans the units, with `finished`, `append` and `repair` where there is a store already, and `writing`
//! decides which need doing.
//! `workers` shares their blocks among threads, `records`, `texts`, `chats` and `keep` turn a block into documents,
//! and `unit` puts the results back in order and writes them. Before that, `detection` finds the records' shape,
//! and `preflight` refuses those that leave an option open.

mod append;
mod chats;
mod detection;
mod drop_ins;
mod encoding;
mod finished;
mod job;
mod keep;
mod kept_lists;
mod known_files;
mod options;
mod partitions;
mod preference;
mod preflight;
mod progress;
mod recipe;
mod records;
mod repair;
mod reuse;
mod sample;
mod shape;
mod suggestion;
#[cfg(test)]
mod tests;
mod texts;
mod unit;
mod workers;
mod writing;

pub use self::encoding::{Encoding, Settings};
pub use self::job::{Job, JobInput, JobOptions, Outcome};
pub use self::options::{OnError, RecordOptions};
pub use self::progress::Progress;
pub use self::records::{EncodedDocument, RecordEncoder, Scratch};
pub use self::sample::source_texts;
pub use self::shape::Shape;
