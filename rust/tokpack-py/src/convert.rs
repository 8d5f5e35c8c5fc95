//! Errors, paths, structs and waits across the boundary.

use std::ffi::OsString;

use arrow_array::RecordBatch;
use arrow_array::ffi_stream::RecordBatchStreamReader;
use bytes::Bytes;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pythonize::{depythonize, pythonize};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokpack_io::cancel::{self, CancelToken};
use tokpack_io::fork::between_forks;
use tokpack_io::{Error, ErrorKind, Location, Reason, remote};
use tokpack_store::SkippedRecord;

pyo3::import_exception!(tokpack.errors, ArgumentError);

/// The Python exception for an error, with its fields.
pub fn exception(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Argument => return ArgumentError::new_err(error.to_string()),
        ErrorKind::OutOfMemory => return PyMemoryError::new_err(error.to_string()),
        ErrorKind::Input => "InputError",
        ErrorKind::Tokenizer => "TokenizerError",
        ErrorKind::Store => "StoreError",
        ErrorKind::Plan => "PlanError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Io => "FileError",
        ErrorKind::Interrupted => "TokpackError",
    };
    let built = Python::attach(|py| {
        let fields = PyDict::new(py);
        fields.set_item("path", error.path())?;
        fields.set_item("line", error.line())?;
        fields.set_item("reason", Plain(error.reason()))?;
        if error.kind() == ErrorKind::Io {
            fields.set_item("errno", error.errno())?;
        }
        let instance = py.import("tokpack.errors")?.getattr(class)?.call((error.to_string(),), Some(&fields))?;
        Ok(PyErr::from_value(instance))
    });
    built.unwrap_or_else(|failure| failure)
}

/// A path or URL as Python takes it.
pub fn location_text(location: &Location) -> OsString {
    location.as_ref().into()
}

/// The file, line and reason of each record.
pub fn skipped_list(records: Vec<SkippedRecord>) -> Vec<(OsString, u64, String)> {
    records.into_iter().map(|(path, line, reason)| (location_text(&path), line, reason)).collect()
}

/// Runs `work` without the GIL.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> tokpack_io::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(exception)
}

/// Like [`detached`], for work that may take long. It stops at Ctrl-C, and its progress is shown.
pub fn cancellable<T: Send>(py: Python, work: impl FnOnce() -> tokpack_io::Result<T> + Send) -> PyResult<T> {
    let report = |cancel: &CancelToken| {
        Python::attach(|py| {
            poll_signals(py)?;
            py.import("tokpack._util.progress")?.call_method1("show_documents", cancel.progress()).map(drop)
        })
    };
    py.detach(|| cancel::cancellable(work, report))?.map_err(exception)
}

/// For a read of documents, which a fork in another thread waits for. It is short unless they are in a bucket.
#[inline]
pub fn reading<T: Send>(
    py: Python,
    is_remote: bool,
    work: impl FnOnce() -> tokpack_io::Result<T> + Send,
) -> PyResult<T> {
    if is_remote { reading_long(py, work) } else { detached(py, || between_forks(work)) }
}

/// Like [`reading`], for work that may take long wherever the documents are.
pub fn reading_long<T: Send>(py: Python, work: impl FnOnce() -> tokpack_io::Result<T> + Send) -> PyResult<T> {
    cancellable(py, || between_forks(work))
}

/// For a thread that waits: raises after Ctrl-C, and tells the user of a bucket that fails.
pub fn poll_signals(py: Python) -> PyResult<()> {
    if let Some(notice) = remote::take_notice() {
        py.import("tokpack._util.notices")?.call_method1("log", (notice,))?;
    }
    py.check_signals()
}

/// A struct or an enum of the core, which Python has as a dict or a string.
pub struct Plain<T>(pub T);

impl<T: DeserializeOwned> FromPyObject<'_, '_> for Plain<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<PyAny>) -> PyResult<Self> {
        depythonize(&value).map(Self).map_err(|error| ArgumentError::new_err(error.to_string()))
    }
}

impl<'py, T: Serialize> IntoPyObject<'py> for Plain<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok(pythonize(py, &self.0)?)
    }
}

pub type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// The bytes of an array, which are not copied. The caller must see to it that nothing writes to them from now on.
#[allow(unsafe_code)]
pub fn shared_bytes(array: &PyReadonlyArray1<u8>) -> PyResult<Bytes> {
    struct Shared {
        bytes: &'static [u8],
        _owner: Py<PyAny>,
    }
    impl AsRef<[u8]> for Shared {
        fn as_ref(&self) -> &[u8] {
            self.bytes
        }
    }
    let bytes = array.as_slice()?;
    // SAFETY: the slice is lent out for no longer than `Shared` lives, which holds a reference to the array. NumPy
    // neither frees nor moves the memory of an array that has such a reference.
    let bytes = unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) };
    Ok(Bytes::from_owner(Shared { bytes, _owner: array.as_any().clone().unbind() }))
}

/// The batches of an Arrow table or record batch, which are not copied.
#[allow(unsafe_code)]
pub fn record_batches(table: &Bound<PyAny>) -> PyResult<impl Iterator<Item = PyResult<RecordBatch>> + use<>> {
    let capsule = table.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
    let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
    let unreadable = |error| {
        let text = format!("the table cannot be read: {error}. Keep only the columns to tokenize");
        exception(Error::input(Reason::Unreadable, text))
    };
    // SAFETY: by the Arrow PyCapsule interface, a capsule of that name holds a valid stream. `from_raw` moves
    // it out and leaves a released one, which is what the capsule's destructor expects.
    let batches = unsafe { RecordBatchStreamReader::from_raw(stream.as_ptr().cast()) }.map_err(unreadable)?;
    Ok(batches.map(move |batch| batch.map_err(unreadable)))
}
