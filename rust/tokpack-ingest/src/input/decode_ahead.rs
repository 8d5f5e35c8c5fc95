//! Lets one thread decode a table's next batches while others encode the batches before.
//!
//! A Parquet page is unpacked whole, and may hold tens of blocks. If the thread with the reader did that, all others
//! would run out of blocks meanwhile.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use parking_lot::Mutex;
use tokpack_io::Result;

/// About the largest page that writers make of ordinary text.
const AHEAD_BYTES: usize = 24 << 20;

pub(super) type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// A table's batches, which its clones share. They end after the first error.
#[derive(Clone)]
pub(super) struct DecodeAhead(Arc<Shared>);

struct Shared {
    /// A batch is queued under this lock, which keeps the order. None after the end.
    undecoded: Mutex<Option<Batches>>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// Each with its bytes.
    batches: VecDeque<(Result<RecordBatch>, usize)>,
    bytes: usize,
}

impl DecodeAhead {
    pub fn new(batches: Batches) -> Self {
        Self(Shared { undecoded: Mutex::new(Some(batches)), queue: Mutex::default() }.into())
    }

    /// The next batch: from the queue, or else decoded now.
    pub fn next(&self) -> Option<Result<RecordBatch>> {
        self.pop().or_else(|| {
            let mut undecoded = self.0.undecoded.lock();
            // Another thread may have queued one during the wait.
            self.pop().or_else(|| decode(&mut undecoded))
        })
    }

    /// Fills the queue, unless another thread is at it.
    pub fn fill(&self) {
        while self.0.queue.lock().bytes < AHEAD_BYTES {
            let Some(mut undecoded) = self.0.undecoded.try_lock() else { return };
            let Some(batch) = decode(&mut undecoded) else { return };
            let bytes = batch.as_ref().map_or(0, |batch| batch.columns().iter().map(bytes_of).sum());
            let mut queue = self.0.queue.lock();
            queue.batches.push_back((batch, bytes));
            queue.bytes += bytes;
        }
    }

    fn pop(&self) -> Option<Result<RecordBatch>> {
        let mut queue = self.0.queue.lock();
        let (batch, bytes) = queue.batches.pop_front()?;
        queue.bytes -= bytes;
        Some(batch)
    }
}

fn decode(undecoded: &mut Option<Batches>) -> Option<Result<RecordBatch>> {
    let batch = undecoded.as_mut()?.next();
    if !matches!(batch, Some(Ok(_))) {
        *undecoded = None;
    }
    batch
}

/// Views share a whole page, of which only their own part counts.
fn bytes_of(column: &ArrayRef) -> usize {
    match column.as_string_view_opt() {
        Some(views) => views.total_buffer_bytes_used() + views.views().inner().len(),
        None => column.get_array_memory_size(),
    }
}
