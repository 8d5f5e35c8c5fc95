//! Blends, and the batches that threads build ahead.

use std::sync::Arc;

use numpy::ndarray::ArrayView1;
use numpy::{IntoPyArray, PyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokpack_core::load;
use tokpack_core::memory::Pooled;

use crate::convert::{exception, from_json, interruptible, reading};
use crate::rows::RowBuilder;

#[pyclass(frozen, module = "tokpack._native")]
pub struct Blend(Arc<load::Blend>);

#[pymethods]
impl Blend {
    #[new]
    fn new(sources: &str, seed: Option<u64>) -> PyResult<Self> {
        load::Blend::new(from_json(sources)?, seed).map(|blend| Self(blend.into())).map_err(exception)
    }

    fn positions(&self, rows: u64) -> Vec<u64> {
        self.0.positions(rows)
    }

    fn rows(&self, first: u64, count: u64) -> Vec<(usize, u64)> {
        (first..first + count).map(|position| self.0.row(position)).collect()
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Batches(Arc<load::Batches>);

#[pymethods]
impl Batches {
    #[new]
    fn new(blend: &Blend, sources: Vec<PyRef<RowBuilder>>) -> Self {
        let sources = sources.iter().map(|rows| rows.0.clone()).collect();
        Self(load::Batches { blend: blend.0.clone(), sources }.into())
    }

    fn targets(&self, py: Python, first: u64, count: u64) -> PyResult<u64> {
        reading(py, || self.0.targets(first..first + count))
    }

    fn segments<'py>(&self, py: Python<'py>, first: u64, count: u64) -> PyResult<Array<'py, i64>> {
        Ok(reading(py, || self.0.segments(first..first + count))?.into_pyarray(py))
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Prefetcher(Mutex<load::Prefetcher>);

/// The base of a batch's array. When the last view or tensor of that is gone, the memory is used again.
#[pyclass(frozen, module = "tokpack._native")]
struct BatchMemory {
    _held: Pooled,
}

type Array<'py, T> = Bound<'py, PyArray1<T>>;

#[pymethods]
impl Prefetcher {
    #[new]
    fn new(batches: &Batches, rows: usize) -> PyResult<Self> {
        Ok(Self(load::Prefetcher::new(&batches.0, rows)?.into()))
    }

    fn ask(&self, first: u64, count: u64) {
        self.0.lock().ask(first..first + count);
    }

    /// The rows as one flat array, the bounds of the segments, and where each row's padding starts.
    #[allow(unsafe_code)]
    fn take<'py>(&self, py: Python<'py>) -> PyResult<(Array<'py, i64>, Array<'py, i32>, Array<'py, i64>)> {
        let load::Built(mut memory, layout) = interruptible(py, |check| self.0.lock().take(check))?;
        let items = memory.items();
        let len = items.len();
        let first = items.as_mut_ptr();
        let owner = Bound::new(py, BatchMemory { _held: memory })?.into_any();
        // SAFETY: the items lie on the heap and belong to `owner`, which the array keeps alive. Rust does not touch
        // them again until `owner` is dropped, so the array may write to them.
        let rows = unsafe { PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(len, first), owner) };
        Ok((rows, layout.bounds.into_pyarray(py), layout.ends.into_pyarray(py)))
    }
}
