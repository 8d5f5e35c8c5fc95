//! Files on disk and objects in buckets.
//!
//! A [`Location`] is either, and has the operations that both support. Whatever is written starts as a draft, and
//! appears whole or not at all.

mod atomic_file;
mod location;
pub mod remote;
mod staging_dir;
mod syncer;

pub use self::atomic_file::{AtomicFile, WritebackFile, write_cache_file};
pub use self::location::{Location, folder_of};
pub use self::staging_dir::{StagingDir, UNFINISHED_MARK};
