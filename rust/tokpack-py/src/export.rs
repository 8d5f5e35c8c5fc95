//! The bulk of exports.

use std::path::PathBuf;

use numpy::{IntoPyArray, PyReadonlyArray1};
use pyo3::prelude::*;
use tokpack_pack::Overflow;
use tokpack_pack::export;
use tokpack_store::Dtype;

use crate::convert::{Array, Plain, cancellable};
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
