//! Threads that live for one call. A standing pool would hang in a forked data-loader worker.

use std::convert::Infallible;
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

/// Like [`try_map`], with a thread for each core. Counting the cores reads files, so one item is spared that.
pub fn try_map_on_all_cores<I, T, E>(items: I, work: impl Fn(I::Item) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
where
    I: ExactSizeIterator + Send,
    T: Send,
    E: Send,
{
    let threads = if items.len() > 1 { available_threads() } else { 1 };
    try_map(items, threads, work)
}

/// Cuts `0..count` into a share for each of a few threads, applies `work` to each, and returns the results in order.
pub fn map_shares<R: Send>(count: usize, work: impl Fn(Range<usize>) -> R + Sync) -> Vec<R> {
    // More would not pay for their start, in work as short as loading a tokenizer.
    const MAX_THREADS: usize = 8;
    let threads = available_threads().min(MAX_THREADS);
    let Ok(results) =
        try_map(ranges(count, count.div_ceil(threads).max(1)), threads, |share| Ok::<_, Infallible>(work(share)));
    results
}

/// Runs both at once, and returns their results.
pub fn join<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let first = scope.spawn(crate::cancel::inherited(first));
        let second = second();
        (first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second)
    })
}

/// `0..len` in consecutive ranges of `size`.
pub fn ranges(len: usize, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
    (0..len).step_by(size).map(move |start| start..len.min(start.saturating_add(size)))
}
