//! Duplicates, hashes and overlaps. Each takes a function to call with the number of documents read.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokpack_core::Error;
use tokpack_core::compare::{self, Watch};

use crate::convert::{detached, interruptible};
use crate::store::Documents;
use crate::tokenizer::Tokenizer;

/// Runs `work` without the GIL, and ends it if `show` raises, as it does after Ctrl-C.
fn with_progress<T: Send>(
    py: Python,
    show: Py<PyAny>,
    work: impl FnOnce(&Watch) -> tokpack_core::Result<T> + Send,
) -> PyResult<T> {
    let raised = std::sync::OnceLock::new();
    let report = |done: u64| {
        Python::attach(|py| py.check_signals().and_then(|()| show.call1(py, (done,)).map(drop))).map_err(|error| {
            raised.get_or_init(|| error);
            Error::interrupted()
        })
    };
    let result = detached(py, || compare::watched(work, report));
    raised.into_inner().map_or(result, Err)
}

#[pyfunction]
#[pyo3(signature = (documents, offsets, show, max_in_memory = compare::MAX_IN_MEMORY))]
pub fn duplicates<'py>(
    py: Python<'py>,
    documents: &Documents,
    offsets: Option<PyReadonlyArray1<i64>>,
    show: Py<PyAny>,
    max_in_memory: usize,
) -> PyResult<Bound<'py, PyArray1<bool>>> {
    let offsets = offsets.as_ref().map(PyReadonlyArray1::as_slice).transpose()?;
    let found = with_progress(py, show, |watch| compare::duplicates(&documents.inner, offsets, max_in_memory, watch));
    Ok(found?.into_pyarray(py))
}

#[pyfunction]
pub fn content_hashes<'py>(
    py: Python<'py>,
    documents: &Documents,
    offsets: Option<PyReadonlyArray1<i64>>,
    show: Py<PyAny>,
) -> PyResult<Bound<'py, PyArray1<u64>>> {
    let offsets = offsets.as_ref().map(PyReadonlyArray1::as_slice).transpose()?;
    Ok(with_progress(py, show, |watch| compare::content_hashes(&documents.inner, offsets, watch))?.into_pyarray(py))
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
        // A lone surrogate becomes U+FFFD, as it does in a store.
        let text = text.to_string_lossy();
        detached(py, || self.0.lock().add(&text))
    }

    fn add_documents(&self, py: Python, documents: &Documents, tokenizer: &Tokenizer) -> PyResult<()> {
        interruptible(py, |check| self.0.lock().add_documents(&documents.inner, &tokenizer.0, check))
    }

    /// How many texts are looked for, and how many were too short.
    fn counts(&self) -> (usize, usize) {
        let needles = self.0.lock();
        (needles.count(), needles.left_out)
    }

    fn find_in<'py>(
        &self,
        py: Python<'py>,
        documents: &Documents,
        tokenizer: &Tokenizer,
        show: Py<PyAny>,
    ) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let find = |watch: &Watch| compare::overlaps(&documents.inner, &tokenizer.0, &self.0.lock(), watch);
        Ok(with_progress(py, show, find)?.into_pyarray(py))
    }
}
