//! A tokenizing job on its own threads. Python polls it, and so stays free for signals, progress and feeding it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use numpy::PyReadonlyArray1;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokpack_ingest::input::{Batch, BatchQueue};
use tokpack_ingest::tokenize::{self, JobInput, JobOptions, Outcome, Progress};
use tokpack_io::cancel::CancelToken;
use tokpack_io::{Error, Location};
use tokpack_store::Sources;

use crate::convert::{Plain, cancellable, exception, poll_signals, record_batches};
use crate::tokenizer::Encoding;

/// How long a stopped job gets to wind down. A thread can be stuck in a read from a pipe, or in one huge record.
const GRACE: Duration = Duration::from_millis(400);

#[pyfunction]
pub fn index_lines(py: Python, path: PathBuf, cache: PathBuf) -> PyResult<PathBuf> {
    cancellable(py, || tokpack_ingest::jsonl::index_lines(&path, &cache))
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Job {
    progress: Arc<Progress>,
    cancel: Arc<CancelToken>,
    feed: Arc<BatchQueue>,
    outcome: Mutex<Receiver<tokpack_io::Result<Outcome>>>,
}

#[pymethods]
impl Job {
    /// `kind` is `files`, `pipe` or `fed`. The last two have one path, which for `fed` is only a name.
    /// `sources` has their files, and their runs as three numbers each.
    #[new]
    fn new(
        kind: &str,
        mut paths: Vec<PathBuf>,
        output: PathBuf,
        encoding: &Encoding,
        options: Plain<JobOptions>,
        sources: Option<(Vec<PathBuf>, PyReadonlyArray1<u64>)>,
    ) -> PyResult<Self> {
        let Plain(options) = options;
        let sources = match sources {
            Some((files, runs)) => {
                Some(Sources::new(files.into_iter().map(Location::parse).collect(), runs.as_slice()?.as_chunks().0))
            }
            None => None,
        };
        let progress = Arc::new(Progress::new(options.threads));
        let feed = Arc::new(BatchQueue::default());
        let source = match kind {
            "pipe" => JobInput::Pipe(paths.pop().unwrap_or_default()),
            "fed" => JobInput::Fed(feed.clone(), Location::parse(paths.pop().unwrap_or_default())),
            _ => JobInput::Files(paths.into_iter().map(Location::parse).collect()),
        };
        let job = tokenize::Job::new(Location::parse(output), encoding.0.clone(), options, sources);
        let (sender, outcome) = channel();
        let shared = progress.clone();
        let cancel = Arc::new(CancelToken::default());
        let own_token = cancel.clone();
        std::thread::Builder::new()
            .name("tokpack".into())
            .spawn(move || sender.send(own_token.over(|| job.run(source, &shared))).is_ok())?;
        Ok(Self { progress, cancel, feed, outcome: outcome.into() })
    }

    /// The outcome, or None if the job is still running after `seconds`.
    fn wait(&self, py: Python, seconds: f64) -> PyResult<Option<Plain<Outcome>>> {
        match py.detach(|| self.outcome.lock().recv_timeout(Duration::from_secs_f64(seconds))) {
            Ok(outcome) => outcome.map(|outcome| Some(Plain(outcome))).map_err(exception),
            Err(RecvTimeoutError::Disconnected) => Err(PyRuntimeError::new_err("the job's threads panicked")),
            Err(RecvTimeoutError::Timeout) if self.progress.stopped_for().is_some_and(|time| time > GRACE) => {
                self.progress.check().map(|()| None).map_err(exception)
            }
            Err(RecvTimeoutError::Timeout) => poll_signals(py).map(|()| None),
        }
    }

    /// Stops the job, and gives it a moment to remove its drafts.
    fn cancel(&self, py: Python) {
        self.progress.stop(Error::interrupted());
        self.cancel.stop();
        let _ = py.detach(|| self.outcome.lock().recv_timeout(GRACE));
    }

    fn progress(&self) -> Plain<&Progress> {
        Plain(&self.progress)
    }

    fn wait_for_room(&self, py: Python, seconds: f64) -> bool {
        py.detach(|| self.feed.wait_for_room(Duration::from_secs_f64(seconds)))
    }

    fn push_lines(&self, lines: &[u8]) {
        self.feed.push(Batch::Lines(lines.into()));
    }

    fn push_table(&self, table: &Bound<PyAny>) -> PyResult<()> {
        record_batches(table)?.try_for_each(|batch| batch.map(|batch| self.feed.push(Batch::Arrow(batch))))
    }

    fn push_end(&self) {
        self.feed.push(Batch::End);
    }
}
