//! Lays documents out in rows of one length.
//!
//! [`pack()`] turns lengths into a [`Plan`], which is only an index, and a [`RowBuilder`] fills rows from it. A run has no
//! plan, and packs a window at a time as [`PackedSpans`]. [`Overflow`] decides for all of them what becomes of a long
//! document. [`export`] and [`parquet_export`] write other tools' formats, [`micro_batches`] deals rollouts to ranks, and
//! [`random`] is the generator behind every order.

pub mod export;
pub mod micro_batches;
mod pack;
pub mod parquet_export;
pub mod random;

pub use pack::*;
