//! The order of a run that is planned in stages. `docs/format.md` specifies it.
//!
//! Each `source` is packed a window at a time, as its rows are needed, and a `mix` says whose row comes next. So a row
//! is found by a `walk` from an earlier position. A `course` keeps some positions, from which later walks start.

mod course;
mod mix;
mod source;
mod walk;
mod walker;

pub use self::course::{Course, Cursor, Phase, Position};
pub use self::source::{Source, SourceSettings};
pub use self::walk::RunRow;
pub use self::walker::Walker;
