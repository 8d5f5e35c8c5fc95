//! A saved view: a store with no tokens of its own, which points into other stores. `docs/format.md` specifies it.

mod indices;
mod open;
mod save;
mod source;

use serde::{Deserialize, Serialize};
use tokpack_io::{Location, Result, checksums};

pub(super) use self::open::open_view;
pub use self::save::save_view;
use self::source::Source;
use super::manifest::{FileKind, SideFile, is_hex};
use super::replaced::diagnose_replacement;
use super::{Access, Blob, TokenColumn};
use crate::columns::ColumnType;

/// A kind of file, by its folder and its extension. All but the first are also kinds of a unit's.
type Kind = (&'static str, &'static str);
pub(super) const INDICES: Kind = ("origins", "indices");
const COLUMNS: Kind = FileKind::Columns.folder_and_extension();
const TOKEN_VALUES: Kind = FileKind::TokenValues.folder_and_extension();
const CHECKSUMS: Kind = FileKind::Checksums.folder_and_extension();

/// What the manifest of a saved view has in place of units.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedView {
    sources: Vec<Source>,
    shards: Vec<ShardRun>,
    /// Its documents among those of the shards. The file lists none if `takes_all`.
    indices: SideFile,
    takes_all: bool,
    has_merged_shards: bool,
    further_turns: u64,
    columns: Option<AddedColumns>,
    token_columns: Vec<AddedTokenColumn>,
}

/// Some shards in a row of one source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ShardRun {
    source: usize,
    start: usize,
    end: usize,
    eos_id: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct AddedColumns {
    names: Vec<String>,
    types: Vec<ColumnType>,
    file: SideFile,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct AddedTokenColumn {
    column: TokenColumn,
    values: SideFile,
    /// Those of its blocks, so that a loader reads only what it needs.
    checksums: SideFile,
}

/// Files are named by their contents, as a unit's are.
fn path_of(root: &Location, file: &SideFile, (folder, extension): Kind) -> Location {
    root.join(&format!("{folder}/000000-{}.{extension}", &file.checksum[..16]))
}

fn blob_of(root: &Location, file: &SideFile, kind: Kind, access: &Access) -> Blob {
    Blob::side_file(path_of(root, file, kind), file, access)
}

impl SavedView {
    fn side_files(&self) -> impl Iterator<Item = (&SideFile, Kind)> {
        let columns = self.columns.iter().map(|columns| (&columns.file, COLUMNS));
        let tokens =
            self.token_columns.iter().flat_map(|own| [(&own.values, TOKEN_VALUES), (&own.checksums, CHECKSUMS)]);
        [(&self.indices, INDICES)].into_iter().chain(columns).chain(tokens)
    }

    /// Its own files, each with its size.
    pub(super) fn files(&self, root: &Location) -> impl Iterator<Item = (Location, u64)> {
        self.side_files().map(|(file, kind)| (path_of(root, file, kind), file.size))
    }

    /// Hashes each of its own files.
    pub(super) fn check_files(&self, root: &Location) -> impl Iterator<Item = Result<()>> {
        let blobs = self.side_files().map(|(file, kind)| blob_of(root, file, kind, &Access::default()));
        blobs.map(|blob| blob.check_whole().map_err(diagnose_replacement))
    }

    pub(super) fn is_consistent(&self) -> bool {
        let has_its_checksums = |own: &AddedTokenColumn| own.checksums.size == checksums::size(own.values.size);
        self.side_files().all(|(file, _)| is_hex(&file.checksum, 32) && file.size < 1 << 60)
            && self.shards.iter().all(|run| run.source < self.sources.len())
            && self.columns.as_ref().is_none_or(|columns| columns.names.len() == columns.types.len())
            && self.token_columns.iter().all(has_its_checksums)
    }
}
