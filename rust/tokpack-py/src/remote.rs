use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use tokpack_core::{Error, files, remote};

use crate::convert::detached;

/// The objects at any depth under a URL.
#[pyfunction]
pub fn list_objects(py: Python, url: PathBuf) -> PyResult<Vec<OsString>> {
    let listed = detached(py, || {
        remote::list_inputs(&url).map_err(|error| Error::Input(format!("{}: {error}", url.display())))
    })?;
    Ok(listed.into_iter().map(Into::into).collect())
}

#[pyfunction]
pub fn read_object(py: Python, url: PathBuf) -> PyResult<Vec<u8>> {
    detached(py, || files::read(&url))
}
