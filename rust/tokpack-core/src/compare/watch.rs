//! Long work on other threads, while the caller's thread shows its progress and listens for Ctrl-C.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use crate::{Error, Result, parallel};

const POLL: Duration = Duration::from_millis(50);
/// A thread takes this many items at a time, or fewer where that would leave others idle.
const MAX_TASK: usize = 1 << 14;
/// Progress is shared in steps of this many tokens, since every thread writes to one counter.
const REPORT_TOKENS: usize = 1 << 18;

#[derive(Default)]
pub struct Watch {
    documents: AtomicU64,
    is_stopped: AtomicBool,
}

impl Watch {
    pub(super) fn check(&self) -> Result<()> {
        if self.is_stopped.load(Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Has `work` fill `results` on all cores, a stretch at a time. It gets the stretch's indices and their results.
    pub(super) fn fill<T: Send>(
        &self,
        results: &mut [T],
        work: impl Fn(Range<usize>, &mut [T], &mut Meter) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = parallel::available_threads();
        let task = (results.len() / (16 * threads)).clamp(1, MAX_TASK);
        let tasks = parallel::ranges(results.len(), task).zip(results.chunks_mut(task));
        parallel::try_map(tasks, threads, |(indices, results)| {
            let mut meter = Meter { watch: self, documents: 0, tokens: 0 };
            work(indices, results, &mut meter)?;
            meter.report()
        })
        .map(drop)
    }
}

/// One thread's count of what it has read.
pub(super) struct Meter<'a> {
    watch: &'a Watch,
    documents: u64,
    tokens: usize,
}

impl Meter<'_> {
    /// Fails once the work is to stop.
    #[inline]
    pub fn count_document(&mut self, tokens: usize) -> Result<()> {
        self.documents += 1;
        self.tokens += tokens;
        if self.tokens < REPORT_TOKENS { Ok(()) } else { self.report() }
    }

    fn report(&mut self) -> Result<()> {
        self.watch.documents.fetch_add(std::mem::take(&mut self.documents), Relaxed);
        self.tokens = 0;
        self.watch.check()
    }
}

/// Runs `work`, and meanwhile calls `report` with the number of documents read. If that fails, the work is stopped.
pub fn watched<T: Send>(
    work: impl FnOnce(&Watch) -> Result<T> + Send,
    report: impl Fn(u64) -> Result<()>,
) -> Result<T> {
    let watch = &Watch::default();
    let (sender, done) = channel();
    std::thread::scope(|scope| {
        scope.spawn(move || sender.send(work(watch)).is_ok());
        loop {
            match done.recv_timeout(POLL) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => {
                    report(watch.documents.load(Relaxed)).inspect_err(|_| watch.is_stopped.store(true, Relaxed))?;
                }
                // The scope passes the thread's panic on.
                Err(RecvTimeoutError::Disconnected) => return Err(Error::interrupted()),
            }
        }
    })
}
