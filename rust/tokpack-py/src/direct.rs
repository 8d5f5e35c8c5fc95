use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokpack_core::direct::{self, LineIndex, Share};
use tokpack_core::input::{Part, Stamp, plan_units};
use tokpack_core::pipeline::RecordEncoder;
use tokpack_core::remote;
use tokpack_core::store::{SkippedRecord, Vocabulary};

use crate::convert::{detached, from_json, interruptible, to_json};
use crate::documents::Documents;
use crate::tokenizer::Encoding;

/// Documents, their accounts, and the records that were skipped.
type Accounted = (Documents, String, Vec<(OsString, u64, String)>);

fn listed(skipped: Vec<SkippedRecord>) -> Vec<(OsString, u64, String)> {
    skipped.into_iter().map(|(path, line, reason)| (path.into(), line, reason)).collect()
}

/// The folder with the file's offsets.
#[pyfunction]
pub fn index_lines(py: Python, path: PathBuf, cache: PathBuf) -> PyResult<PathBuf> {
    interruptible(py, |check| Ok(LineIndex::open(&path, &cache, check)?.folder))
}

#[pyfunction]
pub fn open_jsonl(py: Python, paths: Vec<PathBuf>, cache: PathBuf, encoding: &Encoding) -> PyResult<Accounted> {
    let (documents, counts, skipped) = interruptible(py, |check| {
        let indices = paths.iter().map(|path| LineIndex::open(path, &cache, check)).collect::<Result<Vec<_>, _>>()?;
        direct::open_documents(&indices, &encoding.0, check)
    })?;
    Ok((documents.into(), to_json(counts), listed(skipped)))
}

/// Encodes the records of some files, for cursors.
#[pyclass(frozen, module = "tokpack._native")]
pub struct Encoder {
    records: Arc<RecordEncoder>,
    vocabulary: Vocabulary,
    #[pyo3(get)]
    recipe: String,
    /// Each file's size and, for a remote one, what stands for its ETag.
    #[pyo3(get)]
    versions: Vec<(u64, Option<i64>)>,
}

#[pymethods]
impl Encoder {
    #[new]
    fn new(py: Python, encoding: &Encoding, paths: Vec<PathBuf>, date: i64) -> PyResult<Self> {
        detached(py, || {
            let parts = plan_units(&paths, u64::MAX)?.concat();
            let version = |part: &Part| part.stamp.filter(|_| remote::is_url(&part.path)).map(Stamp::version);
            let versions = parts.iter().map(|part| (part.end, version(part))).collect();
            let shape = encoding.0.shape_of_files(parts)?;
            let (recipe, vocabulary) = (to_json(encoding.0.recipe(&shape)), encoding.0.settings.vocabulary.clone());
            Ok(Self { records: encoding.0.encoder(shape, date, 1)?.into(), vocabulary, recipe, versions })
        })
    }

    #[getter]
    fn has_masks(&self) -> bool {
        self.records.has_masks()
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Cursor(Mutex<direct::Cursor>);

#[pymethods]
impl Cursor {
    #[new]
    fn new(encoder: &Encoder, shares: Vec<(PathBuf, u64, u64)>, options: &str, position: &str) -> PyResult<Self> {
        let shares = shares.into_iter().map(|(path, index, of)| Share { path, index, of }).collect();
        let position = from_json::<Option<_>>(position)?.unwrap_or_default();
        let (records, vocabulary) = (encoder.records.clone(), encoder.vocabulary.clone());
        Ok(Self(direct::Cursor::new(records, vocabulary, shares, from_json(options)?, position).into()))
    }

    fn position(&self) -> String {
        to_json(self.0.lock().position())
    }

    fn next_window(&self, py: Python) -> PyResult<Accounted> {
        let window = detached(py, || self.0.lock().next_window())?;
        Ok((window.documents.into(), to_json(window.counts), listed(window.skipped)))
    }
}
