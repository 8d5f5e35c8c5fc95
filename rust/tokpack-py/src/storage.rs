//! Objects in buckets, and files that appear whole or not at all.

use std::ffi::OsString;
use std::path::PathBuf;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokpack_io::{self as storage, Error, Location, Reason, remote};

use crate::convert::{cancellable, detached};

/// The objects at any depth under a URL.
#[pyfunction]
pub fn list_objects(py: Python, url: &str) -> PyResult<Vec<OsString>> {
    let listed = cancellable(py, || {
        let url = remote::Url::parse(url).ok_or_else(|| Error::argument("only a URL has objects"))?;
        remote::list_inputs(&url).map_err(|cause| Error::input(Reason::Unreadable, cause).in_file(&url))
    })?;
    Ok(listed.iter().map(|url| url.as_ref().into()).collect())
}

#[pyfunction]
pub fn read_object(py: Python, url: &str) -> PyResult<Vec<u8>> {
    cancellable(py, || Location::parse(url).read())
}

#[pyfunction]
pub fn set_profile_command(command: Vec<OsString>) {
    remote::set_profile_command(command);
}

/// The names of the files and folders directly in a folder or under a URL.
#[pyfunction]
pub fn list_names(py: Python, folder: PathBuf) -> PyResult<Vec<String>> {
    Ok(cancellable(py, || Location::parse(folder).list())?.iter().map(|entry| entry.name().into()).collect())
}

/// None if there is no such object.
#[pyfunction]
pub fn object_size(py: Python, url: &str) -> PyResult<Option<u64>> {
    cancellable(py, || Location::parse(url).probe())
}

/// Up to `count` bytes from the start of an object, or None if there is none.
#[pyfunction]
pub fn first_bytes(py: Python, url: &str, count: u64) -> PyResult<Option<Vec<u8>>> {
    cancellable(py, || tokpack_store::first_bytes(&Location::parse(url), count))
}

/// A hidden folder with one draft and its index, which is removed on `close`.
#[pyclass(frozen, module = "tokpack._native")]
pub struct StagingDir {
    folder: Mutex<Option<storage::StagingDir>>,
    #[pyo3(get)]
    draft: PathBuf,
    #[pyo3(get)]
    index_draft: PathBuf,
}

#[pymethods]
impl StagingDir {
    #[new]
    fn new(py: Python, parent: PathBuf) -> PyResult<Self> {
        let folder = detached(py, || storage::StagingDir::new(&Location::parse(parent)))?;
        Ok(Self { draft: folder.draft(), index_draft: folder.index_draft(), folder: Some(folder).into() })
    }

    #[pyo3(signature = (target, index = None, replaces = true))]
    fn publish(&self, py: Python, target: PathBuf, index: Option<PathBuf>, replaces: bool) -> PyResult<()> {
        cancellable(py, || {
            let folder = self.folder.lock();
            let folder = folder.as_ref().ok_or_else(|| Error::argument("the draft's folder is closed"))?;
            folder.publish(&Location::parse(target), index.map(Location::parse).as_ref(), replaces)
        })
    }

    fn close(&self, py: Python) {
        py.detach(|| *self.folder.lock() = None);
    }
}
