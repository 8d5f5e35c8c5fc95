use numpy::{IntoPyArray, PyArray1, PyReadwriteArrayDyn, PyUntypedArrayMethods};
use pyo3::prelude::*;
use tokpack_core::order;

use crate::convert::{detached, exception, from_json};
use crate::rows::{Rows, buffers};

#[pyclass(frozen, module = "tokpack._native")]
pub struct Blend(order::Blend);

#[pymethods]
impl Blend {
    #[new]
    fn new(sources: &str, seed: Option<u64>) -> PyResult<Self> {
        order::Blend::new(from_json(sources)?, seed).map(Self).map_err(exception)
    }

    fn positions(&self, rows: u64) -> Vec<u64> {
        self.0.positions(rows)
    }

    fn rows(&self, first: u64, count: u64) -> Vec<(usize, u64)> {
        (first..first + count).map(|position| self.0.row(position)).collect()
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Batches(order::Batches);

type Layout<'py> = (Bound<'py, PyArray1<i32>>, Bound<'py, PyArray1<i64>>);

#[pymethods]
impl Batches {
    #[new]
    fn new(sources: Vec<PyRef<Rows>>) -> Self {
        Self(order::Batches(sources.iter().map(|rows| rows.0.clone()).collect()))
    }

    /// Returns the bounds of the segments, and where each row's padding starts.
    fn fill<'py>(
        &self,
        blend: &Blend,
        first: u64,
        count: u64,
        mut out: PyReadwriteArrayDyn<'py, i64>,
    ) -> PyResult<Layout<'py>> {
        let (py, tokens) = (out.py(), out.len() / 3);
        let rows = buffers(&mut out, tokens)?;
        let layout = detached(py, || self.0.fill(&blend.0, first..first + count, rows))?;
        Ok((layout.bounds.into_pyarray(py), layout.ends.into_pyarray(py)))
    }

    fn targets(&self, py: Python, blend: &Blend, first: u64, count: u64) -> PyResult<u64> {
        detached(py, || self.0.targets(&blend.0, first..first + count))
    }
}
