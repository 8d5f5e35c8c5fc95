//! Shares the blocks of some units among threads.
//!
//! A thread takes the reader of the earliest unit that has one free, gets a block, and gives the reader
//! back. So all threads work on one plain file, and on as many compressed files as it takes to feed them.
//! A unit that has a further shard is opened again for that, once the one before is written.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use tokpack_io::{Error, Result, cancel};
use tokpack_store::{Dtype, Folder, Receipt, ShardLayout, ShardWriter};

use super::Progress;
use super::records::{RecordEncoder, Scratch};
use super::unit::{BlockWork, ShardAssembler, Task};
use crate::input::{Lease, Part, Reader};

/// File systems let one thread at a time write to a file, so more than this would queue there.
const MAX_THREADS_ON_A_UNIT: usize = 8;
/// Each open unit holds up to four files open.
const MAX_OPEN_UNITS: usize = 32;

pub(super) struct Workers<'a> {
    pub records: &'a RecordEncoder,
    pub folder: &'a Folder,
    pub progress: &'a Progress,
    pub dtype: Dtype,
    pub threads: usize,
}

pub(super) type Reading<'r> = Box<dyn Reader + 'r>;

struct OpenUnit<'a, 'r> {
    /// None while a thread is reading, and after the end.
    reader: Option<Reading<'r>>,
    has_ended: bool,
    /// After the end, the reader of the unit's next shard.
    rest: Option<Reading<'r>>,
    next_block: u64,
    threads: usize,
    parts: Arc<[Part]>,
    assembly: Arc<Mutex<ShardAssembler<'a>>>,
}

#[derive(Default)]
struct State<'a, 'r> {
    unopened: VecDeque<(Task, Reading<'r>)>,
    open: BTreeMap<usize, OpenUnit<'a, 'r>>,
    written: VecDeque<ShardAssembler<'a>>,
    receipts: Vec<(usize, Receipt)>,
    #[allow(clippy::vec_box)]
    spare: Vec<Box<BlockWork>>,
    stopped: bool,
}

struct Shared<'a, 'r> {
    state: Mutex<State<'a, 'r>>,
    for_workers: Condvar,
    for_publishers: Condvar,
}

struct Claim<'a, 'r> {
    unit: usize,
    number: u64,
    reader: Reading<'r>,
    work: Box<BlockWork>,
    parts: Arc<[Part]>,
    assembly: Arc<Mutex<ShardAssembler<'a>>>,
}

impl<'a> Workers<'a> {
    fn layout(&self) -> ShardLayout<'a> {
        let records = self.records;
        ShardLayout {
            dtype: self.dtype,
            has_masks: records.shape.has_masks(),
            has_groups: records.has_groups(),
            columns: &records.columns,
            token_columns: &records.token_columns,
        }
    }

    /// Returns the receipts of the tasks' shards, with their units' indices, in any order.
    pub fn run<'r>(&self, tasks: Vec<(Task, Reading<'r>)>) -> Result<Vec<(usize, Receipt)>> {
        let publishers = (self.threads / 4).max(2);
        let state = State { unopened: tasks.into(), ..State::default() };
        let shared = Shared { state: Mutex::new(state), for_workers: Condvar::new(), for_publishers: Condvar::new() };
        let guarded = |role: fn(&Self, &Shared<'a, 'r>) -> Result<()>| {
            let (cause, panic) = match catch_unwind(AssertUnwindSafe(|| role(self, &shared))) {
                Ok(Ok(())) => return,
                Ok(Err(error)) => (error, None),
                Err(panic) => (Error::interrupted(), Some(panic)),
            };
            self.progress.stop(cause);
            let mut state = shared.state.lock();
            state.stopped = true;
            shared.for_workers.notify_all();
            shared.for_publishers.notify_all();
            drop(state);
            if let Some(panic) = panic {
                resume_unwind(panic)
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..publishers {
                drop(scope.spawn(cancel::inherited(|| guarded(Self::publish_units))));
            }
            for _ in 1..self.threads {
                drop(scope.spawn(cancel::inherited(|| guarded(Self::encode_blocks))));
            }
            guarded(Self::encode_blocks);
        });
        self.progress.check()?;
        Ok(shared.state.into_inner().receipts)
    }

    /// The loop of one worker thread: reads a block of records, encodes it, and writes the blocks that are next in
    /// order.
    fn encode_blocks<'r>(&self, shared: &Shared<'a, 'r>) -> Result<()> {
        let mut scratch = Scratch::default();
        let progress = self.progress;
        while let Some(Claim { unit, number, mut reader, mut work, parts, assembly }) = self.claim(shared)? {
            let lease = progress.budget.lease();
            lease.hold(0)?;
            let read = progress.serial_ns.time(|| reader.next(&mut work.block, &lease));
            let has_next_shard = matches!(read, Ok(false)) && reader.next_shard(&lease);
            shared.change(unit, |open| match read {
                Ok(true) if !open.has_ended => open.reader = Some(reader),
                Ok(false) if has_next_shard => (open.has_ended, open.rest) = (true, Some(reader)),
                _ => open.has_ended = true,
            });
            let mut done = Vec::new();
            let mut is_full = false;
            if !matches!(read, Ok(false)) {
                let mut encode = |work: &mut BlockWork, limit, lease: &Lease| {
                    work.encode(self.records, &parts, &mut scratch, self.dtype, limit, lease)
                };
                progress.work_ns.time(|| match read {
                    Ok(_) => encode(&mut work, u64::MAX, &lease),
                    Err(error) => work.fail(error),
                });
                let mut locked = assembly.lock();
                let ready = progress.serial_ns.time(|| locked.add(number, work, lease, encode))?;
                is_full = locked.is_full();
                drop(locked);
                scratch.trim();
                for (slot, mut work, _lease) in ready {
                    progress.work_ns.time(|| slot.write(&work.batch))?;
                    progress.bytes.add(work.input_bytes);
                    progress.records.add(work.counts.records);
                    progress.tokens.add(work.counts.tokens);
                    work.block.clear();
                    work.clear_results();
                    done.push(work);
                }
            }
            drop(assembly);
            shared.leave(unit, done, is_full);
        }
        Ok(())
    }

    /// Waits for a unit to read from. Returns None when all are read.
    fn claim<'r>(&self, shared: &Shared<'a, 'r>) -> Result<Option<Claim<'a, 'r>>> {
        let is_all_read = |open: &OpenUnit| open.has_ended && open.rest.is_none();
        let mut guard = shared.state.lock();
        loop {
            let state = &mut *guard;
            if state.stopped || state.unopened.is_empty() && state.open.values().all(is_all_read) {
                return Ok(None);
            }
            let may_open = !state.unopened.is_empty() && state.open.len() + state.written.len() < MAX_OPEN_UNITS;
            for (&unit, open) in &mut state.open {
                if let Some(reader) = open.reader.take_if(|_| open.threads < MAX_THREADS_ON_A_UNIT || !may_open) {
                    let number = open.next_block;
                    open.next_block += 1;
                    open.threads += 1;
                    let work = state.spare.pop().unwrap_or_default();
                    return Ok(Some(Claim {
                        unit,
                        number,
                        reader,
                        work,
                        parts: open.parts.clone(),
                        assembly: open.assembly.clone(),
                    }));
                }
            }
            if may_open && let Some((task, reader)) = state.unopened.pop_front() {
                let (index, parts) = (task.index, task.parts.as_slice().into());
                let writer = ShardWriter::new(self.folder, &self.layout())?;
                let assembly = Arc::new(Mutex::new(ShardAssembler::new(task, &self.records.options.files, writer)));
                let unit = OpenUnit {
                    reader: Some(reader),
                    has_ended: false,
                    rest: None,
                    next_block: 0,
                    threads: 0,
                    parts,
                    assembly,
                };
                state.open.insert(index, unit);
            } else {
                shared.for_workers.wait(&mut guard);
            }
        }
    }

    /// Syncing waits on the disk, so it has threads of its own. Units that are written are published even after a stop.
    fn publish_units(&self, shared: &Shared<'a, '_>) -> Result<()> {
        let mut state = shared.state.lock();
        loop {
            if let Some(assembly) = state.written.pop_front() {
                shared.for_workers.notify_all();
                let receipt = parking_lot::MutexGuard::unlocked(&mut state, || assembly.publish(self.folder))?;
                state.receipts.push(receipt);
                self.progress.units_written.add(1);
            } else if state.stopped || state.unopened.is_empty() && state.open.is_empty() {
                return Ok(());
            } else {
                shared.for_publishers.wait(&mut state);
            }
        }
    }
}

impl<'a, 'r> Shared<'a, 'r> {
    fn change(&self, unit: usize, change: impl FnOnce(&mut OpenUnit<'a, 'r>)) {
        let mut state = self.state.lock();
        let open = state.open.get_mut(&unit).expect("a unit stays open while a thread is in it");
        change(open);
        if open.has_ended {
            self.for_workers.notify_all();
        } else {
            self.for_workers.notify_one();
        }
    }

    /// The last thread to leave a unit that has ended hands it to the publishers.
    #[allow(clippy::vec_box)]
    fn leave(&self, unit: usize, done: Vec<Box<BlockWork>>, is_full: bool) {
        let mut state = self.state.lock();
        state.spare.extend(done);
        let open = state.open.get_mut(&unit).expect("a unit stays open while a thread is in it");
        open.threads -= 1;
        if is_full {
            open.has_ended = true;
            open.reader = None;
            self.for_workers.notify_all();
        }
        if open.has_ended && open.threads == 0 {
            let open = state.open.remove(&unit).expect("it was just found");
            let mut assembly = Arc::into_inner(open.assembly).expect("no thread is left in the unit").into_inner();
            if let Some(reader) = open.rest.filter(|_| !assembly.is_full()) {
                state.unopened.push_front((assembly.cut(), reader));
            }
            state.written.push_back(assembly);
            self.for_workers.notify_all();
            self.for_publishers.notify_all();
        }
    }
}
