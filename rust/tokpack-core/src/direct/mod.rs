//! Training straight from the input, with no store: by index into JSONL, or as a stream.

mod arrays;
mod cursor;
mod documents;
mod lines;

pub use self::cursor::{Cursor, Position, Share, Window, WindowOptions};
pub use self::documents::open_documents;
pub use self::lines::LineIndex;
