//! Files that appear whole or not at all: they are written under a hidden name, synced, and then renamed.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use object_store::PutMode;
use tempfile::TempPath;

use super::syncer::Syncer;
use super::{Location, folder_of, remote};
use crate::error::IoContext;
use crate::{Result, cancel};

pub(super) const PREFIX: &str = ".draft-";
const WRITEBACK_BYTES: u64 = 4 << 20;
/// Each sync has a cost of its own, however little it has to do.
const SYNC_EVERY: u64 = 16 << 20;
/// A rival's renames take a moment. A lock that lasts longer is some other program's.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A file under a temporary name, which is removed unless it is published.
pub struct AtomicFile {
    file: Arc<File>,
    path: TempPath,
    /// A draft for object storage waits in the system's temporary folder, and need never reach the disk.
    is_for_disk: bool,
    /// Started once the file is large. None if the system has no thread to give.
    syncer: OnceLock<Option<Syncer>>,
}

impl AtomicFile {
    pub fn new(folder: &Location) -> Result<Self> {
        let waits_in = folder.folder_for_drafts();
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).permissions(Permissions::from_mode(0o666));
        let (file, path) = builder.tempfile_in(&waits_in).io_context("write in", &waits_in)?.into_parts();
        Ok(Self { file: file.into(), path, is_for_disk: folder.on_disk().is_some(), syncer: OnceLock::new() })
    }

    /// A draft with what `fill` writes.
    pub fn with(folder: &Location, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Self> {
        let draft = Self::new(folder)?;
        let mut writer = BufWriter::with_capacity(1 << 20, &*draft.file);
        fill(&mut writer).and_then(|()| writer.flush()).io_context("write in", folder)?;
        drop(writer);
        if draft.is_for_disk {
            start_writeback(&draft.file, 0, 0);
        }
        Ok(draft)
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).io_context("write in", folder_of(&self.path))?;
        if self.is_for_disk
            && (offset + bytes.len() as u64) / SYNC_EVERY > offset / SYNC_EVERY
            && let Some(syncer) = self.syncer.get_or_init(|| Syncer::start(self.file.clone()).ok())
        {
            syncer.request();
        }
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.syncer.take().flatten().map_or(Ok(()), Syncer::finish)?;
        self.file.sync_all()
    }

    /// Gives the file its name, which is durable only after [`Location::sync_folder`].
    pub fn publish(mut self, target: &Location) -> Result<()> {
        let published = match target {
            Location::Disk(path) => self.sync().and_then(|()| Ok(self.path.persist(path)?)),
            Location::Remote(url) => remote::upload(&self.file, url, PutMode::Overwrite),
        };
        published.io_context("write", target)
    }

    /// Like [`Self::publish`], but returns false, and changes nothing, if the name is taken.
    pub fn commit_if_absent(mut self, target: &Location) -> Result<bool> {
        let published = match target {
            Location::Disk(path) => self.sync().and_then(|()| rename_if_absent(self.path, path)),
            Location::Remote(url) => remote::upload(&self.file, url, PutMode::Create),
        };
        unless_taken(published).io_context("write", target)
    }

    /// Like [`Self::publish`], but returns false, and changes nothing, unless the file that is there `is_expected`.
    ///
    /// Object storage makes sure that it is still that file. A disk cannot, so there a rival must remove this draft.
    pub fn commit_if_unchanged(mut self, target: &Location, is_expected: impl FnOnce(&[u8]) -> bool) -> Result<bool> {
        let published = match target {
            Location::Disk(path) => {
                // Syncing is slow, so it stays out of the gap between the look and the rename.
                self.sync().io_context("write", target)?;
                if !is_expected(&target.read()?) {
                    return Ok(false);
                }
                self.path.persist(path).map_err(io::Error::from)
            }
            Location::Remote(url) => {
                let (bytes, version) = remote::read_with_version(url).io_context("read", target)?;
                if !is_expected(&bytes) {
                    return Ok(false);
                }
                remote::upload(&self.file, url, PutMode::Update(version))
            }
        };
        unless_taken(published).io_context("write", target)
    }
}

/// Renames a draft, or fails with `AlreadyExists`.
fn rename_if_absent(draft: TempPath, target: &Path) -> io::Result<()> {
    let Err(refused) = draft.persist_noclobber(target) else { return Ok(()) };
    // That takes `RENAME_NOREPLACE` or a hard link from another folder, and BeeGFS and many FUSE mounts have neither.
    if !matches!(refused.error.raw_os_error(), Some(libc::EXDEV | libc::EPERM | libc::ENOSYS | libc::EOPNOTSUPP)) {
        return Err(refused.error);
    }
    let _turn = lock_folder(folder_of(target));
    if target.try_exists()? { Err(io::ErrorKind::AlreadyExists.into()) } else { Ok(refused.path.persist(target)?) }
}

/// Keeps two runs from mixing their renames in one folder, as far as the file system has locks.
pub(super) fn lock_folder(folder: &Path) -> Option<File> {
    let file = File::open(folder).ok()?;
    let start = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < LOCK_TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
    }
    Some(file)
}

/// Whether a file was published, where another run may have come first.
fn unless_taken(published: io::Result<()>) -> io::Result<bool> {
    match published {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        result => result.map(|()| true),
    }
}

/// A new file that is sent to the disk as it is written, so that its sync is short. Writing it can be stopped.
pub struct WritebackFile {
    file: File,
    written: u64,
}

impl WritebackFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::create(path)?, written: 0 })
    }
}

impl Write for WritebackFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        cancel::check().map_err(io::Error::other)?;
        let count = self.file.write(&bytes[..bytes.len().min(WRITEBACK_BYTES as usize)])?;
        write_back_stretches(&self.file, self.written, count);
        self.written += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Replaces a cache's file with these `parts`, for this user alone. It is not synced, so readers must check it.
pub fn write_cache_file(path: &Path, parts: &[&[u8]]) -> io::Result<()> {
    fs::create_dir_all(folder_of(path))?;
    let mut draft = tempfile::Builder::new().prefix(PREFIX).tempfile_in(folder_of(path))?;
    for part in parts {
        draft.write_all(part)?;
    }
    Ok(draft.persist(path).map(drop)?)
}

/// Sends off the stretches that a write has completed. A page that is being written back cannot be changed.
fn write_back_stretches(file: &File, offset: u64, len: usize) {
    let before = offset / WRITEBACK_BYTES;
    let after = (offset + len as u64) / WRITEBACK_BYTES;
    if after > before {
        start_writeback(file, before * WRITEBACK_BYTES, (after - before) * WRITEBACK_BYTES);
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
