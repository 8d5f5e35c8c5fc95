//! Plain JSONL by index, with no store: its records, and its documents, which are tokenized when they are read.

mod arrays;
mod documents;
mod file;
mod lines;

pub use self::documents::open_documents;
pub use self::lines::LineIndex;
