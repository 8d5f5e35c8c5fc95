//! Errors, paths and JSON across the boundary.

use std::ffi::OsString;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokpack_core::storage::Location;
use tokpack_core::store::SkippedRecord;
use tokpack_core::{Error, ErrorKind};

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
        fields.set_item("reason", error.reason().name())?;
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
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> tokpack_core::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(exception)
}

/// Like [`detached`], for a short read of documents, which a fork in another thread waits for.
pub fn reading<T: Send>(py: Python, work: impl FnOnce() -> tokpack_core::Result<T> + Send) -> PyResult<T> {
    detached(py, || tokpack_core::fork::between_forks(work))
}

/// Like [`detached`], for long work. It gets a function to call often, which fails after Ctrl-C.
pub fn interruptible<T: Send>(
    py: Python,
    work: impl FnOnce(&dyn Fn() -> tokpack_core::Result<()>) -> tokpack_core::Result<T> + Send,
) -> PyResult<T> {
    let raised = std::sync::OnceLock::new();
    let check = || {
        Python::attach(|py| py.check_signals()).map_err(|error| {
            raised.get_or_init(|| error);
            Error::interrupted()
        })
    };
    let result = detached(py, || work(&check));
    raised.into_inner().map_or(result, Err)
}

pub fn from_json<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    // By way of a value, so that the message has no line and column.
    serde_json::from_str(json)
        .and_then(serde_json::from_value)
        .map_err(|error| ArgumentError::new_err(error.to_string()))
}

/// The variant of an enum that has this name.
pub fn named<T: DeserializeOwned>(name: &str) -> PyResult<T> {
    from_json(&to_json(name))
}

pub fn to_json(value: impl Serialize) -> String {
    serde_json::json!(value).to_string()
}
