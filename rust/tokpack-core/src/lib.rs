//! Records to stored tokens to packed rows. This crate knows no Python.
//!
//! `input` reads records, `tokenize` encodes them into a `store`, `pack` lays a store's documents out in rows, and
//! `load` says which row comes when. `jsonl` indexes records, and `stream` gives documents with no store. Beneath them all, `storage`
//! reads and writes files and objects, and `watch` lets long work be followed and stopped.

#[cfg(target_endian = "big")]
compile_error!("tokpack maps little-endian files straight into memory");

mod allocator;
pub mod columns;
pub mod compare;
pub mod counts;
pub mod digest;
mod error;
pub mod export;
pub mod fork;
pub mod input;
pub mod jsonl;
pub mod load;
pub mod memory;
pub mod pack;
pub mod parallel;
pub mod part;
pub mod random;
pub mod run;
pub mod storage;
pub mod store;
pub mod stream;
pub mod texts_in_files;
pub mod tokenize;
pub mod watch;

pub use error::{Error, ErrorKind, Reason, Result};
