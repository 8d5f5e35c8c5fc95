//! Cancels long work from another thread, and reports its progress.
//!
//! The work calls [`check`] often, wherever it is, and needs no handle for that: a thread knows its
//! [`CancelToken`], and passes it on to the threads that it starts.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use crate::{Error, Result};

/// How often a thread that waits looks whether it should stop.
pub const POLL: Duration = Duration::from_millis(50);

thread_local! {
    static CURRENT: RefCell<Option<Arc<CancelToken>>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub struct CancelToken {
    done: AtomicU64,
    total: AtomicU64,
    is_stopped: AtomicBool,
}

impl CancelToken {
    /// Runs `work` under this watch. It is for a thread's whole life, so nothing is put back afterwards.
    pub fn over<T>(self: Arc<Self>, work: impl FnOnce() -> T) -> T {
        CURRENT.set(Some(self));
        work()
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// The documents that the current pass has done, and all that it has. A total of 0 is unknown.
    pub fn progress(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }
}

/// Makes `work`, which a new thread is to run, part of this thread's.
pub fn inherited<T>(work: impl FnOnce() -> T + Send) -> impl FnOnce() -> T + Send {
    let cancel = CURRENT.with_borrow(Clone::clone);
    move || {
        CURRENT.set(cancel);
        work()
    }
}

fn with_current<T>(visit: impl FnOnce(&CancelToken) -> T) -> Option<T> {
    CURRENT.with_borrow(|cancel| cancel.as_deref().map(visit))
}

/// Fails once the work is to stop.
pub fn check() -> Result<()> {
    let is_stopped = with_current(|cancel| cancel.is_stopped.load(Relaxed));
    if is_stopped == Some(true) { Err(Error::interrupted()) } else { Ok(()) }
}

/// Starts a pass over that many documents.
pub fn begin_pass(documents: usize) {
    with_current(|cancel| {
        cancel.done.store(0, Relaxed);
        cancel.total.store(documents as u64, Relaxed);
    });
}

/// Counts documents as done.
pub fn advance(documents: usize) {
    with_current(|cancel| cancel.done.fetch_add(documents as u64, Relaxed));
}

/// Runs `work` on another thread, and meanwhile calls `report`. If that fails, the work is stopped.
pub fn cancellable<T: Send, E>(
    work: impl FnOnce() -> T + Send,
    report: impl Fn(&CancelToken) -> std::result::Result<(), E>,
) -> std::result::Result<T, E> {
    let cancel = Arc::new(CancelToken::default());
    let (running, ended) = channel::<()>();
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            // The channel closes when this is dropped, also by a panic.
            let _running = running;
            cancel.clone().over(work)
        });
        while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
            report(&cancel).inspect_err(|_| cancel.stop())?;
        }
        Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
