//! Duplicates, hashes and overlaps.

use std::path::PathBuf;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokpack_io::Location;
use tokpack_store::compare;

use crate::convert::{Array, cancellable, detached};
use crate::store::Documents;
use crate::tokenizer::Tokenizer;

#[pyfunction]
#[pyo3(signature = (documents, max_in_memory = compare::MAX_IN_MEMORY))]
pub fn duplicates<'py>(py: Python<'py>, documents: &Documents, max_in_memory: usize) -> PyResult<Array<'py, bool>> {
    Ok(cancellable(py, || compare::duplicates(&documents.inner, max_in_memory))?.into_pyarray(py))
}

/// For each document, the first of its cluster, and whether it is a near duplicate.
#[pyfunction]
#[pyo3(signature = (documents, similarity, tokenizer, signatures, max_in_memory = compare::MAX_SIGNATURES_IN_MEMORY))]
pub fn clusters<'py>(
    py: Python<'py>,
    documents: &Documents,
    similarity: f64,
    tokenizer: Option<&Tokenizer>,
    signatures: Option<PathBuf>,
    max_in_memory: usize,
) -> PyResult<(Array<'py, i64>, Array<'py, bool>)> {
    let tokenizer = tokenizer.map(|tokenizer| &*tokenizer.0);
    let search = compare::Search { similarity, tokenizer, signatures: signatures.map(Location::parse), max_in_memory };
    let found = cancellable(py, || compare::clusters(&documents.inner, &search))?;
    Ok((found.firsts.into_pyarray(py), found.is_duplicate.into_pyarray(py)))
}

#[pyfunction]
pub fn save_signatures(py: Python, documents: &Documents, folder: PathBuf, task: usize, tasks: usize) -> PyResult<()> {
    cancellable(py, || compare::save_signatures(&documents.inner, &Location::parse(folder), task, tasks))
}

#[pyfunction]
pub fn content_hashes<'py>(py: Python<'py>, documents: &Documents) -> PyResult<Array<'py, u64>> {
    Ok(cancellable(py, || compare::content_hashes(&documents.inner))?.into_pyarray(py))
}

#[pyfunction]
pub fn split_draws<'py>(hashes: PyReadonlyArray1<'py, u64>, seed: u64) -> Array<'py, f64> {
    PyArray1::from_iter(hashes.py(), hashes.as_array().iter().map(|&hash| tokpack_pack::random::split_draw(hash, seed)))
}

#[pyfunction]
pub fn prompt_hashes<'py>(py: Python<'py>, documents: &Documents) -> PyResult<Array<'py, u64>> {
    Ok(cancellable(py, || compare::prompt_hashes(&documents.inner))?.into_pyarray(py))
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Needles(Mutex<compare::Needles>);

#[pymethods]
impl Needles {
    #[new]
    fn new(run_length: usize) -> Self {
        Self(compare::Needles::new(run_length).into())
    }

    fn add(&self, py: Python, text: &Bound<pyo3::types::PyString>) -> PyResult<()> {
        const LONG_BYTES: usize = 1 << 20;
        // A lone surrogate becomes U+FFFD, as it does in a store.
        let text = text.to_string_lossy();
        let add = || self.0.lock().add(&text);
        if text.len() < LONG_BYTES { detached(py, add) } else { cancellable(py, add) }
    }

    fn add_files(&self, py: Python, paths: Vec<PathBuf>, fields: Vec<String>) -> PyResult<Vec<String>> {
        let paths: Vec<_> = paths.into_iter().map(Location::parse).collect();
        cancellable(py, || tokpack_ingest::texts_in_files::add_files(&mut self.0.lock(), &paths, &fields))
    }

    fn add_documents(&self, py: Python, documents: &Documents, tokenizer: &Tokenizer) -> PyResult<()> {
        cancellable(py, || self.0.lock().add_documents(&documents.inner, &tokenizer.0))
    }

    fn end_evaluation(&self) {
        self.0.lock().end_evaluation();
    }

    /// How many texts are looked for, and how many were too short.
    fn counts(&self) -> (usize, usize) {
        let needles = self.0.lock();
        (needles.count(), needles.left_out)
    }

    fn sizes(&self) -> Vec<usize> {
        self.0.lock().sizes()
    }

    /// The documents that overlap each evaluation.
    fn find_in<'py>(
        &self,
        py: Python<'py>,
        documents: &Documents,
        tokenizer: &Tokenizer,
    ) -> PyResult<Vec<Array<'py, i64>>> {
        let find = || compare::overlaps(&documents.inner, &tokenizer.0, &self.0.lock());
        Ok(cancellable(py, find)?.into_iter().map(|found| found.into_pyarray(py)).collect())
    }
}
