//! The parts of input files, and the stamps by which a change in one is noticed.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::storage::{Location, remote};
use crate::{Error, Reason, Result};

/// A whole file, or the lines that start in a byte range of a plain one, or a stretch of a stream.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Part {
    pub path: Location,
    pub start: u64,
    pub end: u64,
    /// Streams have none.
    pub stamp: Option<FileStamp>,
}

/// While this stays the same, a file is taken to be unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileStamp {
    pub size: u64,
    mtime_ns: i64,
    /// For a remote object, what stands for its ETag.
    pub ctime_ns: i64,
}

impl FileStamp {
    fn of(metadata: &Metadata) -> Self {
        let nanoseconds = |seconds: i64, rest: i64| seconds.wrapping_mul(1_000_000_000).wrapping_add(rest);
        Self {
            size: metadata.len(),
            mtime_ns: nanoseconds(metadata.mtime(), metadata.mtime_nsec()),
            ctime_ns: nanoseconds(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn read(location: &Location) -> Result<Self> {
        let stamp = match location {
            Location::Disk(path) => path.metadata().map(|metadata| Self::of(&metadata)),
            Location::Remote(url) => {
                remote::stat_input(url).map(|object| Self { size: object.size, mtime_ns: 0, ctime_ns: object.version })
            }
        };
        stamp.map_err(|error| unreadable(location, error))
    }
}

impl Part {
    /// A part that only names where documents came from.
    pub fn named(path: Location) -> Self {
        Self { path, start: 0, end: 0, stamp: None }
    }

    /// The whole of a file, as it is now.
    pub fn whole(path: &Location) -> Result<Self> {
        let stamp = FileStamp::read(path)?;
        Ok(Self { path: path.clone(), start: 0, end: stamp.size, stamp: Some(stamp) })
    }

    /// For a remote object, what stands for its ETag.
    pub fn version(&self) -> Option<i64> {
        self.stamp.filter(|_| self.path.on_disk().is_none()).map(|stamp| stamp.ctime_ns)
    }

    /// Whether a change would show in its stamp. A web server may give neither an ETag nor a date.
    pub fn has_telling_stamp(&self) -> bool {
        self.version() != Some(remote::NO_VERSION)
    }

    pub fn is_whole(&self) -> bool {
        self.start == 0 && self.stamp.is_none_or(|stamp| stamp.size == self.end)
    }

    /// Takes the file's times as this machine sees them. A change of size is left for `check_unchanged` to refuse.
    pub fn stamp_here(&mut self) -> Result<()> {
        if let Some(planned) = self.stamp.as_mut().filter(|_| self.path.on_disk().is_some()) {
            let here = FileStamp::read(&self.path)?;
            if here.size == planned.size {
                *planned = here;
            }
        }
        Ok(())
    }

    /// Fails if the file is no longer what the job planned with.
    pub fn check_unchanged(&self) -> Result<()> {
        let content = |stamp: FileStamp| (stamp.size, stamp.mtime_ns);
        // Every read of a remote object checks its version.
        match self.stamp.filter(|_| self.path.on_disk().is_some()) {
            Some(stamp) if content(FileStamp::read(&self.path)?) != content(stamp) => {
                let message = "it changed while it was being read. Run again once it is complete";
                Err(Error::input(Reason::Changed, message).in_file(&self.path))
            }
            _ => Ok(()),
        }
    }
}

/// Explains why an input could not be opened, read or decompressed.
pub fn unreadable(path: &Location, error: io::Error) -> Error {
    use io::ErrorKind::{ConnectionAborted, NotFound, StaleNetworkFileHandle, UnexpectedEof};
    let is_from_system = error.raw_os_error().is_some();
    let (reason, message) = match error.kind() {
        NotFound if is_from_system => (Reason::NotFound, format!("it cannot be read: {error}")),
        _ if is_from_system => (Reason::Unreadable, format!("it cannot be read: {error}")),
        NotFound => (Reason::NotFound, format!("{error}. Check the URL")),
        ConnectionAborted => (Reason::Unreadable, error.to_string()),
        StaleNetworkFileHandle => (Reason::Changed, error.to_string()),
        UnexpectedEof => (Reason::Damaged, "the file is cut off. Fetch or write it again".into()),
        _ => (Reason::Damaged, format!("the compressed data is damaged ({error}). Fetch or write the file again")),
    };
    Error::input(reason, message).in_file(path)
}
