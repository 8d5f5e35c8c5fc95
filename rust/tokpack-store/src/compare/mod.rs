//! Compares documents with each other, and with other texts.

mod duplicates;
mod items;
mod near;
mod overlaps;
mod prompts;
mod words;

use std::ops::Range;

use tokpack_io::{Result, cancel, parallel};

pub use self::duplicates::{MAX_IN_MEMORY, content_hashes, duplicates};
pub use self::near::{Clusters, MAX_SIGNATURES_IN_MEMORY, Search, clusters, save_signatures};
pub use self::overlaps::{MAX_WORDS, Needles, overlaps};
pub use self::prompts::prompt_hashes;

/// A thread takes this many items at a time, or fewer where that would leave others idle.
const MAX_TASK: usize = 1 << 14;

fn task_size(items: usize) -> usize {
    (items / (16 * parallel::available_threads())).clamp(1, MAX_TASK)
}

/// Has `work` fill `results` on all cores, a stretch at a time. It gets the stretch's indices and their results.
fn fill<T: Send>(results: &mut [T], work: impl Fn(Range<usize>, &mut [T]) -> Result<()> + Sync) -> Result<()> {
    let threads = parallel::available_threads();
    let task = task_size(results.len());
    let tasks = parallel::ranges(results.len(), task).zip(results.chunks_mut(task));
    parallel::try_map(tasks, threads, |(indices, results)| cancel::check().and_then(|()| work(indices, results)))
        .map(drop)
}
