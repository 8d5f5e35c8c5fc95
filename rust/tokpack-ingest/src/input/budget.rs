//! Bounds the bytes of input that have been read and not yet written.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};
use tokpack_io::{Error, Result};

#[derive(Default)]
pub struct Budget {
    limit: usize,
    state: Mutex<State>,
    released: Condvar,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct State {
    tickets: BTreeSet<u64>,
    issued: u64,
    in_use: usize,
}

/// One block's share of a [`Budget`], given back on drop.
pub struct Lease<'a> {
    budget: &'a Budget,
    ticket: u64,
    held: Cell<usize>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn lease(&self) -> Lease<'_> {
        let mut state = self.state.lock();
        state.issued += 1;
        let ticket = state.issued;
        state.tickets.insert(ticket);
        Lease { budget: self, ticket, held: Cell::new(0) }
    }

    /// Makes every request fail from now on, which is how readers learn that the job has stopped.
    pub fn close(&self) {
        // Under the lock, no waiter is between its look and its wait.
        let _state = self.state.lock();
        self.is_closed.store(true, Relaxed);
        self.released.notify_all();
    }
}

impl Lease<'_> {
    /// Waits until the block may hold `bytes`. The oldest block never waits, so a record larger than
    /// the whole budget still goes through, alone.
    pub fn hold(&self, bytes: usize) -> Result<()> {
        let is_open = || !self.budget.is_closed.load(Relaxed);
        let more = bytes.saturating_sub(self.held.get());
        if more == 0 && is_open() {
            return Ok(());
        }
        let mut state = self.budget.state.lock();
        while is_open() {
            let oldest = state.tickets.first() == Some(&self.ticket);
            if oldest || state.in_use + more <= self.budget.limit {
                state.in_use += more;
                self.held.set(bytes);
                return Ok(());
            }
            self.budget.released.wait(&mut state);
        }
        Err(Error::interrupted())
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.budget.state.lock();
        state.tickets.remove(&self.ticket);
        state.in_use -= self.held.get();
        self.budget.released.notify_all();
    }
}
