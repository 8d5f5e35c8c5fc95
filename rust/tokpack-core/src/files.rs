//! Files that appear whole or not at all, on disk or, for a path that is a URL, in object storage.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::Doing;
use crate::{Result, remote};

/// A file under a temporary name, which is removed unless it is published.
pub struct Draft(NamedTempFile, Destination);

#[derive(PartialEq)]
enum Destination {
    Disk,
    /// The draft waits in the system's temporary folder, and need never reach the disk.
    Remote,
}

impl Draft {
    pub fn new(folder: &Path) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(".draft-").permissions(Permissions::from_mode(0o666));
        let (folder, destination) = match remote::is_url(folder) {
            true => (std::env::temp_dir(), Destination::Remote),
            false => (folder.into(), Destination::Disk),
        };
        builder.tempfile_in(&folder).map(|file| Self(file, destination)).doing("write in", &folder)
    }

    pub fn with(folder: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Self> {
        let draft = Self::new(folder)?;
        let mut writer = BufWriter::with_capacity(1 << 20, draft.0.as_file());
        fill(&mut writer).and_then(|()| writer.flush()).doing("write in", folder)?;
        drop(writer);
        if draft.1 == Destination::Disk {
            start_writeback(draft.0.as_file(), 0, 0);
        }
        Ok(draft)
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.0.as_file().write_all_at(bytes, offset).doing("write in", &folder_of(self.0.path()))?;
        // Only whole stretches, since a page that is being written back cannot be changed.
        const STRETCH: u64 = 4 << 20;
        let (before, after) = (offset / STRETCH, (offset + bytes.len() as u64) / STRETCH);
        if after > before && self.1 == Destination::Disk {
            start_writeback(self.0.as_file(), before * STRETCH, (after - before) * STRETCH);
        }
        Ok(())
    }

    /// The new name is durable only after [`sync_folder`].
    pub fn publish(self, path: &Path) -> Result<()> {
        if self.1 == Destination::Remote {
            return remote::upload(self.0.as_file(), path, false).doing("write", path);
        }
        self.0.as_file().sync_all().doing("write", path)?;
        self.0.persist(path).map(drop).map_err(|failed| failed.error).doing("write", path)
    }

    /// Returns false, and changes nothing, if the name is taken.
    pub fn publish_new(self, path: &Path) -> Result<bool> {
        let published = match self.1 {
            Destination::Remote => remote::upload(self.0.as_file(), path, true),
            Destination::Disk => {
                self.0.as_file().sync_all().and_then(|()| Ok(self.0.persist_noclobber(path).map(drop)?))
            }
        };
        match published {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|()| true).doing("write", path),
        }
    }
}

pub fn folder_of(path: &Path) -> PathBuf {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")).into()
}

pub fn make_folder(path: &Path) -> Result<()> {
    if remote::is_url(path) { Ok(()) } else { std::fs::create_dir_all(path).doing("create", path) }
}

pub fn sync_folder(path: &Path) -> Result<()> {
    if remote::is_url(path) {
        return Ok(());
    }
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some network file systems cannot sync a folder.
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result.doing("sync", path),
    }
}

/// The paths in a folder, sorted. A folder that is not there has none.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let found = match remote::is_url(folder) {
        true => remote::list(folder),
        false => folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths = if_present(found).doing("list", folder)?.unwrap_or_default();
    paths.sort();
    Ok(paths)
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    read_if_present(path)?.ok_or(io::ErrorKind::NotFound.into()).doing("read", path)
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    if_present(if remote::is_url(path) { remote::read(path).map(Vec::from) } else { std::fs::read(path) })
        .doing("read", path)
}

/// None if there is no such file.
pub fn size(path: &Path) -> Result<Option<u64>> {
    let size = if remote::is_url(path) {
        remote::head(path).map(|object| object.size)
    } else {
        path.metadata().map(|file| file.len())
    };
    if_present(size).doing("read", path)
}

pub fn modified(path: &Path) -> Option<std::time::SystemTime> {
    if remote::is_url(path) {
        remote::head(path).ok().map(|object| object.modified)
    } else {
        path.metadata().ok()?.modified().ok()
    }
}

/// Removes a file, or a folder with all in it.
pub fn remove(path: &Path) -> Result<()> {
    let removed = match remote::is_url(path) {
        true => remote::remove(path),
        false if path.is_dir() => std::fs::remove_dir_all(path),
        false => std::fs::remove_file(path),
    };
    if_present(removed).map(drop).doing("remove", path)
}

/// Gives a file a second name. Where that takes a copy, its draft lies in `drafts`.
pub fn duplicate(from: &Path, to: &Path, drafts: &Path) -> Result<()> {
    match remote::is_url(from) {
        true => remote::copy(from, to).doing("copy", from),
        false if std::fs::hard_link(from, to).is_ok() => Ok(()),
        false => Draft::with(drafts, |out| io::copy(&mut File::open(from)?, out).map(drop))?.publish(to),
    }
}

/// How many small operations on such paths to run at once.
pub fn concurrency(path: &Path) -> usize {
    if remote::is_url(path) { remote::CONCURRENCY } else { 1 }
}

/// Lets the disk work while the job does, so that the final sync finds little left.
#[allow(unsafe_code, unused_variables)]
fn start_writeback(file: &File, offset: u64, len: u64) {
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open for as long as `file` is borrowed, and the call takes no pointers.
    unsafe {
        use std::os::fd::AsRawFd;
        libc::sync_file_range(file.as_raw_fd(), offset as _, len as _, libc::SYNC_FILE_RANGE_WRITE);
    }
}
