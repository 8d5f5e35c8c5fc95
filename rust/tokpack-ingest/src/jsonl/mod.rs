//! The index of plain JSONL, by which any record can be read.

mod arrays;
mod lines;

pub use self::lines::index_lines;
