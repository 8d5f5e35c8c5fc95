//! Fetches many ranges at once, before they are read.
//!
//! [`RangeRequests`] become [`PendingRanges`] and then [`FetchedRanges`]. While a thread pins those, its reads of the
//! objects are served from them. So the code that reads documents is the same for a disk and for a bucket.

use std::cell::RefCell;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::cached::CachedObject;
use super::network::PendingBytes;
use super::ranges::joined;
use crate::Result;
use crate::error::IoContext;

thread_local! {
    static HELD: RefCell<Vec<FetchedRanges>> = const { RefCell::new(Vec::new()) };
}

/// Some bytes of an object, or their requests.
struct ObjectRange<T> {
    object: Arc<CachedObject>,
    start: u64,
    bytes: T,
}

#[derive(Default)]
pub struct RangeRequests(Vec<(Arc<CachedObject>, Range<u64>)>);

#[derive(Default)]
pub struct PendingRanges(Vec<ObjectRange<io::Result<PendingBytes>>>);

/// In the order of their objects' addresses, and then of their starts.
#[derive(Clone, Default)]
pub struct FetchedRanges(Arc<[ObjectRange<Vec<u8>>]>);

/// While this lives, its thread reads from what was fetched.
pub struct PinnedRanges(FetchedRanges, PhantomData<*const ()>);

impl RangeRequests {
    /// The range must lie within the object.
    pub fn add(&mut self, object: &Arc<CachedObject>, range: Range<u64>) {
        self.0.push((object.clone(), range));
    }

    /// Sends the requests, with ranges that are near each other joined. It does not wait.
    pub fn start(mut self) -> PendingRanges {
        self.0.sort_unstable_by_key(|(object, range)| (Arc::as_ptr(object), range.start));
        let mut object_ranges = Vec::new();
        for of_one in self.0.chunk_by(|(one, _), (other, _)| Arc::ptr_eq(one, other)) {
            let object = &of_one[0].0;
            let mut connection = None;
            for range in joined(of_one.iter().map(|(_, range)| range.clone())) {
                let start = range.start;
                object_ranges.push(ObjectRange {
                    object: object.clone(),
                    start,
                    bytes: object.start(range, &mut connection),
                });
            }
        }
        PendingRanges(object_ranges)
    }
}

impl PendingRanges {
    pub fn wait(self) -> Result<FetchedRanges> {
        let mut object_ranges = Vec::with_capacity(self.0.len());
        for ObjectRange { object, start, bytes } in self.0 {
            let bytes = bytes.and_then(PendingBytes::wait).io_context("read", object.url())?;
            object_ranges.push(ObjectRange { object, start, bytes });
        }
        Ok(FetchedRanges(object_ranges.into()))
    }
}

impl FetchedRanges {
    pub fn hold(&self) -> PinnedRanges {
        HELD.with_borrow_mut(|held| held.push(self.clone()));
        PinnedRanges(self.clone(), PhantomData)
    }

    fn bytes(&self, object: &Arc<CachedObject>, range: &Range<u64>) -> Option<&[u8]> {
        let wanted = (Arc::as_ptr(object), range.start);
        let after =
            self.0.partition_point(|object_range| (Arc::as_ptr(&object_range.object), object_range.start) <= wanted);
        let object_range = self.0[..after].last().filter(|object_range| Arc::ptr_eq(&object_range.object, object))?;
        object_range.bytes.get((range.start - object_range.start) as usize..(range.end - object_range.start) as usize)
    }
}

impl Drop for PinnedRanges {
    fn drop(&mut self) {
        HELD.with_borrow_mut(|held| {
            let own = held.iter().rposition(|fetched| Arc::ptr_eq(&fetched.0, &self.0.0));
            own.map(|index| held.remove(index))
        });
    }
}

pub(super) fn held_bytes(object: &Arc<CachedObject>, range: &Range<u64>) -> Option<Vec<u8>> {
    HELD.with_borrow(|held| held.iter().find_map(|fetched| fetched.bytes(object, range)).map(Vec::from))
}
