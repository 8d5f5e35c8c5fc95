//! Writes any documents of stores as a saved view.

use std::collections::HashMap;

use serde_json::json;
use tokpack_io::checksums::BlockSums;
use tokpack_io::{AtomicFile, Error, Location, Reason, Result, cancel, fingerprint};
use twox_hash::XxHash3_128;

use super::indices::encode_indices;
use super::source::{Source, contents_of};
use super::{
    AddedColumns, AddedTokenColumn, CHECKSUMS, COLUMNS, INDICES, Kind, SavedView, ShardRun, TOKEN_VALUES, path_of,
};
use crate::columns::Table;
use crate::store::manifest::{FileKind, SideFile};
use crate::store::save::{check_not_empty, fingerprint_of_column, fingerprint_of_token_columns, own_store};
use crate::store::{Documents, Dtype, Folder, Manifest, Recipe, Store, TokenColumn, write_columns};

/// The values of a token column are written in pieces of about this size.
const PIECE_BYTES: usize = 8 << 20;

/// Writes to `root` which documents of which stores these are, and their added columns.
/// If that view is there already, its files are written again.
pub fn save_view(documents: &Documents, root: &Location, overwrite: bool) -> Result<()> {
    check_not_empty(documents, root)?;
    let (stores, shards) = sources_of(documents)?;
    if stores.iter().any(|store| store.root.is_same_place(root)) {
        let text = format!("{root} holds the tokens of these documents, which a view in its place would lose");
        return Err(Error::store(Reason::Exists, text).about(root).with_cure("Name another folder"));
    }
    let finished = Folder::inspect(root, overwrite)?;
    let recipe = recipe_of(documents, &stores)?;
    let replaced = match &finished {
        Some(found) if overwrite => own_store(documents, root, found)?,
        Some(found) if found.recipe != recipe => {
            let difference = "it was made in another way".into();
            return Err(Folder::mismatch(root, found, Reason::Exists, "already holds a store", &[difference]));
        }
        same => same.as_ref(),
    };

    let folder = Folder::begin(root, &recipe, &[], overwrite || finished.is_some(), 0)?;
    let token_columns = documents.added.token_columns().map(|column| write_token_column(documents, column, &folder));
    let view = SavedView {
        sources: stores.iter().map(|store| Source::of(store, root)).collect(),
        shards,
        indices: write_file(&folder, &encode_indices(documents.stored_indices().unwrap_or_default())?, INDICES)?,
        takes_all: !documents.is_view(),
        has_merged_shards: documents.has_merged_shards,
        further_turns: documents.further_turns()?,
        columns: write_added_columns(documents, &folder)?,
        token_columns: token_columns.collect::<Result<_>>()?,
    };
    let is_narrow = stores.iter().all(|store| store.manifest.dtype == Dtype::Uint16);
    let dtype = if is_narrow { Dtype::Uint16 } else { Dtype::Int32 };
    let mut manifest = Manifest::new(recipe, dtype, documents.vocabulary.clone(), Vec::new());
    manifest.fingerprint = manifest.recipe.key();
    manifest.counts = documents.counts()?;
    manifest.view = Some(view);
    cancel::check()?;
    match replaced {
        Some(seen) => folder.finish_over(seen, &manifest),
        None => folder.finish(&manifest),
    }
}

/// Returns the stores that hold the documents' shards, each once, and where each shard is in those.
fn sources_of(documents: &Documents) -> Result<(Vec<&Store>, Vec<ShardRun>)> {
    let mut stores: Vec<&Store> = Vec::new();
    let mut numbers = HashMap::new();
    let mut places = HashMap::new();
    for store in documents.provenance.stores.iter().filter(|store| store.manifest.view.is_none() && !store.is_cache) {
        let Store { root, manifest, .. } = &**store;
        let source = *numbers.entry((root, &manifest.fingerprint)).or_insert(stores.len());
        if source == stores.len() {
            stores.push(store);
            let with_shards = manifest.units.iter().filter(|unit| unit.counts.documents > 0);
            for (number, unit) in with_shards.enumerate() {
                places.entry(unit.path(root, FileKind::Tokens)).or_insert((source, number));
            }
        }
    }
    let mut runs: Vec<ShardRun> = Vec::new();
    for (shard, eos_id) in documents.shards_with_eos_ids() {
        let place = places.get(shard.tokens.blob.path()).filter(|_| shard.content.is_some());
        let &(source, start) = place.ok_or_else(|| {
            let text = "a view can point only into stores, and some of these documents are in memory, \
                        in other tools' files or in the cache of a JsonlDataset";
            Error::store(Reason::Unsupported, text).with_cure("Save a copy, without copy=False (--no-copy)")
        })?;
        match runs.last_mut().filter(|run| (run.source, run.end, run.eos_id) == (source, start, eos_id)) {
            Some(run) => run.end += 1,
            None => runs.push(ShardRun { source, start, end: start + 1, eos_id }),
        }
    }
    Ok((stores, runs))
}

/// Stands for all that the view has, apart from where its sources are.
fn recipe_of(documents: &Documents, stores: &[&Store]) -> Result<Recipe> {
    let sources: Vec<_> = stores.iter().map(|store| contents_of(&store.manifest)).collect();
    let columns = documents.added.column_names().map(|name| Ok((name, fingerprint_of_column(documents, name)?)));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let token_columns: Vec<_> = documents.added.token_columns().cloned().collect();
    let values = (!token_columns.is_empty()).then(|| fingerprint_of_token_columns(documents, &token_columns));
    let special_ids = [documents.vocabulary.eos_id, documents.vocabulary.bos_id];
    let contents =
        json!([sources, documents.identity(0, false)?, special_ids, columns, token_columns, values.transpose()?]);
    Ok(Recipe::from([
        (Recipe::VIEW, json!(fingerprint(contents.to_string().as_bytes()))),
        (Recipe::HISTORY, json!(documents.provenance.history)),
    ]))
}

fn write_file(folder: &Folder, bytes: &[u8], kind: Kind) -> Result<SideFile> {
    let file = SideFile::of(bytes);
    folder.publish_bytes(&path_of(folder.root(), &file, kind), bytes).map(|()| file)
}

fn write_added_columns(documents: &Documents, folder: &Folder) -> Result<Option<AddedColumns>> {
    let names: Vec<String> = documents.added.column_names().cloned().collect();
    let columns: Vec<_> = names.iter().filter_map(|name| documents.added.column(name)).collect();
    if columns.is_empty() {
        return Ok(None);
    }
    let mut table = Table::new(&names);
    let values = (0..documents.count()).flat_map(|row| columns.iter().map(move |column| column.values.get(row)));
    table.extend(values).expect("a column has one type");
    let (bytes, receipt) = write_columns(&table, &table.types)?;
    Ok(Some(AddedColumns { names, types: receipt.types, file: write_file(folder, &bytes.values, COLUMNS)? }))
}

fn write_token_column(documents: &Documents, column: &TokenColumn, folder: &Folder) -> Result<AddedTokenColumn> {
    let draft = AtomicFile::new(&folder.job)?;
    let (mut hash, mut sums, mut size) = (XxHash3_128::new(), BlockSums::default(), 0);
    let (mut pieces, mut tokens, mut bytes) = (Vec::new(), 0, Vec::new());
    cancel::begin_pass(documents.count());
    for (index, length) in documents.lengths()?.into_iter().enumerate() {
        pieces.push((index, 0..length as usize));
        tokens += length as usize;
        if tokens * column.width() >= PIECE_BYTES || index + 1 == documents.count() {
            cancel::check()?;
            documents.read_token_column(column, &pieces, &mut bytes)?;
            draft.write_at(&bytes, size)?;
            hash.write(&bytes);
            sums.add(&bytes);
            size += bytes.len() as u64;
            cancel::advance(pieces.len());
            pieces.clear();
            bytes.clear();
            tokens = 0;
        }
    }
    let values = SideFile { size, checksum: format!("{:032x}", hash.finish_128()) };
    let checksums = write_file(folder, &sums.finish(), CHECKSUMS)?;
    let path = path_of(folder.root(), &values, TOKEN_VALUES);
    path.parent().make_folder()?;
    draft.publish(&path)?;
    path.parent().sync_folder()?;
    Ok(AddedTokenColumn { column: column.clone(), values, checksums })
}
