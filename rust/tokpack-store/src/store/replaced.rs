//! Tells a file that was replaced under its reader from one that is damaged or missing.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use tokpack_io::{Error, ErrorKind, Location, Reason};

use super::Manifest;
use super::folder::has_unit_name;

/// What a file was when it was opened.
#[derive(Clone, Copy)]
pub(super) struct FileIdentity {
    pub size: u64,
    pub inode: u64,
    pub modified_ns: u64,
}

impl FileIdentity {
    pub fn of(file: &Metadata) -> Self {
        let modified_ns = file.mtime().wrapping_mul(1_000_000_000).wrapping_add(file.mtime_nsec()) as u64;
        Self { size: file.len(), inode: file.ino(), modified_ns }
    }

    /// Whether `now` is another file under the same name. `touch` changes only the time, and some network file systems
    /// only the inode, so neither counts alone.
    pub fn is_replaced_by(self, now: Self) -> bool {
        self.size != now.size || self.inode != now.inode && self.modified_ns != now.modified_ns
    }
}

pub(super) fn replaced_file(path: impl AsRef<OsStr>) -> Error {
    let text = format!("{} was replaced after it was opened. Open it again", path.as_ref().display());
    Error::mismatch(Reason::Changed, text).about(path)
}

/// Rewrites a read error to say that the store was replaced, if that is why the file has changed or gone.
pub(super) fn diagnose_replacement(error: Error) -> Error {
    if let (ErrorKind::Io, Reason::Changed, Some(path)) = (error.kind(), error.reason(), error.path()) {
        // A store's file is named by its contents, so no run replaces it with one of another size.
        let is_of_a_store = has_unit_name(&Location::parse(path));
        return if is_of_a_store { Error::damaged(path, "it does not have its size") } else { replaced_file(path) };
    }
    let is_missing = (error.kind(), error.reason()) == (ErrorKind::Io, Reason::NotFound);
    let Some(path) = error.path().map(Location::parse).filter(|path| is_missing && has_unit_name(path)) else {
        return error;
    };
    let root = path.parent().parent();
    let has_it = |manifest: &Manifest| manifest.paths(&root).any(|own| own == path);
    match Manifest::read(&root) {
        Ok(Some(manifest)) if !has_it(&manifest) => {
            let text = format!(
                "the store {root} was replaced after it was opened, and its file {} is gone. \
                 Open it again, and write a store that is in use to a new path",
                path.name()
            );
            Error::mismatch(Reason::Changed, text).about(path)
        }
        _ => error,
    }
}
