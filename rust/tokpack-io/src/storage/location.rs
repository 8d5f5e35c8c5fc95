//! Where a file or a folder is.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::AtomicFile;
use super::remote::{self, Url};
use crate::Result;
use crate::error::IoContext;

/// A path or a URL. It is no `AsRef<Path>`, so a URL cannot reach `std::fs` by mistake.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Location {
    /// Shared, since a job copies the list of its files many times.
    Disk(Arc<Path>),
    Remote(Url),
}

impl Location {
    /// Takes a URL of a known scheme as such, and anything else as a path.
    pub fn parse(text: impl AsRef<OsStr>) -> Self {
        let text = text.as_ref();
        match text.to_str().and_then(Url::parse) {
            Some(url) => Self::Remote(url),
            None => Path::new(text).into(),
        }
    }

    pub fn on_disk(&self) -> Option<&Path> {
        match self {
            Self::Disk(path) => Some(path),
            Self::Remote(_) => None,
        }
    }

    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Disk(path) => Self::Disk(path.join(name).into()),
            Self::Remote(url) => Self::Remote(url.join(name)),
        }
    }

    /// The folder that it is in.
    pub fn parent(&self) -> Self {
        match self {
            Self::Disk(path) => Self::Disk(folder_of(path).into()),
            Self::Remote(url) => Self::Remote(url.parent()),
        }
    }

    /// Where drafts wait that are to lie in this folder: in it or, for a bucket, in the system's temporary folder.
    pub fn folder_for_drafts(&self) -> PathBuf {
        self.on_disk().map_or_else(std::env::temp_dir, PathBuf::from)
    }

    /// Its last component, or `?` if that is not UTF-8.
    pub fn name(&self) -> &str {
        Path::new(self.as_ref()).file_name().and_then(OsStr::to_str).unwrap_or("?")
    }

    /// How many small operations to run here at once.
    pub fn concurrency(&self) -> usize {
        match self {
            Self::Disk(_) => 1,
            Self::Remote(_) => remote::CONCURRENCY,
        }
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        self.read_if_present()?.ok_or(io::ErrorKind::NotFound.into()).io_context("read", self)
    }

    pub fn read_if_present(&self) -> Result<Option<Vec<u8>>> {
        let bytes = match self {
            Self::Disk(path) => fs::read(path),
            Self::Remote(url) => remote::read_with_version(url).map(|(bytes, _)| bytes),
        };
        if_present(bytes).io_context("read", self)
    }

    /// None if there is no such file.
    pub fn size(&self) -> Result<Option<u64>> {
        let size = match self {
            Self::Disk(path) => path.metadata().map(|file| file.len()),
            Self::Remote(url) => remote::head(url).map(|object| object.size),
        };
        if_present(size).io_context("read", self)
    }

    /// Like [`Self::size`], for a file that need not be there. It also works without the right to list a bucket.
    pub fn probe(&self) -> Result<Option<u64>> {
        let Self::Remote(url) = self else { return self.size() };
        Ok(remote::probe(url).io_context("read", self)?.map(|object| object.size))
    }

    /// Whether both name one file or folder, also by way of links.
    pub fn is_same_place(&self, other: &Self) -> bool {
        let resolved = |location: &Self| location.on_disk().and_then(|path| path.canonicalize().ok());
        self == other || resolved(self).is_some_and(|own| Some(own) == resolved(other))
    }

    pub fn modified(&self) -> Option<SystemTime> {
        match self {
            Self::Disk(path) => path.metadata().ok()?.modified().ok(),
            Self::Remote(url) => remote::head(url).ok().map(|object| object.modified),
        }
    }

    /// What is in this folder, sorted. A folder that is not there has nothing.
    pub fn list(&self) -> Result<Vec<Self>> {
        let found: io::Result<Vec<Self>> = match self {
            Self::Disk(path) => {
                path.read_dir().and_then(|entries| entries.map(|entry| Ok(Self::Disk(entry?.path().into()))).collect())
            }
            Self::Remote(url) => {
                remote::list_names(url).map(|names| names.iter().map(|name| self.join(name)).collect())
            }
        };
        let mut entries = if_present(found).io_context("list", self)?.unwrap_or_default();
        entries.sort();
        Ok(entries)
    }

    /// Makes this folder and those above it. Object storage has none to make.
    pub fn make_folder(&self) -> Result<()> {
        self.on_disk().map_or(Ok(()), fs::create_dir_all).io_context("create", self)
    }

    /// Makes the names in this folder durable.
    pub fn sync_folder(&self) -> Result<()> {
        let Some(path) = self.on_disk() else { return Ok(()) };
        match File::open(path).and_then(|folder| folder.sync_all()) {
            // Some network file systems cannot sync a folder.
            Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
            result => result.io_context("sync", self),
        }
    }

    /// Removes a file, or a folder with all that is in it.
    pub fn remove(&self) -> Result<()> {
        let removed = match self {
            Self::Disk(path) if path.is_dir() => fs::remove_dir_all(path),
            Self::Disk(path) => fs::remove_file(path),
            Self::Remote(url) => remote::remove(url),
        };
        if_present(removed).map(drop).io_context("remove", self)
    }

    pub fn remove_folder_if_empty(&self) {
        if let Some(path) = self.on_disk() {
            let _ = fs::remove_dir(path);
        }
    }

    /// Gives this file a second name. Where that takes a copy, its draft lies in `drafts`.
    pub fn duplicate(&self, to: &Self, drafts: &Self) -> Result<()> {
        match (self, to) {
            (Self::Remote(from), Self::Remote(to)) => remote::copy(from, to).io_context("copy", self),
            (Self::Disk(from), Self::Disk(to)) if fs::hard_link(from, to).is_ok() => Ok(()),
            (Self::Disk(from), _) => {
                AtomicFile::with(drafts, |out| io::copy(&mut File::open(from)?, out).map(drop))?.publish(to)
            }
            (Self::Remote(_), Self::Disk(_)) => Err(io::ErrorKind::Unsupported.into()).io_context("copy", self),
        }
    }
}

/// The folder that a path is in.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl From<&Path> for Location {
    fn from(path: &Path) -> Self {
        Self::Disk(path.into())
    }
}

impl AsRef<OsStr> for Location {
    fn as_ref(&self) -> &OsStr {
        match self {
            Self::Disk(path) => path.as_os_str(),
            Self::Remote(url) => url.as_ref(),
        }
    }
}

impl Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.as_ref().display().fmt(out)
    }
}

/// A JSON string or, for a path that is not UTF-8, a list of bytes.
impl Serialize for Location {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self.as_ref().to_str() {
            Some(text) => text.serialize(serializer),
            None => self.as_ref().as_bytes().serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Location {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written<'a> {
            Text(#[serde(borrow)] Cow<'a, str>),
            Bytes(Vec<u8>),
        }
        Ok(match Written::deserialize(deserializer)? {
            Written::Text(text) => Self::parse(&*text),
            Written::Bytes(bytes) => Self::parse(OsStr::from_bytes(&bytes)),
        })
    }
}
