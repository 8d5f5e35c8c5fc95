//! The rows of a plan.

use std::num::NonZeroUsize;
use std::sync::Arc;

use numpy::{IntoPyArray, PyReadonlyArray1, PyReadwriteArrayDyn};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tokpack_pack::{self as pack, RowBuffers};

use crate::convert::{Array, Plain, exception, reading};
use crate::pack::Plan;
use crate::store::Documents;

#[pyclass(frozen, module = "tokpack._native")]
pub struct RowBuilder(pub Arc<pack::RowBuilder>);

/// Takes an array with `tokens` ids, then as many labels, then as many positions.
pub fn buffers<'a>(array: &'a mut PyReadwriteArrayDyn<i64>, tokens: usize) -> PyResult<RowBuffers<'a>> {
    let whole = Some(array.as_slice_mut()?).filter(|whole| whole.len() == 3 * tokens);
    whole.map(RowBuffers::thirds).ok_or_else(|| PyValueError::new_err("the array does not have the size of the rows"))
}

/// `positions` has rows of `seq_len`, back to back.
#[pyfunction]
pub fn subtree_ends<'py>(positions: PyReadonlyArray1<'py, i64>, seq_len: NonZeroUsize) -> PyResult<Array<'py, i32>> {
    let py = positions.py();
    let positions = positions.as_slice()?;
    let mut ends = vec![0; positions.len()];
    py.detach(|| {
        for (positions, ends) in positions.chunks(seq_len.get()).zip(ends.chunks_mut(seq_len.get())) {
            pack::subtree_ends(positions, ends);
        }
    });
    Ok(ends.into_pyarray(py))
}

#[pymethods]
impl RowBuilder {
    #[new]
    fn new(documents: &Documents, plan: &Plan, options: Plain<pack::RowOptions>) -> PyResult<Self> {
        let rows = pack::RowBuilder::new(documents.inner.clone(), plan.0.clone(), options.0);
        rows.map(|rows| Self(rows.into())).map_err(exception)
    }

    fn fill(&self, py: Python, pack: usize, mut out: PyReadwriteArrayDyn<i64>) -> PyResult<()> {
        let row = buffers(&mut out, self.0.seq_len())?;
        reading(py, self.0.is_remote(), || self.0.fill(pack, row))
    }

    fn fill_many(&self, py: Python, packs: PyReadonlyArray1<i64>, mut out: PyReadwriteArrayDyn<i64>) -> PyResult<()> {
        let packs = packs.as_slice()?;
        let rows = buffers(&mut out, packs.len() * self.0.seq_len())?;
        reading(py, self.0.is_remote(), || self.0.fill_many(packs, rows))
    }

    fn without_padding<'py>(&self, packs: PyReadonlyArray1<'py, i64>) -> PyResult<(Array<'py, i32>, Array<'py, i32>)> {
        let py = packs.py();
        let packs = packs.as_slice()?;
        let [ids, labels] = reading(py, self.0.is_remote(), || self.0.without_padding(packs))?;
        Ok((ids.into_pyarray(py), labels.into_pyarray(py)))
    }

    fn segments<'py>(&self, py: Python<'py>, packs: PyReadonlyArray1<i64>) -> PyResult<Array<'py, i64>> {
        let packs = packs.as_slice()?;
        Ok(reading(py, self.0.is_remote(), || self.0.segments(packs))?.into_pyarray(py))
    }
}
