//! Documents: of a store, of other tools' files, or in memory.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::json;
use tokpack_core::columns::ColumnType;
use tokpack_core::storage::Location;
use tokpack_core::storage::remote::BlockCache;
use tokpack_core::store::foreign::{self, TokenFile};
use tokpack_core::store::{self, Access, Dtype, Grouping, Manifest};
use tokpack_core::{Error, memory, tokenize, with_integer};

use crate::convert::{detached, exception, from_json, location_text, named, reading, skipped_list, to_json, watched};

#[pyclass(frozen, module = "tokpack._native")]
pub struct Documents {
    pub inner: Arc<store::Documents>,
    /// Present for a whole store.
    store: Option<Arc<(Location, Manifest)>>,
}

impl From<store::Documents> for Documents {
    fn from(documents: store::Documents) -> Self {
        Self { inner: documents.into(), store: None }
    }
}

/// Whether to map files, and the folder and the size of the cache for objects.
type GivenAccess = (bool, PathBuf, u64);

fn access_of((mmap, cache_dir, cache_bytes): GivenAccess) -> Access {
    Access { mmap, cache: BlockCache::shared(cache_dir, cache_bytes) }
}

/// A path or URL, and the size of the header before the array.
type ArrayFile = (PathBuf, u64);
/// The tokens, their type, the format and path of their boundaries, and their masks.
type Described = (ArrayFile, Option<String>, Option<(String, PathBuf)>, Option<ArrayFile>);

#[pymethods]
impl Documents {
    #[staticmethod]
    fn open_store(py: Python, root: PathBuf, access: GivenAccess) -> PyResult<Self> {
        let root = Location::parse(root);
        let (documents, manifest) = watched(py, || store::open(&root, access_of(access)))?;
        Ok(Self { inner: documents.into(), store: Some((root, manifest).into()) })
    }

    #[staticmethod]
    fn open_files(
        py: Python,
        files: Vec<Described>,
        vocabulary: &str,
        boundaries: &str,
        access: GivenAccess,
    ) -> PyResult<Self> {
        let files = files.into_iter().map(|(tokens, dtype, boundaries, masks)| {
            let boundaries = boundaries
                .map(|(format, path)| named(&format).map(|format| (format, Location::parse(path))))
                .transpose()?;
            let located = |(path, start): ArrayFile| (Location::parse(path), start);
            let (tokens, masks) = (located(tokens), masks.map(located));
            Ok(TokenFile { tokens, dtype: dtype.as_deref().map(named).transpose()?, boundaries, masks })
        });
        let files = files.collect::<PyResult<Vec<_>>>()?;
        let vocabulary = from_json(vocabulary)?;
        let boundaries = named(boundaries)?;
        watched(py, || foreign::open(&files, vocabulary, boundaries, &access_of(access))).map(Into::into)
    }

    /// `groups` has their offsets.
    #[staticmethod]
    fn in_memory(
        tokens: PyReadonlyArray1<u8>,
        dtype: &str,
        offsets: PyReadonlyArray1<i64>,
        masks: Option<PyReadonlyArray1<u8>>,
        groups: Option<PyReadonlyArray1<i64>>,
        pairs: bool,
        vocabulary: &str,
    ) -> PyResult<Self> {
        let py = tokens.py();
        let grouping = match groups {
            _ if pairs => Grouping::Pairs,
            Some(offsets) => Grouping::Offsets(bytemuck::cast_slice(offsets.as_slice()?).to_vec()),
            None => Grouping::None,
        };
        let dtype = named(dtype)?;
        let vocabulary = from_json(vocabulary)?;
        let masks = masks.map(|masks| masks.as_slice().map(Vec::from)).transpose()?;
        let tokens = tokens.as_slice()?;
        let offsets = bytemuck::cast_slice(offsets.as_slice()?).to_vec();
        detached(py, || {
            let mut bytes = memory::zeroed(tokens.len())?;
            bytes.copy_from_slice(tokens);
            store::Documents::in_memory(bytes, dtype, offsets, masks, grouping, vocabulary).map(Into::into)
        })
    }

    #[staticmethod]
    fn concat(parts: Vec<PyRef<Self>>) -> PyResult<Self> {
        store::Documents::concat(&parts.iter().map(|part| &*part.inner).collect::<Vec<_>>())
            .map(Into::into)
            .map_err(exception)
    }

    fn select(&self, py: Python, indices: PyReadonlyArray1<i64>) -> PyResult<Self> {
        let indices = indices.as_slice()?;
        detached(py, || self.inner.select(indices)).map(Into::into)
    }

    fn with_vocabulary(&self, vocabulary: &str) -> PyResult<Self> {
        let mut documents = store::Documents::clone(&self.inner);
        documents.vocabulary = from_json(vocabulary)?;
        Ok(Self { inner: documents.into(), store: self.store.clone() })
    }

    fn __len__(&self) -> usize {
        self.inner.count()
    }

    fn lengths<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        Ok(watched(py, || self.inner.lengths())?.into_pyarray(py))
    }

    fn ids<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let ids = reading(py, self.inner.is_remote(), || {
            let document = self.inner.get(index)?;
            let mut ids = memory::zeroed(document.length())?;
            document.read(0, &mut ids).map(|()| ids)
        });
        Ok(ids?.into_pyarray(py))
    }

    fn loss_mask<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let mask: PyResult<Vec<bool>> = reading(py, self.inner.is_remote(), || {
            let document = self.inner.get(index)?;
            let mask = document.mask(0..document.length())?;
            Ok(mask.map_or_else(
                || vec![true; document.length()],
                |mask| mask.iter().map(|&trained| trained != 0).collect(),
            ))
        });
        Ok(mask?.into_pyarray(py))
    }

    fn origin(&self, py: Python, index: usize) -> PyResult<Option<(OsString, u64)>> {
        let origin = reading(py, self.inner.is_remote(), || self.inner.get(index)?.origin())?;
        Ok(origin.map(|(path, line)| (location_text(path), line)))
    }

    fn fingerprint(&self, py: Python) -> PyResult<String> {
        watched(py, || self.inner.fingerprint())
    }

    #[getter]
    fn known_fingerprint(&self) -> Option<String> {
        self.inner.known_fingerprint()
    }

    fn summarize_lengths(&self, py: Python) -> PyResult<(u64, String)> {
        watched(py, || self.inner.summarize_lengths())
    }

    #[getter]
    fn selection_fingerprint(&self) -> Option<String> {
        self.inner.selection_fingerprint()
    }

    #[getter]
    fn prefixes(&self) -> Option<Vec<OsString>> {
        self.inner.prefixes().map(|prefixes| prefixes.into_iter().map(location_text).collect())
    }

    #[getter]
    fn prefix_sizes(&self) -> Vec<(u64, u64)> {
        self.inner.prefix_sizes()
    }

    #[getter]
    fn has_several_eos(&self) -> bool {
        self.inner.has_several_eos()
    }

    #[getter]
    fn is_made_on_demand(&self) -> bool {
        self.inner.is_made_on_demand()
    }

    /// For each way in which its chats were made, the templates' fingerprint and whether the rules were older.
    #[getter]
    fn chat_sources(&self) -> Vec<(String, bool)> {
        self.inner.chat_sources().into_iter().map(|chats| (chats.template.clone(), chats.has_older_rules)).collect()
    }

    #[getter]
    fn is_remote(&self) -> bool {
        self.inner.is_remote()
    }

    /// Whether any of its files are read with system calls, though they could be mapped.
    #[getter]
    fn avoids_mapping(&self) -> bool {
        self.inner.avoids_mapping()
    }

    #[getter]
    fn has_masks(&self) -> bool {
        self.inner.has_masks()
    }

    #[getter]
    fn vocabulary(&self) -> String {
        to_json(&self.inner.vocabulary)
    }

    #[getter]
    fn tokenizer_path(&self) -> Option<OsString> {
        self.inner.tokenizer_path.as_ref().map(location_text)
    }

    /// The manifest without its units, or null.
    #[getter]
    fn summary(&self) -> String {
        to_json(self.store.as_deref().map(|(_, manifest)| {
            let Manifest { counts, dtype, recipe, engine, units, .. } = manifest;
            json!({"counts": counts, "dtype": dtype, "recipe": recipe, "engine": engine, "units": units.len()})
        }))
    }

    fn skipped(&self, py: Python, limit: usize) -> PyResult<Vec<(OsString, u64, String)>> {
        let Some((root, manifest)) = self.store.as_deref() else { return Ok(Vec::new()) };
        watched(py, || store::skipped_records(root, manifest, limit)).map(skipped_list)
    }

    /// Some documents of a whole store, each with the text of its source record.
    fn source_texts(&self, py: Python, count: usize) -> PyResult<Vec<(usize, String)>> {
        let Some((_, manifest)) = self.store.as_deref() else { return Ok(Vec::new()) };
        watched(py, || tokenize::source_texts(&self.inner, manifest, count))
    }

    fn save(&self, py: Python, root: PathBuf, tokenizer: Vec<(String, PyBackedBytes)>, options: &str) -> PyResult<()> {
        let tokenizer = crate::tokenizer::shared_files(tokenizer);
        let options = from_json(options)?;
        watched(py, || store::save(&self.inner, &Location::parse(root), &tokenizer, &options))
    }

    /// How many appends a whole store has had.
    #[getter]
    fn appends(&self) -> usize {
        self.store.as_deref().map_or(0, |(_, manifest)| manifest.appends.len())
    }

    /// A whole store as it was after that many appends, which must be fewer than it has had.
    fn revision(&self, appends: usize) -> PyResult<Self> {
        let (root, manifest) =
            self.store.as_deref().filter(|_| appends < self.appends()).ok_or_else(|| {
                exception(Error::argument(format!("the store has no revision after {appends} appends")))
            })?;
        let manifest = manifest.revision(appends);
        let shards = manifest.units.iter().filter(|unit| unit.counts.documents > 0).count();
        Ok(Self { inner: self.inner.first_shards(shards).into(), store: Some((root.clone(), manifest).into()) })
    }

    #[getter]
    fn has_appended_shards(&self) -> bool {
        self.inner.has_appended_shards()
    }

    #[getter]
    fn column_names(&self) -> Vec<String> {
        self.inner.column_names()
    }

    #[getter]
    fn column_files(&self) -> Option<Vec<OsString>> {
        self.inner.column_files().map(|files| files.into_iter().map(location_text).collect())
    }

    fn without_selection(&self) -> Self {
        self.inner.without_selection().into()
    }

    /// The columns that have only nulls.
    #[getter]
    fn empty_columns(&self) -> Vec<String> {
        let mut names = self.inner.column_names();
        names.retain(|name| self.inner.column_type(name).is_ok_and(|kind| kind == ColumnType::Null));
        names
    }

    #[getter]
    fn has_groups(&self) -> bool {
        self.inner.has_groups()
    }

    /// The `shape` of preference data, or None for any other.
    #[getter]
    fn preference_shape(&self) -> Option<&'static str> {
        self.inner.feedback().shape()
    }

    fn group_offsets<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let offsets = watched(py, || self.inner.group_offsets())?;
        Ok(PyArray1::from_iter(py, offsets.into_iter().map(|offset| offset as i64)))
    }

    #[getter]
    fn has_groups_by_origin(&self) -> bool {
        self.inner.has_groups_by_origin()
    }

    fn document_ids<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        py.detach(|| self.inner.document_ids()).into_pyarray(py)
    }

    fn group_ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        Ok(watched(py, || self.inner.group_ids())?.into_pyarray(py))
    }

    fn survey(&self, py: Python, special_ids: &str) -> PyResult<String> {
        let special_ids = from_json(special_ids)?;
        watched(py, || store::survey(&self.inner, &special_ids)).map(to_json)
    }

    fn input_files<'py>(&self, py: Python<'py>) -> PyResult<(Vec<OsString>, Bound<'py, PyArray1<i32>>)> {
        let (files, of_each) = watched(py, || store::input_files(&self.inner))?;
        Ok((files.into_iter().map(location_text).collect(), of_each.into_pyarray(py)))
    }

    fn verify(&self, py: Python, seq_len: Option<u64>) -> PyResult<String> {
        watched(py, || {
            if let Some((root, manifest)) = self.store.as_deref() {
                manifest.verify_side_files(root)?;
            }
            store::verify(&self.inner, seq_len).map(to_json)
        })
    }
}

#[pyfunction]
pub fn unfinished(py: Python, root: PathBuf) -> PyResult<String> {
    watched(py, || store::unfinished(&Location::parse(root))).map(to_json)
}

/// Whether an unfinished job in `root` has work that a job with other options would have to discard.
#[pyfunction]
pub fn has_begun(py: Python, root: PathBuf) -> PyResult<bool> {
    watched(py, || store::recipe_of_unfinished_job(&Location::parse(root))).map(|recipe| recipe.is_some())
}

/// The type in which a store, and Megatron, keep the ids of a vocabulary of that size.
#[pyfunction]
pub fn dtype_for_vocabulary(size: u32) -> PyResult<String> {
    from_json(&to_json(Dtype::for_vocabulary(size)))
}

/// `tokens` are the bytes of an aligned array of `dtype`.
#[pyfunction]
pub fn scan_boundaries<'py>(
    py: Python<'py>,
    tokens: PyReadonlyArray1<u8>,
    dtype: &str,
    eos_id: i128,
    bos_id: Option<i128>,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let bytes = tokens.as_slice()?;
    let kind: Dtype = named(dtype)?;
    let offsets = detached(py, || {
        with_integer!(kind, Integer => {
            let narrow = |id| Integer::try_from(id).map_err(|_| Error::argument(format!("the id {id} does not fit in {dtype}")));
            let ids = bytemuck::try_cast_slice(bytes).map_err(Error::argument);
            let ids = if bytes.is_empty() { &[] } else { ids? };
            Ok(store::scan::scan_boundaries(ids, narrow(eos_id)?, bos_id.map(narrow).transpose()?))
        })
    })?;
    Ok(bytemuck::cast_vec(offsets).into_pyarray(py))
}
