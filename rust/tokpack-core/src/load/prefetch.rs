//! Threads that build batches ahead. They need nothing from the caller's thread, such as Python's lock.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::{Layout, Order, Stretch};
use crate::Result;
use crate::fork::between_forks;
use crate::memory::{Pool, Pooled};
use crate::pack::RowBuffers;

const THREADS: usize = 2;
const POLL: Duration = Duration::from_millis(50);

/// One rank's batch of one step.
pub struct Request {
    /// The positions of the step's rows, on all ranks.
    pub step: Range<u64>,
    /// Those that are this rank's.
    pub own: Range<u64>,
    /// The rows of the batch, which a short step fills up with padding.
    pub rows: usize,
}

pub struct Built {
    /// The ids, then the labels, then the positions of the batch's rows.
    pub memory: Pooled,
    pub layout: Layout,
    /// The rows of its step.
    pub stretch: Arc<dyn Stretch>,
}

fn build(order: &Arc<dyn Order>, request: Request, pool: &mut Pool) -> Result<Built> {
    let stretch = order.clone().stretch(request.step)?;
    let mut memory = pool.take(3 * request.rows * stretch.filler().seq_len())?;
    let layout = stretch.fill(request.own, RowBuffers::thirds(memory.items()))?;
    Ok(Built { memory, layout, stretch })
}

/// Requests go to a thread, and its batches come back.
type Channels = (Sender<Request>, Receiver<Result<Built>>);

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
    pub fn new(order: &Arc<dyn Order>) -> std::io::Result<Self> {
        let start = |_| {
            let (ask, asked) = channel();
            let (send, built) = channel();
            let order = order.clone();
            let mut pool = Pool::default();
            let deliver = move |request| between_forks(|| send.send(build(&order, request, &mut pool)).ok());
            let work = move || asked.iter().try_for_each(deliver);
            std::thread::Builder::new().name("tokpack".into()).spawn(work).map(|_| (ask, built))
        };
        let threads = (0..THREADS).map(start).collect::<std::io::Result<_>>()?;
        Ok(Self { threads, asked: 0, taken: 0, process: std::process::id() })
    }

    /// Has a batch built.
    pub fn ask(&mut self, request: Request) {
        // `take` reports a thread that is gone.
        let _ = self.threads[self.asked % THREADS].0.send(request);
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
