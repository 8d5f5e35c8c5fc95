//! Opens a saved view as the very documents that were saved, so that their plans and states fit it.

use std::sync::Arc;

use tokpack_io::{Error, Result, parallel};

use super::indices::decode_indices;
use super::{AddedColumns, AddedTokenColumn, CHECKSUMS, COLUMNS, INDICES, SavedView, TOKEN_VALUES, blob_of, path_of};
use crate::store::manifest::MANIFEST;
use crate::store::raw_file::RawFile;
use crate::store::{Access, Blob, ColumnFile, Documents, FileRole, Provenance, Store, documents_of};

/// Opens `view`, which is that of the manifest of `store`.
pub fn open_view(store: &Arc<Store>, view: &SavedView, access: &Access) -> Result<Documents> {
    let Store { root, manifest, .. } = &**store;
    let damaged = || Error::damaged(root.join(MANIFEST), "it does not fit its sources");
    let sources = parallel::try_map(view.sources.iter(), root.concurrency(), |source| source.find(root))?;
    let of_sources: Vec<_> =
        sources.iter().map(|source| documents_of(&source.root, &source.manifest, access)).collect();
    let mut shards = Vec::new();
    for run in &view.shards {
        let own = of_sources[run.source].shards.get(run.start..run.end).ok_or_else(damaged)?;
        shards.extend(own.iter().map(|shard| (shard.clone(), run.eos_id)));
    }

    let mut documents = Documents::with_eos_ids(shards, manifest.vocabulary.clone());
    let count = manifest.counts.documents as usize;
    if !view.takes_all {
        let file = blob_of(root, &view.indices, INDICES, access);
        documents.selection = Some(decode_indices(&file, count, documents.count() as u64)?.into());
    } else if documents.count() != count {
        return Err(damaged());
    }
    documents.has_merged_shards = view.has_merged_shards;
    documents.further_turns = Some(view.further_turns);
    documents.provenance = Provenance::of_saved_view(store.clone(), sources).into();

    if let Some(AddedColumns { names, types, file }) = &view.columns {
        let blob = blob_of(root, file, COLUMNS, access);
        let file = ColumnFile::new(blob, names[..].into(), types.clone(), count as u64);
        for (column, name) in names.iter().enumerate() {
            documents = documents.with_column(name, file.read_all(column)?)?;
        }
    }
    for AddedTokenColumn { column, values, checksums } in &view.token_columns {
        let file = RawFile::expected(path_of(root, values, TOKEN_VALUES), values.size, FileRole::Bulk, access);
        let sums = blob_of(root, checksums, CHECKSUMS, access);
        documents = documents.with_token_column(column.clone(), Blob::in_blocks(file, Some((sums.into(), 0))))?;
    }
    Ok(documents)
}
