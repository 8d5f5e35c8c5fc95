//! Threads that live for one call, to load a tokenizer on all cores.

use std::panic::resume_unwind;

/// More would not pay for their start.
const MAX_THREADS: usize = 8;
const MIN_ITEMS_PER_THREAD: usize = 4096;

/// Runs both at once.
pub(crate) fn join<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        (first.join().unwrap_or_else(|panic| resume_unwind(panic)), second)
    })
}

/// Applies `work` to consecutive chunks of `items`, each with the index of its first, and returns the results in order.
pub(crate) fn map_chunks<T: Sync, R: Send>(items: &[T], work: impl Fn(usize, &[T]) -> R + Sync) -> Vec<R> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let size = items.len().div_ceil(threads).max(MIN_ITEMS_PER_THREAD);
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |(index, chunk)| scope.spawn(move || work(index * size, chunk));
        let running: Vec<_> = items.chunks(size).enumerate().map(spawn).collect();
        running.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}
