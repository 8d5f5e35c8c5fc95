//! Documents: of a store, of other tools' files, or in memory.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use serde_json::json;
use tokpack_ingest::tokenize;
use tokpack_io::remote::BlockCache;
use tokpack_io::{Location, memory};
use tokpack_store::foreign::{self, Boundaries, BoundaryFormat, TokenFile};
use tokpack_store::scan::scan_bytes;
use tokpack_store::{self as store, Access, Counts, Dtype, Grouping, Manifest, Vocabulary};

use crate::convert::{
    Array, Plain, cancellable, detached, exception, location_text, reading, shared_bytes, skipped_list,
};
use crate::tokenizer::{Files, shared_files};

#[pyclass(frozen, module = "tokpack._native")]
pub struct Documents {
    pub inner: Arc<store::Documents>,
}

impl From<store::Documents> for Documents {
    fn from(documents: store::Documents) -> Self {
        Self { inner: documents.into() }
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
type Described = (ArrayFile, Plain<Option<Dtype>>, Option<(Plain<BoundaryFormat>, PathBuf)>, Option<ArrayFile>);

#[pymethods]
impl Documents {
    #[staticmethod]
    fn open_store(py: Python, root: PathBuf, access: GivenAccess) -> PyResult<Self> {
        cancellable(py, || store::open(&Location::parse(root), access_of(access), false)).map(Into::into)
    }

    /// Opens the store in a `JsonlDataset`'s cache.
    #[staticmethod]
    fn open_cache(py: Python, root: PathBuf) -> PyResult<Self> {
        cancellable(py, || store::open(&Location::Disk(root.into()), Access::on_disk(true), true)).map(Into::into)
    }

    #[staticmethod]
    fn open_files(
        py: Python,
        files: Vec<Described>,
        vocabulary: Plain<Vocabulary>,
        boundaries: Plain<Boundaries>,
        access: GivenAccess,
    ) -> PyResult<Self> {
        let located = |(path, start): ArrayFile| (Location::parse(path), start);
        let file = |(tokens, dtype, boundaries, masks): Described| TokenFile {
            tokens: located(tokens),
            dtype: dtype.0,
            boundaries: boundaries.map(|(format, path)| (format.0, Location::parse(path))),
            masks: masks.map(located),
        };
        let files: Vec<_> = files.into_iter().map(file).collect();
        cancellable(py, || foreign::open(&files, vocabulary.0, boundaries.0, &access_of(access))).map(Into::into)
    }

    /// `groups` has their offsets.
    /// It keeps `tokens` itself, so nothing may write to that array while these documents are in use.
    #[staticmethod]
    fn in_memory(
        tokens: PyReadonlyArray1<u8>,
        dtype: Plain<Dtype>,
        offsets: PyReadonlyArray1<i64>,
        masks: Option<PyReadonlyArray1<u8>>,
        groups: Option<PyReadonlyArray1<i64>>,
        pairs: bool,
        vocabulary: Plain<Vocabulary>,
    ) -> PyResult<Self> {
        let py = tokens.py();
        let grouping = match groups {
            _ if pairs => Grouping::Pairs,
            Some(offsets) => Grouping::Offsets(bytemuck::cast_slice(offsets.as_slice()?).to_vec()),
            None => Grouping::None,
        };
        let masks = masks.map(|masks| masks.as_slice().map(Vec::from)).transpose()?;
        let bytes = shared_bytes(&tokens)?;
        let offsets = bytemuck::cast_slice(offsets.as_slice()?).to_vec();
        detached(py, || {
            store::Documents::in_memory(bytes, dtype.0, offsets, masks, grouping, vocabulary.0).map(Into::into)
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

    fn filter(&self, py: Python, is_kept: PyReadonlyArray1<bool>, reason: &str) -> PyResult<Self> {
        let is_kept = is_kept.as_slice()?;
        cancellable(py, || self.inner.filter(is_kept, reason)).map(Into::into)
    }

    fn with_vocabulary(&self, vocabulary: Plain<Vocabulary>) -> Self {
        let mut documents = store::Documents::clone(&self.inner);
        documents.vocabulary = vocabulary.0;
        documents.into()
    }

    fn __len__(&self) -> usize {
        self.inner.count()
    }

    fn lengths<'py>(&self, py: Python<'py>) -> PyResult<Array<'py, i64>> {
        Ok(cancellable(py, || self.inner.lengths())?.into_pyarray(py))
    }

    fn ids<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Array<'py, i64>> {
        let ids = reading(py, self.inner.is_remote(), || {
            let document = self.inner.get(index)?;
            let mut ids = memory::zeroed(document.length())?;
            document.read(0, &mut ids).map(|()| ids)
        });
        Ok(ids?.into_pyarray(py))
    }

    fn loss_mask<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Array<'py, bool>> {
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
        cancellable(py, || self.inner.fingerprint())
    }

    #[getter]
    fn known_fingerprint(&self) -> Option<String> {
        self.inner.known_fingerprint()
    }

    fn shard_names(&self) -> Vec<(String, u64)> {
        self.inner.shard_names()
    }

    fn stored_indices<'py>(&self, py: Python<'py>) -> Option<Array<'py, i64>> {
        let indices = self.inner.stored_indices()?;
        Some(Vec::from_iter(indices.iter().map(|&index| index as i64)).into_pyarray(py))
    }

    fn identity(&self, py: Python, sample_size: usize, with_groups: bool) -> PyResult<Plain<store::Identity>> {
        cancellable(py, || self.inner.identity(sample_size, with_groups)).map(Plain)
    }

    fn counts(&self, py: Python) -> PyResult<Plain<Counts>> {
        cancellable(py, || self.inner.counts()).map(Plain)
    }

    #[getter]
    fn megatron_prefixes(&self) -> Option<Vec<(OsString, u64, u64)>> {
        self.inner.megatron_prefixes()
    }

    #[getter]
    fn has_several_eos(&self) -> bool {
        self.inner.has_several_eos()
    }

    /// The fingerprints of the templates that wrote its chats.
    #[getter]
    fn chat_templates(&self) -> Vec<&str> {
        self.inner.provenance.history.chats.iter().map(|chats| &*chats.template).collect()
    }

    #[getter]
    fn has_older_chats(&self) -> bool {
        self.inner.provenance.history.has_older_chats()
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
    fn vocabulary(&self) -> Plain<&Vocabulary> {
        Plain(&self.inner.vocabulary)
    }

    #[getter]
    fn tokenizer_path(&self) -> Option<OsString> {
        self.inner.tokenizer_path().as_ref().map(location_text)
    }

    fn tokenizer_files(&self, py: Python) -> PyResult<Vec<(String, Vec<u8>)>> {
        cancellable(py, || self.inner.tokenizer_files())
    }

    fn check_older_shards(&self, py: Python) -> PyResult<()> {
        cancellable(py, || self.inner.check_older_shards())
    }

    /// Some of the manifest of a whole store, or nothing for any other documents.
    #[getter]
    fn summary(&self) -> Plain<serde_json::Value> {
        let Some(store) = self.inner.whole_store() else { return Plain(json!({})) };
        let Manifest { dtype, recipe, engine, .. } = &store.manifest;
        Plain(json!({"dtype": dtype, "recipe": recipe, "engine": engine}))
    }

    fn skipped(&self, py: Python, limit: usize) -> PyResult<Vec<(OsString, u64, String)>> {
        cancellable(py, || self.inner.skipped(limit)).map(skipped_list)
    }

    /// Some documents of a whole store, each with the text of its source record.
    fn source_texts(&self, py: Python, count: usize) -> PyResult<Vec<(usize, String)>> {
        let Some(store) = self.inner.whole_store() else { return Ok(Vec::new()) };
        cancellable(py, || tokenize::source_texts(&self.inner, &store.manifest, count))
    }

    fn save(&self, py: Python, root: PathBuf, tokenizer: Files, unit_bytes: u64, overwrite: bool) -> PyResult<()> {
        let tokenizer = shared_files(tokenizer);
        cancellable(py, || store::save(&self.inner, &Location::parse(root), &tokenizer, unit_bytes, overwrite))
    }

    fn save_view(&self, py: Python, root: PathBuf, overwrite: bool) -> PyResult<()> {
        cancellable(py, || store::save_view(&self.inner, &Location::parse(root), overwrite))
    }

    /// The folders of all the stores and saved views that it draws on.
    #[getter]
    fn roots(&self) -> Vec<OsString> {
        self.inner.provenance.stores.iter().map(|store| location_text(&store.root)).collect()
    }

    /// The stores that saved views have led to, each with its revision.
    #[getter]
    fn pinned_sources(&self) -> Vec<(OsString, usize)> {
        let pinned = self.inner.provenance.stores.iter().filter(|store| store.is_pinned);
        pinned.map(|store| (location_text(&store.root), store.manifest.appends.len())).collect()
    }

    /// The documents after the first job and after each append, or only their number if this is no whole store.
    #[getter]
    fn revision_sizes(&self) -> Vec<u64> {
        self.inner.whole_store().map_or(vec![self.inner.count() as u64], store::Store::revision_sizes)
    }

    /// How many appends a whole store has had.
    #[getter]
    fn appends(&self) -> usize {
        self.inner.whole_store().map_or(0, |store| store.manifest.appends.len())
    }

    fn revision(&self, appends: usize) -> PyResult<Self> {
        self.inner.revision(appends).map(Into::into).map_err(exception)
    }

    /// Whether any store that it draws on has been appended to, apart from those behind a saved view.
    #[getter]
    fn has_appends(&self) -> bool {
        self.inner.provenance.stores.iter().any(|store| !store.is_pinned && !store.manifest.appends.is_empty())
    }

    #[getter]
    fn column_names(&self) -> Vec<String> {
        self.inner.column_names()
    }

    #[getter]
    fn token_columns(&self) -> Plain<Vec<store::TokenColumn>> {
        Plain(self.inner.token_columns())
    }

    #[getter]
    fn column_files(&self) -> Option<Vec<OsString>> {
        self.inner.column_files().map(|files| files.into_iter().map(location_text).collect())
    }

    #[getter]
    fn has_groups(&self) -> bool {
        self.inner.has_groups()
    }

    #[getter]
    fn may_share(&self) -> bool {
        self.inner.may_share()
    }

    /// The `shape` of preference data, or None for any other.
    #[getter]
    fn preference_shape(&self) -> Option<&'static str> {
        self.inner.feedback().shape()
    }

    fn group_offsets<'py>(&self, py: Python<'py>) -> PyResult<Array<'py, i64>> {
        let offsets = cancellable(py, || self.inner.group_offsets())?;
        Ok(PyArray1::from_iter(py, offsets.into_iter().map(|offset| offset as i64)))
    }

    #[getter]
    fn deals_whole_groups(&self) -> bool {
        self.inner.deals_whole_groups()
    }

    fn group_ids<'py>(&self, py: Python<'py>) -> PyResult<Array<'py, i64>> {
        Ok(cancellable(py, || self.inner.group_ids())?.into_pyarray(py))
    }

    fn survey(&self, py: Python, special_ids: Plain<store::SpecialIds>) -> PyResult<Plain<store::Survey>> {
        cancellable(py, || store::survey(&self.inner, &special_ids.0)).map(Plain)
    }

    fn input_files<'py>(&self, py: Python<'py>) -> PyResult<(Vec<OsString>, Array<'py, i32>)> {
        let (files, of_each) = cancellable(py, || store::input_files(&self.inner))?;
        Ok((files.into_iter().map(location_text).collect(), of_each.into_pyarray(py)))
    }

    fn verify(&self, py: Python, seq_len: Option<u64>) -> PyResult<Plain<store::Verification>> {
        cancellable(py, || store::verify(&self.inner, seq_len)).map(Plain)
    }
}

#[pyfunction]
pub fn unfinished(py: Python, root: PathBuf) -> PyResult<Plain<Option<store::Unfinished>>> {
    cancellable(py, || store::unfinished(&Location::parse(root))).map(Plain)
}

/// Whether `root` has no store yet, but the work of a job, which one with other options would have to discard.
#[pyfunction]
pub fn has_begun(py: Python, root: PathBuf) -> PyResult<bool> {
    let root = Location::parse(root);
    cancellable(py, || Ok(store::recipe_of_unfinished_job(&root)?.is_some() && Manifest::read(&root)?.is_none()))
}

/// The type in which a store, and Megatron, keep the ids of a vocabulary of that size.
#[pyfunction]
pub fn dtype_for_vocabulary(size: u32) -> Plain<Dtype> {
    Plain(Dtype::for_vocabulary(size))
}

/// `tokens` are the bytes of an array of `dtype`.
#[pyfunction]
pub fn scan_boundaries<'py>(
    py: Python<'py>,
    tokens: PyReadonlyArray1<u8>,
    dtype: Plain<Dtype>,
    eos_id: i128,
    bos_id: Option<i128>,
) -> PyResult<Array<'py, i64>> {
    let bytes = tokens.as_slice()?;
    let name = json!(dtype.0);
    let offsets = detached(py, || scan_bytes(bytes, dtype.0, eos_id, bos_id, name.as_str().unwrap_or_default()))?;
    Ok(bytemuck::cast_vec(offsets).into_pyarray(py))
}
