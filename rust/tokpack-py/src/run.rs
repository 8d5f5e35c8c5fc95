//! Runs in stages.

use std::sync::Arc;

use numpy::IntoPyArray;
use pyo3::prelude::*;
use tokpack_load::run;
use tokpack_load::{Order as _, SharedWalker};

use crate::convert::{Array, Plain, detached, listen, reading};
use crate::load::Order;
use crate::store::Documents;

#[pyclass(frozen, module = "tokpack._native")]
pub struct Course(Arc<run::Course>);

#[pymethods]
impl Course {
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
        let course = detached(py, || {
            let sources = documents.into_iter().zip(settings.0);
            let sources = sources.map(|(documents, settings)| run::Source::new(documents, settings, seed));
            run::Course::new(sources.collect::<tokpack_io::Result<_>>()?, phases.0)
        })?;
        Ok(Self(course.into()))
    }

    fn with_ends(&self, py: Python, ends: Vec<u64>) -> PyResult<Self> {
        reading(py, false, || self.0.with_ends(&ends)).map(|course| Self(course.into()))
    }

    /// `cursors` is a list with an entry for each source, which is null for one that has given nothing.
    fn mark(&self, py: Python, row: u64, cursors: Plain<Vec<Option<run::Cursor>>>) -> PyResult<()> {
        let cursors = cursors.0.into_iter().map(Option::unwrap_or_default).collect();
        reading(py, false, || self.0.mark(run::Position { row, cursors }))
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Walker(Arc<SharedWalker>);

impl Walker {
    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut run::Walker) -> tokpack_io::Result<T> + Send,
    ) -> PyResult<T> {
        reading(py, self.0.is_remote(), || work(&mut self.0.walker.lock()))
    }

    fn position(&self, py: Python, row: u64) -> PyResult<run::Position> {
        self.go_to(py, row)?;
        self.with(py, |walker| walker.position(row))
    }
}

#[pymethods]
impl Walker {
    #[new]
    fn new(py: Python, course: &Course, memory: usize) -> PyResult<Self> {
        reading(py, false, || Ok(run::Walker::new(course.0.clone(), memory)))
            .map(|walker| Self(Arc::new(walker.into())))
    }

    fn branch(&self, py: Python, course: &Course, row: u64) -> PyResult<Self> {
        self.with(py, |walker| Ok(walker.branch(course.0.clone(), row))).map(|walker| Self(Arc::new(walker.into())))
    }

    fn go_to(&self, py: Python, row: u64) -> PyResult<()> {
        while !self.with(py, |walker| walker.approach(row))? {
            listen(py)?;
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
