//! Records to stored tokens to packed rows. This crate knows no Python.
//!
//! `input` reads records, `pipeline` encodes them into a `store`, `pack` lays a store's documents
//! out in rows, and `order` says which row comes when.

#[cfg(target_endian = "big")]
compile_error!("tokpack maps little-endian files straight into memory");

pub mod counts;
pub mod digest;
pub mod direct;
mod error;
pub mod files;
pub mod input;
pub mod memory;
pub mod order;
pub mod pack;
pub mod parallel;
pub mod pipeline;
mod random;
pub mod remote;
pub mod scan;
pub mod store;

pub use error::{Error, Result};
