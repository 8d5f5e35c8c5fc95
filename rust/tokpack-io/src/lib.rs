//! What every stage of tokpack stands on: files and buckets, threads, cancelling and errors. It knows no tokens.
//!
//! A [`Location`] is a path or a URL, and what is written there appears whole or not at all. [`remote`]
//! has the retries, the prefetching and the block cache for buckets. Long work runs through [`parallel`], and stops when
//! [`cancel`] says so. Every failure is an [`Error`], whose kind decides the exception in Python.

#[cfg(target_endian = "big")]
compile_error!("tokpack maps little-endian files straight into memory");

mod allocator;
pub mod cancel;
pub mod checksums;
mod digest;
mod error;
pub mod fork;
pub mod memory;
pub mod parallel;
mod part;
pub mod simd;
mod storage;

pub use digest::{Digest, fingerprint, hash_document, seed_of_mask};
pub use error::{Error, ErrorKind, IoContext, Reason, RecordPosition, Result};
pub use part::{FileStamp, Part, unreadable};
pub use storage::{AtomicFile, Location, StagingDir, UNFINISHED_MARK, WritebackFile, remote};
