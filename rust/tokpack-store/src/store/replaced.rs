//! Tells a file that was replaced under its reader from one that is damaged or missing.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use tokpack_io::{Error, ErrorKind, Location, Reason};

use super::Manifest;
use super::folder::has_unit_name;
use super::manifest::FileKind;

/// What a file was when it was opened.
#[derive(Clone, Copy)]
pub struct FileIdentity {
    pub size: u64,
    inode: u64,
    modified: (i64, i64),
}

impl FileIdentity {
    pub fn of(file: &Metadata) -> Self {
        Self { size: file.len(), inode: file.ino(), modified: (file.mtime(), file.mtime_nsec()) }
    }

    /// Whether `now` is another file under the same name. `touch` changes only the time, and some network file systems
    /// only the inode, so neither counts alone.
    pub fn is_replaced_by(self, now: Self) -> bool {
        self.size != now.size || self.inode != now.inode && self.modified != now.modified
    }

    /// Whether `now` is this very file, and has been written to or touched. A mapping would see the new bytes.
    pub fn is_changed_in_place(self, now: Self) -> bool {
        self.inode == now.inode && (self.size, self.modified) != (now.size, now.modified)
    }
}

pub(super) fn replaced_file(path: impl AsRef<OsStr>) -> Error {
    let text = format!("{} was replaced after it was opened. Open it again", path.as_ref().display());
    Error::mismatch(Reason::Changed, text).about(path)
}

/// Rewrites a read error to say that the store was replaced, if that is why the file has changed or gone.
pub(super) fn diagnose_replacement(error: Error) -> Error {
    if let (ErrorKind::Io, Reason::Changed, Some(path)) = (error.kind(), error.reason(), error.path()) {
        return replaced_file(path);
    }
    let is_missing = (error.kind(), error.reason()) == (ErrorKind::Io, Reason::NotFound);
    let Some(path) = error.path().map(Location::parse).filter(|path| is_missing && has_unit_name(path)) else {
        return error;
    };
    let root = path.parent().parent();
    let has_it = |manifest: &Manifest| {
        manifest.units.iter().any(|unit| FileKind::ALL.into_iter().any(|kind| unit.path(&root, kind) == path))
    };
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
