//! Makes a fork wait for the threads that are reading documents.
//!
//! A child has only the thread that forked, so a lock that any other held then is never released. The gate is made of
//! atomics for the same reason: a lock of its own could be caught in that state.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

const POLL: Duration = Duration::from_micros(200);

static READERS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

struct Reading;

impl Reading {
    fn begin() -> Self {
        READERS.fetch_add(1, SeqCst);
        Self
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        READERS.fetch_sub(1, SeqCst);
    }
}

/// Runs `work` at a time when the process does not fork. It must neither call this again nor wait for Python.
pub fn between_forks<T>(work: impl FnOnce() -> T) -> T {
    loop {
        // Counted first, so that either the fork sees this reader or this reader sees the fork.
        let reading = Reading::begin();
        if FORKS.load(SeqCst) == 0 {
            return work();
        }
        drop(reading);
        sleep(POLL);
    }
}

/// Holds new readers back, and waits for those that are at work.
pub fn before() {
    FORKS.fetch_add(1, SeqCst);
    while READERS.load(SeqCst) > 0 {
        sleep(POLL);
    }
}

pub fn after_in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

pub fn after_in_child() {
    FORKS.store(0, SeqCst);
    READERS.store(0, SeqCst);
}
