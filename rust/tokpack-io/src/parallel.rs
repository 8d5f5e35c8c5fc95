//! Threads that live for one call. A standing pool would hang in a forked data-loader worker.

use std::ops::Range;

use parking_lot::Mutex;

pub fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Applies `work` to every item on up to `threads` threads, and returns the results in order.
/// After an error no further item is begun, and the error of the earliest item is returned.
pub fn try_map<I, T, E>(items: I, threads: usize, work: impl Fn(I::Item) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
where
    I: ExactSizeIterator + Send,
    T: Send,
    E: Send,
{
    let threads = threads.min(items.len());
    if threads <= 1 {
        return items.map(work).collect();
    }
    let queue = Mutex::new(Some(items.enumerate()));
    let results = Mutex::new(Vec::new());
    let next = || queue.lock().as_mut()?.next();
    let drain = || {
        while let Some((index, item)) = next() {
            let result = work(item);
            if result.is_err() {
                queue.lock().take();
            }
            results.lock().push((index, result));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            drop(scope.spawn(crate::cancel::inherited(drain)));
        }
        drain();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// `0..len` in consecutive ranges of `size`.
pub fn ranges(len: usize, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
    (0..len).step_by(size).map(move |start| start..len.min(start.saturating_add(size)))
}
