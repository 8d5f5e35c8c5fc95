//! JSONL by index.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use tokpack_core::jsonl::{self, LineIndex};

use crate::convert::{GivenSources, skipped_list, sources_of, to_json, watched};
use crate::store::Documents;
use crate::tokenizer::Encoding;

/// Documents, their accounts, and the records that were skipped.
pub type Accounted = (Documents, String, Vec<(OsString, u64, String)>);

/// The folder with the file's offsets.
#[pyfunction]
pub fn index_lines(py: Python, path: PathBuf, cache: PathBuf) -> PyResult<PathBuf> {
    watched(py, || Ok(LineIndex::open(&path, &cache)?.folder))
}

#[pyfunction]
pub fn open_jsonl(
    py: Python,
    paths: Vec<PathBuf>,
    cache: PathBuf,
    encoding: &Encoding,
    sources: GivenSources,
) -> PyResult<Accounted> {
    let sources = sources_of(sources)?;
    let (documents, counts, skipped) = watched(py, || {
        let indices = paths.iter().map(|path| LineIndex::open(path, &cache)).collect::<Result<Vec<_>, _>>()?;
        jsonl::open_documents(&indices, &encoding.0, sources.as_ref())
    })?;
    Ok((documents.into(), to_json(counts), skipped_list(skipped)))
}
