use std::path::PathBuf;
use std::sync::Arc;

use numpy::ndarray::ArrayView1;
use numpy::{Element, PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use tokpack_core::pack::{self, Packs};

use crate::convert::{detached, from_json, to_json};
use crate::documents::Documents;

#[pyclass(frozen, module = "tokpack._native")]
pub struct Plan(pub Arc<pack::Plan>);

type Array<'py, T> = Bound<'py, PyArray1<T>>;
type Arrays<'py> = (Array<'py, i64>, Array<'py, i64>, Array<'py, i32>, Array<'py, i32>);

#[pymethods]
impl Plan {
    #[staticmethod]
    fn pack(
        py: Python,
        lengths: PyReadonlyArray1<i64>,
        documents: Option<&Documents>,
        options: &str,
    ) -> PyResult<Self> {
        let (lengths, options) = (lengths.as_slice()?, from_json(options)?);
        detached(py, || pack::pack(lengths, documents.map(|documents| &*documents.inner), options))
            .map(|plan| Self(plan.into()))
    }

    /// `pieces` has a document, a start and an end for each piece.
    #[staticmethod]
    fn from_packs(
        offsets: PyReadonlyArray1<i64>,
        pieces: PyReadonlyArray1<i64>,
        lengths: PyReadonlyArray1<i64>,
        documents: Option<&Documents>,
        seq_len: u32,
        misfit: &str,
    ) -> PyResult<Self> {
        let packs = Packs { offsets: offsets.as_slice()?, pieces: pieces.as_slice()?.as_chunks().0 };
        let (py, lengths, misfit) = (lengths.py(), lengths.as_slice()?, from_json(misfit)?);
        let documents = documents.map(|documents| &*documents.inner);
        detached(py, || pack::import(packs, lengths, documents, seq_len, misfit)).map(|plan| Self(plan.into()))
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, || pack::Plan::load(&path)).map(|plan| Self(plan.into()))
    }

    #[staticmethod]
    fn from_bytes(py: Python, data: &[u8]) -> PyResult<Self> {
        detached(py, || pack::Plan::from_bytes(data)).map(|plan| Self(plan.into()))
    }

    fn to_bytes(&self, py: Python) -> Vec<u8> {
        py.detach(|| self.0.to_bytes())
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.save(&path))
    }

    fn check(&self, py: Python, documents: &Documents) -> PyResult<()> {
        detached(py, || self.0.check(&documents.inner))
    }

    #[getter]
    fn header(&self) -> String {
        let header = &self.0.header;
        to_json(
            serde_json::json!({"options": header.options, "stats": header.stats, "fingerprint": header.fingerprint}),
        )
    }

    /// Read-only views of the offsets, documents, starts and lengths.
    fn arrays<'py>(this: &Bound<'py, Self>) -> Arrays<'py> {
        #[allow(unsafe_code)]
        fn view<'py, T: Element>(items: &[T], owner: &Bound<'py, Plan>) -> Array<'py, T> {
            // SAFETY: the items belong to `owner`, which never changes or moves them, and which the array keeps alive.
            let array = unsafe { PyArray1::borrow_from_array(&ArrayView1::from(items), owner.clone().into_any()) };
            array.readwrite().make_nonwriteable();
            array
        }
        let arrays = this.get().0.arrays();
        (
            view(arrays.offsets, this),
            view(arrays.documents, this),
            view(arrays.starts, this),
            view(arrays.lengths, this),
        )
    }
}
