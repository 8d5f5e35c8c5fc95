//! Fetches many ranges at once, before they are read.
//!
//! [`Wanted`] ranges are started, and become [`Coming`] and then [`Fetched`]. While a thread holds those, its reads of
//! the objects are served from them. So the code that reads documents is the same for a disk and for a bucket.

use std::cell::RefCell;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::cached::CachedObject;
use super::network::Arrival;
use super::ranges::joined;
use crate::Result;
use crate::error::Doing;

thread_local! {
    static HELD: RefCell<Vec<Fetched>> = const { RefCell::new(Vec::new()) };
}

/// Some bytes of an object, or their requests.
struct Stretch<T> {
    object: Arc<CachedObject>,
    start: u64,
    bytes: T,
}

#[derive(Default)]
pub struct Wanted(Vec<(Arc<CachedObject>, Range<u64>)>);

#[derive(Default)]
pub struct Coming(Vec<Stretch<io::Result<Arrival>>>);

/// In the order of their objects' addresses, and then of their starts.
#[derive(Clone, Default)]
pub struct Fetched(Arc<[Stretch<Vec<u8>>]>);

/// While this lives, its thread reads from what was fetched.
pub struct Held(Fetched, PhantomData<*const ()>);

impl Wanted {
    /// The range must lie within the object.
    pub fn add(&mut self, object: &Arc<CachedObject>, range: Range<u64>) {
        self.0.push((object.clone(), range));
    }

    /// Sends the requests, with ranges that are near each other joined. It does not wait.
    pub fn start(mut self) -> Coming {
        self.0.sort_unstable_by_key(|(object, range)| (Arc::as_ptr(object), range.start));
        let mut stretches = Vec::new();
        for of_one in self.0.chunk_by(|(one, _), (other, _)| Arc::ptr_eq(one, other)) {
            let object = &of_one[0].0;
            let mut connection = None;
            for range in joined(of_one.iter().map(|(_, range)| range.clone())) {
                let start = range.start;
                stretches.push(Stretch { object: object.clone(), start, bytes: object.start(range, &mut connection) });
            }
        }
        Coming(stretches)
    }
}

impl Coming {
    pub fn wait(self) -> Result<Fetched> {
        let mut stretches = Vec::with_capacity(self.0.len());
        for Stretch { object, start, bytes } in self.0 {
            let bytes = bytes.and_then(Arrival::wait).doing("read", object.url())?;
            stretches.push(Stretch { object, start, bytes });
        }
        Ok(Fetched(stretches.into()))
    }
}

impl Fetched {
    pub fn hold(&self) -> Held {
        HELD.with_borrow_mut(|held| held.push(self.clone()));
        Held(self.clone(), PhantomData)
    }

    fn bytes(&self, object: &Arc<CachedObject>, range: &Range<u64>) -> Option<&[u8]> {
        let wanted = (Arc::as_ptr(object), range.start);
        let after = self.0.partition_point(|stretch| (Arc::as_ptr(&stretch.object), stretch.start) <= wanted);
        let stretch = self.0[..after].last().filter(|stretch| Arc::ptr_eq(&stretch.object, object))?;
        stretch.bytes.get((range.start - stretch.start) as usize..(range.end - stretch.start) as usize)
    }
}

impl Drop for Held {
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
