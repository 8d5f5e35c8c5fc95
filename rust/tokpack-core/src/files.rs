//! Files that appear whole or not at all.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::Result;
use crate::error::Doing;

/// A file under a temporary name, which is removed unless it is published.
pub struct Draft(NamedTempFile);

impl Draft {
    pub fn new(folder: &Path) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(".draft-").permissions(Permissions::from_mode(0o666));
        builder.tempfile_in(folder).map(Self).doing("write in", folder)
    }

    pub fn with(folder: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Self> {
        let draft = Self::new(folder)?;
        let mut writer = BufWriter::with_capacity(1 << 20, draft.0.as_file());
        fill(&mut writer).and_then(|()| writer.flush()).doing("write in", folder)?;
        drop(writer);
        start_writeback(draft.0.as_file(), 0, 0);
        Ok(draft)
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.0.as_file().write_all_at(bytes, offset).doing("write in", &folder_of(self.0.path()))?;
        // Only whole stretches, since a page that is being written back cannot be changed.
        const STRETCH: u64 = 4 << 20;
        let (before, after) = (offset / STRETCH, (offset + bytes.len() as u64) / STRETCH);
        if after > before {
            start_writeback(self.0.as_file(), before * STRETCH, (after - before) * STRETCH);
        }
        Ok(())
    }

    /// The new name is durable only after [`sync_folder`].
    pub fn publish(self, path: &Path) -> Result<()> {
        self.0.as_file().sync_all().doing("write", path)?;
        self.0.persist(path).map(drop).map_err(|failed| failed.error).doing("write", path)
    }

    /// Returns false, and changes nothing, if the name is taken.
    pub fn publish_new(self, path: &Path) -> Result<bool> {
        self.0.as_file().sync_all().doing("write", path)?;
        match self.0.persist_noclobber(path) {
            Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|_| true).map_err(|failed| failed.error).doing("write", path),
        }
    }
}

pub fn folder_of(path: &Path) -> PathBuf {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")).into()
}

pub fn make_folder(path: &Path) -> Result<()> {
    std::fs::create_dir_all(path).doing("create", path)
}

pub fn sync_folder(path: &Path) -> Result<()> {
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some network file systems cannot sync a folder.
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result.doing("sync", path),
    }
}

/// The paths in a folder, sorted. A folder that is not there has none.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.doing("list", folder)?,
    };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>().doing("list", folder)?;
    paths.sort();
    Ok(paths)
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).doing("read", path),
    }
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
