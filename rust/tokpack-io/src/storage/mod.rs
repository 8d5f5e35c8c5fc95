//! Files on disk and objects in buckets.
//!
//! A [`Location`] is either, and has the operations that both support. Whatever is written starts as a draft, and
//! appears whole or not at all.

mod draft;
mod draft_folder;
mod location;
pub mod remote;
mod syncer;

pub use self::draft::{Draft, WrittenBack, write_cache_file};
pub use self::draft_folder::{DraftFolder, UNFINISHED_MARK};
pub use self::location::{Location, folder_of};
