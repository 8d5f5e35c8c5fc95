//! The bulk of exports.

use std::path::PathBuf;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use tokpack_core::store::export;

use crate::convert::{named, watched};
use crate::store::Documents;

#[pyfunction]
pub fn write_tokens(
    py: Python,
    documents: &Documents,
    dtype: &str,
    path: PathBuf,
    masks: Option<PathBuf>,
) -> PyResult<()> {
    let dtype = named(dtype)?;
    watched(py, || export::write_tokens(&documents.inner, dtype, &path, masks.as_deref()))
}

#[pyfunction]
pub fn write_index(
    path: PathBuf,
    dtype: &str,
    lengths: PyReadonlyArray1<i64>,
    marks: Option<PyReadonlyArray1<i64>>,
) -> PyResult<()> {
    let py = lengths.py();
    let dtype = named(dtype)?;
    let lengths = lengths.as_slice()?;
    let marks = marks.as_ref().map(|marks| marks.as_slice().map(bytemuck::cast_slice)).transpose()?;
    watched(py, || export::write_index(&path, dtype, lengths, marks))
}

type Gathered<'py> = (Bound<'py, PyArray1<i64>>, Bound<'py, PyArray1<bool>>);

/// `pieces` has a document, a start and a length for each piece. `overflow` is the policy that cut them to `seq_len`.
#[pyfunction]
pub fn gather<'py>(
    documents: &Documents,
    pieces: PyReadonlyArray1<'py, i64>,
    overflow: &str,
    seq_len: usize,
) -> PyResult<Gathered<'py>> {
    let py = pieces.py();
    let pieces = pieces.as_slice()?.as_chunks().0;
    let overflow = named(overflow)?;
    let (ids, mask) = watched(py, || export::gather(&documents.inner, pieces, overflow, seq_len))?;
    Ok((ids.into_pyarray(py), mask.into_pyarray(py)))
}
