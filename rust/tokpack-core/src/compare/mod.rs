//! Compares documents with each other, and with other texts.

mod duplicates;
mod overlaps;
mod watch;
mod words;

pub use self::duplicates::{MAX_IN_MEMORY, content_hashes, duplicates};
pub use self::overlaps::{MAX_WORDS, Needles, overlaps};
pub use self::watch::{Watch, watched};
