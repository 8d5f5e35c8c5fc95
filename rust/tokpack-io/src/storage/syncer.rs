//! Syncs a file on a thread of its own while others write to it, so that the last sync finds little left.
//!
//! Only starting the writeback is not enough. A disk with a cache of its own, as most virtual ones have, takes the
//! pages at once and leaves its work for the first sync, and no other write gets through until that ends.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

/// Writers wait once they are this many requests ahead, which bounds the time that a stop takes on a slow disk.
const MAX_REQUESTS: usize = 4;

/// If it is dropped, its thread ends after the sync that it is in.
pub(super) struct Syncer {
    requests: SyncSender<()>,
    thread: JoinHandle<io::Result<()>>,
}

impl Syncer {
    pub fn start(file: Arc<File>) -> io::Result<Self> {
        let (requests, queue) = sync_channel(MAX_REQUESTS);
        let thread = std::thread::Builder::new().name("tokpack-sync".into()).spawn(move || {
            while queue.recv().is_ok() {
                // One sync serves all who have asked so far.
                queue.try_iter().for_each(drop);
                file.sync_data()?;
            }
            Ok(())
        })?;
        Ok(Self { requests, thread })
    }

    pub fn request(&self) {
        // The thread has ended only if it has failed, which `finish` reports.
        let _ = self.requests.send(());
    }

    /// Waits for the syncs that were asked for. The system reports a failed write only once, so no later sync would.
    pub fn finish(self) -> io::Result<()> {
        drop(self.requests);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_sync_is_reported_and_holds_no_writer_up() {
        // A pipe cannot be synced.
        let (_, pipe) = io::pipe().unwrap();
        let syncer = Syncer::start(File::from(std::os::fd::OwnedFd::from(pipe)).into()).unwrap();
        for _ in 0..10 * MAX_REQUESTS {
            syncer.request();
        }
        assert!(syncer.finish().is_err());
    }
}
