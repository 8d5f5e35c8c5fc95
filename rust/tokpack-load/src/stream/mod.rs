//! Documents straight from the input files, in order, with no store and no index.

mod cursor;

pub use self::cursor::{Cursor, Position, Share, Window, WindowOptions};
