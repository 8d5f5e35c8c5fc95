//! Errors, paths, JSON and waits across the boundary.

use std::ffi::OsString;
use std::path::PathBuf;

use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokpack_core::fork::between_forks;
use tokpack_core::storage::{Location, remote};
use tokpack_core::store::{SkippedRecord, Sources};
use tokpack_core::watch::{self, Watch};
use tokpack_core::{Error, ErrorKind};

const PROGRESS: &str = "tokpack._util.progress";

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

/// The files, and the runs as three numbers each.
pub type GivenSources<'py> = Option<(Vec<PathBuf>, PyReadonlyArray1<'py, u64>)>;

pub fn sources_of(given: GivenSources) -> PyResult<Option<Sources>> {
    let Some((files, runs)) = given else { return Ok(None) };
    Ok(Some(Sources::new(files.into_iter().map(Location::parse).collect(), runs.as_slice()?.as_chunks().0)))
}

/// Runs `work` without the GIL.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> tokpack_core::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(exception)
}

/// Like [`detached`], for work that may take long. It stops at Ctrl-C, and its progress is shown.
pub fn watched<T: Send>(py: Python, work: impl FnOnce() -> tokpack_core::Result<T> + Send) -> PyResult<T> {
    let report = |watch: &Watch| {
        Python::attach(|py| {
            listen(py)?;
            py.import(PROGRESS)?.call_method1("show_documents", watch.progress()).map(drop)
        })
    };
    py.detach(|| watch::watched(work, report))?.map_err(exception)
}

/// For a read of documents, which a fork in another thread waits for. It is short unless they are in a bucket.
#[inline]
pub fn reading<T: Send>(
    py: Python,
    is_remote: bool,
    work: impl FnOnce() -> tokpack_core::Result<T> + Send,
) -> PyResult<T> {
    if is_remote { watched(py, || between_forks(work)) } else { detached(py, || between_forks(work)) }
}

/// For a thread that waits: raises after Ctrl-C, and tells the user of a bucket that fails.
pub fn listen(py: Python) -> PyResult<()> {
    if let Some(notice) = remote::take_notice() {
        py.import(PROGRESS)?.call_method1("show_wait", (notice,))?;
    }
    py.check_signals()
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
