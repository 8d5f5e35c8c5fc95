//! Errors and JSON across the boundary.

use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokpack_core::Error;

pyo3::import_exception!(tokpack.errors, TokpackError);
pyo3::import_exception!(tokpack.errors, InputError);
pyo3::import_exception!(tokpack.errors, StoreError);
pyo3::import_exception!(tokpack.errors, PlanError);
pyo3::import_exception!(tokpack.errors, MismatchError);
pyo3::import_exception!(tokpack.errors, FileError);
pyo3::import_exception!(tokpack.errors, TokenizerError);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Argument(_) => PyValueError::new_err(message),
        Error::Input(_) | Error::Unreadable { .. } => InputError::new_err(message),
        Error::Tokenizer(_) => TokenizerError::new_err(message),
        Error::Store(_) => StoreError::new_err(message),
        Error::Plan(_) => PlanError::new_err(message),
        Error::Mismatch(_) => MismatchError::new_err(message),
        Error::Io { .. } => FileError::new_err(message),
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        Error::Interrupted => TokpackError::new_err(message),
    }
}

/// Runs `work` without the GIL.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> tokpack_core::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(exception)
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
            Error::Interrupted
        })
    };
    let result = detached(py, || work(&check));
    raised.into_inner().map_or(result, Err)
}

pub fn from_json<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    // By way of a value, so that the message has no line and column.
    serde_json::from_str(json)
        .and_then(serde_json::from_value)
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

/// The variant of an enum that has this name.
pub fn named<T: DeserializeOwned>(name: &str) -> PyResult<T> {
    from_json(&to_json(name))
}

pub fn to_json(value: impl Serialize) -> String {
    serde_json::json!(value).to_string()
}
