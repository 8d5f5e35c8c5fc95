//! Opens a finished store. Only the manifest is read; shards are opened on first use.

use std::sync::Arc;

use tokpack_io::{Error, Location, Reason, Result};

use super::blob::Blob;
use super::index::Index;
use super::manifest::{FileKind, SideFile};
use super::origins::Origins;
use super::raw_file::{Access, FileRole, RawFile};
use super::replaced::diagnose_replacement;
use super::saved_view::open_view;
use super::shard::{Array, Bounds, Metadata, Shard};
use super::{ColumnFile, Documents, Dtype, Groups, Manifest, Receipt, Store, unfinished};
use crate::counts::Counts;

/// Opens the store in `root`. `is_cache` marks a `JsonlDataset`'s.
pub fn open(root: &Location, access: Access, is_cache: bool) -> Result<Documents> {
    let Some(manifest) = Manifest::read(root)? else {
        let state = match unfinished(root)? {
            Some(job) if job.units > 0 => format!("is unfinished, with {} of {} units done", job.units_done, job.units),
            Some(_) => "is unfinished".into(),
            None => {
                return Err(
                    Error::store(Reason::NotFound, format!("{root} holds no store. Check the path")).about(root)
                );
            }
        };
        let message = format!("{root} {state}. Run the same command again to finish it");
        return Err(Error::store(Reason::Unfinished, message).about(root));
    };
    let store = Arc::new(Store { is_cache, ..Store::new(root.clone(), manifest) });
    match &store.manifest.view {
        Some(view) => open_view(&store, view, &access),
        None => Ok(documents_of(root, &store.manifest, &access).of_store(store)),
    }
}

pub fn documents_of(root: &Location, manifest: &Manifest, access: &Access) -> Documents {
    let names: Arc<[String]> = manifest.column_names().into();
    let token_columns: Arc<[_]> = manifest.recipe.token_columns().into();
    let mut shards = Vec::new();
    for (unit, parts) in manifest.units.iter().zip(first_lines(manifest)) {
        if unit.counts.documents == 0 {
            continue;
        }
        let blob = |kind| side_file(root, unit, kind, access);
        let columns = unit.columns.as_ref().map(|columns| {
            let file =
                RawFile::expected(unit.path(root, FileKind::Columns), columns.file.size, FileRole::Lookups, access);
            let blob = match columns.checksums {
                Some(_) => Blob::in_blocks(file, Some((blob(FileKind::ColumnChecksums).into(), 0))),
                None => blob(FileKind::Columns),
            };
            ColumnFile::new(blob, names.clone(), columns.types.clone(), unit.counts.documents)
        });
        let groups = match unit.groups {
            Some(_) => Groups::Stored(blob(FileKind::Groups)),
            None if manifest.recipe.splits_turns() => Groups::ByOrigin,
            None => Groups::None,
        };
        let sources = sources_of(root, unit, access);
        let metadata = Metadata {
            columns,
            token_columns: token_columns.clone(),
            groups,
            feedback: manifest.recipe.feedback(),
            sources,
        };
        shards.push(Shard { metadata, ..shard(root, unit, parts, manifest.dtype, access) }.into());
    }
    Documents::new(shards, manifest.vocabulary.clone())
}

pub(super) fn side_file(root: &Location, unit: &Receipt, kind: FileKind, access: &Access) -> Blob {
    Blob::side_file(unit.path(root, kind), unit.side_file(kind).unwrap_or(&SideFile::default()), access)
}

fn sources_of(root: &Location, unit: &Receipt, access: &Access) -> Origins {
    let Some(sources) = &unit.sources else { return Origins::Unknown };
    Origins::of_sources(side_file(root, unit, FileKind::Sources, access), &sources.files)
}

/// Opens a unit's tokens, index, masks, token values and origins. `parts` has each input's path and first line.
pub(super) fn shard(
    root: &Location,
    unit: &Receipt,
    parts: Vec<(Location, u64)>,
    dtype: Dtype,
    access: &Access,
) -> Shard {
    let sums = unit.checksums.as_ref().map(|_| Arc::new(side_file(root, unit, FileKind::Checksums, access)));
    let blob = |kind, role| {
        let file = RawFile::expected(unit.path(root, kind), unit.size(kind, dtype).unwrap_or(0), role, access);
        let start = unit.size_of_checksums(FileKind::IN_BLOCKS.into_iter().take_while(|&other| other != kind), dtype);
        Blob::in_blocks(file, sums.clone().map(|sums| (sums, start)))
    };
    let Counts { documents, tokens, .. } = unit.counts;
    let shard = Shard::new(
        Array::bare(blob(FileKind::Tokens, FileRole::Bulk), dtype),
        Bounds::Index(Index { blob: blob(FileKind::Index, FileRole::Lookups), dtype, documents, tokens }),
        unit.has_masks.then(|| Array::bare(blob(FileKind::Masks, FileRole::Bulk), Dtype::Uint8)),
        Origins::Runs { runs: side_file(root, unit, FileKind::Origins, access), parts },
    );
    let token_values = unit.token_value_bytes.map(|_| blob(FileKind::TokenValues, FileRole::Bulk));
    Shard { content: Some(unit.content), token_values, is_megatron: true, ..shard }
}

/// For each unit, its parts' paths and the numbers of their first lines.
pub fn first_lines(manifest: &Manifest) -> impl Iterator<Item = Vec<(Location, u64)>> {
    let mut next_line = 1u64;
    manifest.units.iter().map(move |unit| {
        let parts = unit.parts.iter().zip(&unit.lines).map(|(part, &lines)| {
            let first = if part.start == 0 { 1 } else { next_line };
            next_line = first.saturating_add(lines);
            (part.path.clone(), first)
        });
        parts.collect()
    })
}

/// A record's file, line and reason.
pub type SkippedRecord = (Location, u64, String);

/// The first `limit` records that `on_error="skip"` left out.
pub(super) fn skipped_records(root: &Location, manifest: &Manifest, limit: usize) -> Result<Vec<SkippedRecord>> {
    let mut records = Vec::new();
    for (unit, parts) in manifest.units.iter().zip(first_lines(manifest)).filter(|(unit, _)| unit.skipped.size > 0) {
        if records.len() == limit {
            break;
        }
        let path = unit.path(root, FileKind::Skipped);
        let bytes = read_checked(&path, &unit.skipped)?;
        let sources = sources_of(root, unit, &Access::on_disk(true));
        for entry in serde_json::Deserializer::from_slice(&bytes).into_iter().take(limit - records.len()) {
            let (part, line, reason): (usize, u64, String) = entry.map_err(|error| Error::damaged(&path, error))?;
            let (file, first_line) =
                parts.get(part).ok_or_else(|| Error::damaged(&path, "it names an unknown file"))?;
            let (file, line) = sources.behind((file, first_line.saturating_add(line)))?;
            records.push((file.clone(), line, reason));
        }
    }
    Ok(records)
}

pub(super) fn read_checked(path: &Location, expected: &SideFile) -> Result<Vec<u8>> {
    let bytes = path.read().map_err(diagnose_replacement)?;
    if SideFile::of(&bytes) != *expected {
        return Err(Error::damaged(path, "its checksum is not the one in the manifest"));
    }
    Ok(bytes)
}
