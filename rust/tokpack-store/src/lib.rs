//! Tokenized documents: writing and opening stores, views of them, and other tools' token files.
//!
//! [`Documents`] is all that later stages see. It is a list of shards with an optional selection, and carries its
//! [`Provenance`], so any view answers for its accounts and its [`Identity`]. A job writes shards into a [`Folder`], and
//! a [`Manifest`] finishes it. [`compare`] finds duplicates and overlaps. `docs/format.md` specifies the files.

mod columns;
pub mod compare;
mod counts;
mod store;
#[cfg(test)]
mod tests;

pub use columns::{ColumnType, MARGIN, Scalar, Values, late_change_of_type};
pub use counts::{Counts, Examples};
pub use store::*;
