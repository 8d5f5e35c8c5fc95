//! The bulk of exports.

use std::path::PathBuf;

use arrow_array::RecordBatch;
use numpy::{IntoPyArray, PyReadonlyArray1};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tokpack_pack::Overflow;
use tokpack_pack::{export, parquet_export};
use tokpack_store::Dtype;

use crate::convert::{Array, Plain, cancellable, detached, record_batches};
use crate::store::Documents;

#[pyfunction]
pub fn write_tokens(
    py: Python,
    documents: &Documents,
    dtype: Plain<Dtype>,
    path: PathBuf,
    masks: Option<PathBuf>,
) -> PyResult<()> {
    cancellable(py, || export::write_tokens(&documents.inner, dtype.0, &path, masks.as_deref()))
}

#[pyfunction]
pub fn write_index(
    path: PathBuf,
    dtype: Plain<Dtype>,
    lengths: PyReadonlyArray1<i64>,
    marks: Option<PyReadonlyArray1<i64>>,
) -> PyResult<()> {
    let py = lengths.py();
    let lengths = lengths.as_slice()?;
    let marks = marks.as_ref().map(|marks| marks.as_slice().map(bytemuck::cast_slice)).transpose()?;
    cancellable(py, || export::write_index(&path, dtype.0, lengths, marks))
}

type Gathered<'py> = (Array<'py, i64>, Array<'py, bool>);

/// `pieces` has a document, a start and a length for each piece. `overflow` is the policy that cut them to `seq_len`.
#[pyfunction]
pub fn gather<'py>(
    documents: &Documents,
    pieces: PyReadonlyArray1<'py, i64>,
    overflow: Plain<Overflow>,
    seq_len: usize,
) -> PyResult<Gathered<'py>> {
    let py = pieces.py();
    let pieces = pieces.as_slice()?.as_chunks().0;
    let (ids, mask) = cancellable(py, || export::gather(&documents.inner, pieces, overflow.0, seq_len))?;
    Ok((ids.into_pyarray(py), mask.into_pyarray(py)))
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct ParquetExport(parquet_export::ParquetExport);

/// It is empty once it has been appended.
#[pyclass(frozen, module = "tokpack._native")]
pub struct RowGroup(Mutex<Option<parquet_export::RowGroup>>);

fn only_batch(batch: &Bound<PyAny>) -> PyResult<RecordBatch> {
    record_batches(batch)?.next().unwrap_or_else(|| Err(PyValueError::new_err("the record batch has no rows")))
}

#[pymethods]
impl ParquetExport {
    /// Takes the schema from a record batch.
    #[new]
    fn new(path: PathBuf, first: &Bound<PyAny>) -> PyResult<Self> {
        let schema = only_batch(first)?.schema();
        detached(first.py(), || parquet_export::ParquetExport::create(&path, schema)).map(Self)
    }

    fn encode(&self, py: Python, batch: &Bound<PyAny>) -> PyResult<RowGroup> {
        let batch = only_batch(batch)?;
        detached(py, || self.0.encode(&batch)).map(|group| RowGroup(Some(group).into()))
    }

    fn append(&self, py: Python, group: &RowGroup) -> PyResult<()> {
        detached(py, || group.0.lock().take().map_or(Ok(()), |group| self.0.append(group)))
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.finish())
    }
}
