//! Bounds the bytes of input that have been read and not yet written.

use std::collections::BTreeMap;

use parking_lot::{Condvar, Mutex};
use tokpack_io::{Error, Result};

#[derive(Default)]
pub struct Budget {
    limit: usize,
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    leases: BTreeMap<u64, usize>,
    issued: u64,
    in_use: usize,
    closed: bool,
}

/// One block's share of a [`Budget`], given back on drop.
pub struct Lease<'a> {
    budget: &'a Budget,
    ticket: u64,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn lease(&self) -> Lease<'_> {
        let mut state = self.state.lock();
        state.issued += 1;
        let ticket = state.issued;
        state.leases.insert(ticket, 0);
        Lease { budget: self, ticket }
    }

    /// Makes every request fail from now on, which is how readers learn that the job has stopped.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.released.notify_all();
    }
}

impl Lease<'_> {
    /// Waits until the block may hold `bytes`. The oldest block never waits, so a record larger than
    /// the whole budget still goes through, alone.
    pub fn hold(&self, bytes: usize) -> Result<()> {
        let mut state = self.budget.state.lock();
        let more = bytes.saturating_sub(state.leases[&self.ticket]);
        while !state.closed {
            let oldest = state.leases.keys().next() == Some(&self.ticket);
            if oldest || more == 0 || state.in_use + more <= self.budget.limit {
                state.in_use += more;
                *state.leases.entry(self.ticket).or_default() += more;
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
        state.in_use -= state.leases.remove(&self.ticket).unwrap_or(0);
        self.budget.released.notify_all();
    }
}
