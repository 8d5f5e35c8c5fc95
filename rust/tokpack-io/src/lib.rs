//! What every stage of tokpack stands on: files and buckets, threads, cancelling and errors. It knows no tokens.
//!
//! A [`storage::Location`] is a path or a URL, and what is written there appears whole or not at all. `storage::remote`
//! has the retries, the prefetching and the block cache for buckets. Long work runs through [`parallel`], and stops when
//! [`cancel`] says so. Every failure is an [`Error`], whose kind decides the exception in Python.

#[cfg(target_endian = "big")]
compile_error!("tokpack maps little-endian files straight into memory");

mod allocator;
pub mod cancel;
pub mod digest;
pub mod error;
pub mod fork;
pub mod memory;
pub mod parallel;
pub mod part;
pub mod storage;

pub use error::{Error, ErrorKind, Reason, Result};
