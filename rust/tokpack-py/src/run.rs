//! Runs in stages.

use std::sync::Arc;

use numpy::IntoPyArray;
use pyo3::prelude::*;
use tokpack_load::run;
use tokpack_load::{Order as _, SharedRun};

use crate::convert::{Array, Plain, detached, poll_signals, reading};
use crate::load::Order;
use crate::store::Documents;

#[pyclass(frozen, module = "tokpack._native")]
pub struct Schedule(Arc<run::Schedule>);

#[pymethods]
impl Schedule {
    /// `settings` is a list with an entry for each of `sources`.
    #[new]
    fn new(
        py: Python,
        sources: Vec<PyRef<Documents>>,
        settings: Plain<Vec<run::SourceSettings>>,
        phases: Plain<Vec<run::Phase>>,
        seed: u64,
    ) -> PyResult<Self> {
        let documents: Vec<_> = sources.iter().map(|source| source.inner.clone()).collect();
        let schedule = detached(py, || {
            let sources = documents.into_iter().zip(settings.0);
            let sources = sources.map(|(documents, settings)| run::Source::new(documents, settings, seed));
            run::Schedule::new(sources.collect::<tokpack_io::Result<_>>()?, phases.0)
        })?;
        Ok(Self(schedule.into()))
    }

    fn with_ends(&self, py: Python, ends: Vec<u64>) -> PyResult<Self> {
        reading(py, false, || self.0.with_ends(&ends)).map(|schedule| Self(schedule.into()))
    }

    /// `cursors` is a list with an entry for each source, which is null for one that has given nothing.
    fn add_checkpoint(&self, py: Python, row: u64, cursors: Plain<Vec<Option<run::Cursor>>>) -> PyResult<()> {
        let cursors = cursors.0.into_iter().map(Option::unwrap_or_default).collect();
        reading(py, false, || self.0.add_checkpoint(run::Position { row, cursors }))
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct SeekableRun(Arc<SharedRun>);

impl SeekableRun {
    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut run::SeekableRun) -> tokpack_io::Result<T> + Send,
    ) -> PyResult<T> {
        reading(py, self.0.is_remote(), || work(&mut self.0.iterator.lock()))
    }

    fn position(&self, py: Python, row: u64) -> PyResult<run::Position> {
        self.go_to(py, row)?;
        self.with(py, |iterator| iterator.position(row))
    }
}

#[pymethods]
impl SeekableRun {
    #[new]
    fn new(py: Python, schedule: &Schedule, memory: usize) -> PyResult<Self> {
        reading(py, false, || Ok(run::SeekableRun::new(schedule.0.clone(), memory)))
            .map(|iterator| Self(Arc::new(iterator.into())))
    }

    fn branch(&self, py: Python, schedule: &Schedule, row: u64) -> PyResult<Self> {
        self.with(py, |iterator| Ok(iterator.branch(schedule.0.clone(), row)))
            .map(|iterator| Self(Arc::new(iterator.into())))
    }

    fn go_to(&self, py: Python, row: u64) -> PyResult<()> {
        while !self.with(py, |iterator| iterator.seek_towards(row))? {
            poll_signals(py)?;
        }
        Ok(())
    }

    /// Each source's cursor before that row.
    fn cursors(&self, py: Python, row: u64) -> PyResult<Plain<Vec<run::Cursor>>> {
        Ok(Plain(self.position(py, row)?.cursors))
    }

    /// For each source in turn: its rows before that row, and the tokens that they hold, drop and save.
    fn totals<'py>(&self, py: Python<'py>, row: u64) -> PyResult<Array<'py, i64>> {
        let of_source = |run::Cursor { rows, usage, .. }| [rows, usage.tokens, usage.dropped, usage.saved];
        let totals = self.position(py, row)?.cursors.into_iter().flat_map(of_source);
        Ok(Vec::from_iter(totals.map(|count| count as i64)).into_pyarray(py))
    }

    #[getter]
    fn order(&self) -> Order {
        Order(self.0.clone())
    }
}
