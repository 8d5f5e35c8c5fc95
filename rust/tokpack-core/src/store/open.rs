//! Opens a finished store. Only the manifest is read; shards are opened on first use.

use std::path::{Path, PathBuf};

use super::blob::{Access, Blob};
use super::folder::tokenizer_path;
use super::index::Index;
use super::manifest::{Kind, SideFile};
use super::origins::Origins;
use super::shard::{Array, Bounds, Shard};
use super::{Documents, Dtype, Manifest, Receipt, unfinished};
use crate::{Error, Result};

pub fn open(root: &Path, access: Access) -> Result<(Documents, Manifest)> {
    let Some(manifest) = Manifest::read(root)? else {
        let state = match unfinished(root)? {
            Some(job) if job.units > 0 => format!("is unfinished, with {} of {} units done", job.units_done, job.units),
            Some(_) => "is unfinished".into(),
            None => return Err(Error::Store(format!("{} holds no store. Check the path", root.display()))),
        };
        return Err(Error::Store(format!(
            "{} {state}. Run the same tokenize command again to finish it",
            root.display()
        )));
    };
    let units = manifest.units.iter().zip(first_lines(&manifest)).filter(|(unit, _)| unit.counts.documents > 0);
    let shards = units.map(|(unit, parts)| shard(root, unit, parts, manifest.dtype, &access).into()).collect();
    let mut documents = Documents::new(shards, manifest.vocabulary.clone());
    documents.tokenizer_path = manifest.tokenizer_folder.as_ref().map(|name| tokenizer_path(root, name));
    Ok((documents, manifest))
}

fn shard(root: &Path, unit: &Receipt, parts: Vec<(PathBuf, u64)>, dtype: Dtype, access: &Access) -> Shard {
    let blob = |kind| Blob::expected(unit.path(root, kind), unit.size(kind, dtype).unwrap_or(0), access.clone());
    let (documents, tokens) = (unit.counts.documents, unit.counts.tokens);
    Shard {
        maker: None,
        tokens: Array::bare(blob(Kind::Tokens), dtype),
        bounds: Bounds::Index(Index { blob: blob(Kind::Index), dtype, documents, tokens }),
        masks: unit.has_masks.then(|| Array::bare(blob(Kind::Masks), Dtype::Uint8)),
        origins: Origins::Runs { runs: blob(Kind::Origins), parts },
        content: Some(unit.content),
        prefix: Some(unit.path(root, Kind::Tokens).with_extension("")),
    }
}

/// For each unit, its parts' paths and the numbers of their first lines.
pub(crate) fn first_lines(manifest: &Manifest) -> impl Iterator<Item = Vec<(PathBuf, u64)>> {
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
pub type SkippedRecord = (PathBuf, u64, String);

/// The first `limit` records that `on_error="skip"` left out.
pub fn skipped_records(root: &Path, manifest: &Manifest, limit: usize) -> Result<Vec<SkippedRecord>> {
    let mut records = Vec::new();
    for (unit, parts) in manifest.units.iter().zip(first_lines(manifest)).filter(|(unit, _)| unit.skipped.size > 0) {
        if records.len() == limit {
            break;
        }
        let path = unit.path(root, Kind::Skipped);
        let bytes = read_checked(&path, &unit.skipped)?;
        for entry in serde_json::Deserializer::from_slice(&bytes).into_iter().take(limit - records.len()) {
            let (part, line, reason): (usize, u64, String) = entry.map_err(|error| Error::damaged(&path, error))?;
            let (file, first_line) =
                parts.get(part).ok_or_else(|| Error::damaged(&path, "it names an unknown file"))?;
            records.push((file.clone(), first_line.saturating_add(line), reason));
        }
    }
    Ok(records)
}

pub(super) fn read_checked(path: &Path, expected: &SideFile) -> Result<Vec<u8>> {
    let bytes = crate::files::read(path)?;
    if SideFile::of(&bytes) != *expected {
        return Err(Error::damaged(path, "its checksum is not the one in the manifest"));
    }
    Ok(bytes)
}
