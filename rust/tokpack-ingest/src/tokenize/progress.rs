//! What a running job shares with its caller: how far it is, and whether it should stop.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use tokpack_io::{Error, Result};

use crate::input::Budget;

/// Python polls it as a dict.
#[derive(Default, Serialize)]
pub struct Progress {
    #[serde(skip)]
    pub(super) budget: Budget,
    #[serde(skip)]
    failure: Mutex<Option<(Error, Instant)>>,
    /// Zero for a stream.
    pub(super) total_bytes: Counter,
    pub(super) bytes: Counter,
    pub(super) records: Counter,
    pub(super) tokens: Counter,
    pub(super) units_reused: Counter,
    pub(super) units_written: Counter,
    /// Summed over threads: reading, encoding and writing blocks.
    pub(super) work_ns: Counter,
    /// Summed over units: the steps that one thread at a time can do for a unit.
    pub(super) serial_ns: Counter,
}

#[derive(Default, Serialize)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    /// Runs `work`, and adds the nanoseconds that it takes.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.add(start.elapsed().as_nanos() as u64);
        result
    }
}

impl Progress {
    pub fn new(threads: usize) -> Self {
        Self { budget: Budget::new((16 + 8 * threads) << 20), ..Self::default() }
    }

    /// Stops the job. The first cause is the one reported.
    pub fn stop(&self, cause: Error) {
        self.failure.lock().get_or_insert((cause, Instant::now()));
        self.budget.close();
    }

    /// Returns how long ago the job failed or was cancelled, if it was.
    pub fn stopped_for(&self) -> Option<Duration> {
        self.failure.lock().as_ref().map(|(_, since)| since.elapsed())
    }

    /// Fails with the cause, if the job has been stopped.
    pub fn check(&self) -> Result<()> {
        self.failure.lock().as_ref().map_or(Ok(()), |(cause, _)| Err(cause.clone()))
    }
}
