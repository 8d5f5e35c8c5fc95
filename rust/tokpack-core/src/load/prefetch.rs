//! Threads that build batches ahead. They need nothing from the caller's thread, such as Python's lock.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::{Batches, Layout};
use crate::Result;
use crate::fork::between_forks;
use crate::memory::{Pool, Pooled};
use crate::pack::RowBuffers;

const THREADS: usize = 2;
const POLL: Duration = Duration::from_millis(50);

/// The ids, then the labels, then the positions of a batch's rows.
pub struct Built(pub Pooled, pub Layout);

/// Positions go to a thread, and its batches come back.
type Channels = (Sender<Range<u64>>, Receiver<Result<Built>>);

/// The threads take turns, so batches come in the order in which they were asked for. They end when this is dropped.
pub struct Prefetcher {
    threads: Vec<Channels>,
    asked: usize,
    taken: usize,
    process: u32,
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        // After a fork, a thread that is gone may hold a channel's lock.
        if self.process != std::process::id() {
            std::mem::forget(std::mem::take(&mut self.threads));
        }
    }
}

impl Prefetcher {
    /// Each batch has `rows` rows.
    pub fn new(batches: &Arc<Batches>, rows: usize) -> std::io::Result<Self> {
        let tokens = rows * batches.seq_len();
        let start = |_| {
            let (ask, asked) = channel();
            let (send, built) = channel();
            let batches = batches.clone();
            let pool = Pool::new(3 * tokens);
            let build = move |positions| {
                let mut memory = pool.take()?;
                let layout = batches.fill(positions, RowBuffers::thirds(memory.items()))?;
                Ok(Built(memory, layout))
            };
            let deliver = move |positions| between_forks(|| send.send(build(positions)).ok());
            let work = move || asked.iter().try_for_each(deliver);
            std::thread::Builder::new().name("tokpack".into()).spawn(work).map(|_| (ask, built))
        };
        let threads = (0..THREADS).map(start).collect::<std::io::Result<_>>()?;
        Ok(Self { threads, asked: 0, taken: 0, process: std::process::id() })
    }

    /// Has a batch built from the rows at these positions of the blend.
    pub fn ask(&mut self, positions: Range<u64>) {
        // `take` reports a thread that is gone.
        let _ = self.threads[self.asked % THREADS].0.send(positions);
        self.asked += 1;
    }

    /// Waits for the next batch. `check` is called meanwhile, and may end the wait.
    pub fn take(&mut self, check: &dyn Fn() -> Result<()>) -> Result<Built> {
        loop {
            match self.threads[self.taken % THREADS].1.recv_timeout(POLL) {
                Ok(built) => {
                    self.taken += 1;
                    return built;
                }
                Err(RecvTimeoutError::Timeout) => check()?,
                Err(RecvTimeoutError::Disconnected) => panic!("a thread that builds batches has panicked"),
            }
        }
    }
}
