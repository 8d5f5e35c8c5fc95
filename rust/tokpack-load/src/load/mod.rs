//! Which row comes at each position of a run, and the batches that hold those rows.

mod batches;
mod blend;
mod fetching;
mod orders;
mod prefetch;

pub use self::batches::{Layout, Order, PlacedRow, ResolvedRows};
pub use self::blend::{Blend, BlendSource};
pub use self::orders::{BlendedPlans, SharedRun};
pub use self::prefetch::{BuiltBatch, Prefetcher, Request};
