//! Threads that live for one call, to load a tokenizer on all cores.

use std::ops::Range;
use std::panic::resume_unwind;

/// More would not pay for their start.
const MAX_THREADS: usize = 8;

/// Runs both at once.
pub(crate) fn join<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        (first.join().unwrap_or_else(|panic| resume_unwind(panic)), second)
    })
}

/// Cuts `0..count` into a share for each thread, applies `work` to each, and returns the results in order.
pub(crate) fn map_shares<R: Send>(count: usize, work: impl Fn(Range<usize>) -> R + Sync) -> Vec<R> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let size = count.div_ceil(threads).max(1);
    let work_from = |start: usize| work(start..count.min(start + size));
    std::thread::scope(|scope| {
        let spawn = |start| scope.spawn(move || work_from(start));
        let running: Vec<_> = (size..count).step_by(size).map(spawn).collect();
        let others = running.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        std::iter::once(work_from(0)).chain(others).collect()
    })
}
