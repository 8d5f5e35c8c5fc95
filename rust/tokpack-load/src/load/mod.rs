//! Which row comes at each position of a run, and the batches that hold those rows.

mod batches;
mod blend;
mod fetching;
mod orders;
mod prefetch;

pub use self::batches::{Layout, Order, PlacedRow, Stretch};
pub use self::blend::{Blend, BlendSource};
pub use self::orders::{BlendedPlans, SharedWalker};
pub use self::prefetch::{Built, Prefetcher, Request};
