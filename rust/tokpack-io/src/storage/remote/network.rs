//! The threads that carry one process's requests, and the waits for them.

use std::io;
use std::pin::pin;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinHandle;

use super::retry::permanent_error;
use crate::{cancel, parallel};

/// At 30 ms each, that is 4,000 a second. Each takes a socket, and a process often may have only 1,024 files.
const MAX_REQUESTS: usize = 128;
const BLOCK_LOCKS: usize = 4096;

pub(super) struct Network {
    process: u32,
    runtime: Runtime,
    requests: Semaphore,
    blocks: Vec<Mutex<()>>,
}

impl Network {
    /// It is never dropped, as that would wait for threads that a forked process does not have.
    pub fn start() -> io::Result<&'static Self> {
        let threads = parallel::available_threads().div_ceil(4);
        Ok(Box::leak(Box::new(Self {
            process: std::process::id(),
            runtime: Builder::new_multi_thread().worker_threads(threads).enable_all().build()?,
            requests: Semaphore::new(MAX_REQUESTS),
            blocks: std::iter::repeat_with(Mutex::default).take(BLOCK_LOCKS).collect(),
        })))
    }

    pub fn is_of_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Requests get their turns in the order in which they ask.
    pub async fn turn_to_send(&self) -> impl Sized {
        self.requests.acquire().await
    }

    /// Keeps a block from being fetched several times at once.
    pub async fn turn_at_block(&self, key: u128) -> impl Sized {
        self.blocks[key as usize % BLOCK_LOCKS].lock().await
    }

    /// Fails only if this thread's work is stopped meanwhile.
    pub fn wait_for<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        self.runtime.block_on(async {
            let mut work = pin!(work);
            loop {
                match tokio::time::timeout(cancel::POLL, &mut work).await {
                    Ok(result) => return Ok(result),
                    Err(_) => cancel::check().map_err(|stop| permanent_error(stop.to_string()))?,
                }
            }
        })
    }

    /// Gives `work` that long, even after a stop, and ignores what comes of it.
    pub fn try_briefly(&self, limit: Duration, work: impl Future) {
        self.runtime.block_on(async { drop(tokio::time::timeout(limit, work).await) });
    }

    pub fn download(&'static self, work: impl Future<Output = io::Result<Vec<u8>>> + Send + 'static) -> Download {
        Download { network: self, task: self.runtime.spawn(work) }
    }
}

/// Bytes that are on their way. Dropping it calls the requests off.
pub(super) struct Download {
    network: &'static Network,
    task: JoinHandle<io::Result<Vec<u8>>>,
}

impl Download {
    /// False after a fork, where nothing would ever answer it.
    pub fn is_alive(&self) -> bool {
        self.network.is_of_this_process()
    }

    pub fn wait(mut self) -> io::Result<Vec<u8>> {
        self.network.wait_for(&mut self.task)??
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if self.is_alive() {
            self.task.abort();
        }
    }
}

/// The bytes of a range, or their requests.
pub(super) enum PendingBytes {
    Ready(Vec<u8>),
    InFlight(Download),
}

impl PendingBytes {
    pub fn wait(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Ready(bytes) => Ok(bytes),
            Self::InFlight(download) => download.wait(),
        }
    }
}
