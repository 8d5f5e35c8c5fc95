//! Blends, orders of rows, and the batches that threads build ahead.

use std::num::NonZeroU64;
use std::sync::Arc;

use numpy::ndarray::ArrayView1;
use numpy::{IntoPyArray, PyArray1, PyReadwriteArrayDyn};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokpack_io::memory::Pooled;
use tokpack_load as load;

use crate::convert::{Array, Plain, detached, exception, poll_signals, reading};
use crate::rows::{RowBuilder, buffers};

#[pyclass(frozen, module = "tokpack._native")]
pub struct Blend(Arc<load::Blend>);

#[pymethods]
impl Blend {
    #[new]
    fn new(sources: Plain<Vec<load::BlendSource>>, seed: Option<u64>) -> PyResult<Self> {
        load::Blend::new(sources.0, seed).map(|blend| Self(blend.into())).map_err(exception)
    }

    fn positions(&self, rows: u64) -> Vec<u64> {
        self.0.positions(rows)
    }

    /// Its rows, if it began at the position `start`.
    fn order(&self, start: u64, sources: Vec<PyRef<RowBuilder>>) -> Order {
        let sources = sources.iter().map(|rows| rows.0.clone()).collect();
        Order(Arc::new(load::BlendedPlans::new(self.0.clone(), start, sources)))
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Order(pub Arc<dyn load::Order>);

#[pymethods]
impl Order {
    fn resolve(&self, py: Python, first: u64, count: NonZeroU64) -> PyResult<ResolvedRows> {
        reading(py, self.0.is_remote(), || self.0.clone().resolve(first..first + count.get())).map(ResolvedRows)
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct ResolvedRows(Arc<dyn load::ResolvedRows>);

/// A document, and its first token and the one after its last.
type DocumentRange = (usize, usize, usize);

#[pymethods]
impl ResolvedRows {
    fn targets(&self, py: Python, first: u64, count: u64) -> PyResult<u64> {
        reading(py, self.0.has_remote_rows(), || self.0.targets(first..first + count))
    }

    fn segments<'py>(&self, py: Python<'py>, first: u64, count: u64) -> PyResult<Array<'py, i64>> {
        Ok(reading(py, self.0.has_remote_rows(), || self.0.segments(first..first + count))?.into_pyarray(py))
    }

    /// A row's source, its number there, and its pieces.
    fn pieces(&self, position: u64) -> PyResult<(usize, u64, Vec<DocumentRange>)> {
        let load::PlacedRow { source, number, row } = self.0.row(position).map_err(exception)?;
        Ok((source, number, row.pieces().map(|(document, tokens)| (document, tokens.start, tokens.end)).collect()))
    }

    fn fill(&self, py: Python, position: u64, mut out: PyReadwriteArrayDyn<i64>) -> PyResult<()> {
        let row = buffers(&mut out, self.0.filler().seq_len())?;
        reading(py, self.0.has_remote_rows(), || self.0.fill_one(position, row))
    }

    #[getter]
    fn seq_len(&self) -> usize {
        self.0.filler().seq_len()
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Prefetcher(Mutex<load::Prefetcher>);

/// The base of a batch's array. When the last view or tensor of that is gone, the memory is used again.
#[pyclass(frozen, module = "tokpack._native")]
struct BatchMemory {
    _held: Pooled,
}

/// The rows as one flat array, the bounds of the segments, where each row's padding starts, and the step's rows.
type BuiltBatch<'py> = (Array<'py, i64>, Array<'py, i32>, Array<'py, i64>, ResolvedRows);

#[pymethods]
impl Prefetcher {
    #[new]
    fn new(order: &Order) -> PyResult<Self> {
        Ok(Self(load::Prefetcher::new(&order.0)?.into()))
    }

    /// `step` and `own` are each a first position and a count.
    fn ask(&self, step: (u64, NonZeroU64), own: (u64, u64), rows: usize) {
        self.0.lock().ask(load::Request { step: step.0..step.0 + step.1.get(), own: own.0..own.0 + own.1, rows });
    }

    #[allow(unsafe_code)]
    fn take<'py>(&self, py: Python<'py>) -> PyResult<BuiltBatch<'py>> {
        let load::BuiltBatch { mut memory, layout, resolved } = loop {
            match detached(py, || self.0.lock().take())? {
                Some(built) => break built,
                None => poll_signals(py).inspect_err(|_| self.0.lock().stop())?,
            }
        };
        let items = memory.items();
        let len = items.len();
        let first = items.as_mut_ptr();
        let owner = Bound::new(py, BatchMemory { _held: memory })?.into_any();
        // SAFETY: the items lie on the heap and belong to `owner`, which the array keeps alive. Rust does not touch
        // them again until `owner` is dropped, so the array may write to them.
        let rows = unsafe { PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(len, first), owner) };
        Ok((rows, layout.bounds.into_pyarray(py), layout.ends.into_pyarray(py), ResolvedRows(resolved)))
    }
}
