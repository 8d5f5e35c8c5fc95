//! What a running job shares with its caller: how far it is, and whether it should stop.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use tokpack_io::{Error, Result};

use crate::input::Budget;

#[derive(Default)]
pub struct Progress {
    pub(super) budget: Budget,
    failure: Mutex<Option<(Error, Instant)>>,
    pub(super) total_bytes: Counter,
    pub(super) bytes: Counter,
    pub(super) records: Counter,
    pub(super) tokens: Counter,
    pub(super) units_reused: Counter,
    pub(super) units_written: Counter,
    pub(super) work_ns: Counter,
    pub(super) serial_ns: Counter,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    /// Adds the nanoseconds that `work` takes.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.add(start.elapsed().as_nanos() as u64);
        result
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Serialize)]
pub struct Snapshot {
    /// Zero for a stream.
    pub total_bytes: u64,
    pub bytes: u64,
    pub records: u64,
    pub tokens: u64,
    pub units_reused: u64,
    pub units_written: u64,
    /// Summed over threads: reading, encoding and writing blocks.
    pub work_seconds: f64,
    /// Summed over units: the steps that one thread at a time can do for a unit.
    pub serial_seconds: f64,
}

impl Progress {
    pub fn new(threads: usize) -> Self {
        Self { budget: Budget::new((16 + 8 * threads) << 20), ..Self::default() }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            total_bytes: self.total_bytes.get(),
            bytes: self.bytes.get(),
            records: self.records.get(),
            tokens: self.tokens.get(),
            units_reused: self.units_reused.get(),
            units_written: self.units_written.get(),
            work_seconds: self.work_ns.get() as f64 / 1e9,
            serial_seconds: self.serial_ns.get() as f64 / 1e9,
        }
    }

    /// Stops the job. The first cause is the one reported.
    pub fn stop(&self, cause: Error) {
        self.failure.lock().get_or_insert((cause, Instant::now()));
        self.budget.close();
    }

    pub fn stopped_for(&self) -> Option<Duration> {
        self.failure.lock().as_ref().map(|(_, since)| since.elapsed())
    }

    /// Fails with the cause, if the job has been stopped.
    pub fn check(&self) -> Result<()> {
        self.failure.lock().as_ref().map_or(Ok(()), |(cause, _)| Err(cause.clone()))
    }
}
