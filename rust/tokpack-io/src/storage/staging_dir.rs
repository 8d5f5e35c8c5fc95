//! Files and folders that other code writes by their path, and that appear whole or not at all.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind::AlreadyExists;
use std::path::{Path, PathBuf};
use std::time::Duration;

use object_store::PutMode;
use tempfile::TempDir;

use super::atomic_file::{PREFIX, lock_folder};
use super::remote::{self, Url};
use super::{AtomicFile, Location, folder_of};
use crate::error::IoContext;
use crate::{Error, Reason, Result, cancel};

/// A folder in a bucket has this object while its files are uploaded.
pub const UNFINISHED_MARK: &str = ".unfinished";
/// Its owner holds a lock on this file in a draft's folder.
const LOCK: &str = "lock";
/// Locks may not reach across machines, so another machine's draft must also be this old to count as abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// A hidden folder for a draft. It is removed when this is dropped or, after a kill, by the next one beside it.
pub struct StagingDir {
    folder: TempDir,
    _lock: File,
}

impl StagingDir {
    /// Makes one for something that is to lie in `folder`, which is made too.
    pub fn new(folder: &Location) -> Result<Self> {
        folder.make_folder()?;
        let parent = folder.folder_for_drafts();
        let prefix = format!("{PREFIX}{:08x}-", twox_hash::XxHash3_64::oneshot(&host_name()) as u32);
        remove_abandoned(&parent, &prefix);
        let make = || {
            let folder = tempfile::Builder::new().prefix(&prefix).tempdir_in(&parent)?;
            // It gets its name only once it is locked. Where a file system has no locks, it gets none.
            let unnamed = folder.path().join("unlocked");
            let lock = File::create(&unnamed)?;
            if lock.try_lock().is_ok() {
                fs::rename(unnamed, folder.path().join(LOCK))?;
            }
            Ok(Self { folder, _lock: lock })
        };
        make().io_context("write in", &parent)
    }

    /// Where to write the draft, which may be a file or a folder.
    pub fn draft(&self) -> PathBuf {
        self.folder.path().join("new")
    }

    /// Where to write the draft's index, if it has one.
    pub fn index_draft(&self) -> PathBuf {
        self.folder.path().join("new-index")
    }

    /// Moves the draft to `target`, and its index to `index`. An old index never stands beside the new draft.
    ///
    /// Unless it `replaces` what is there, it fails if the place is taken.
    pub fn publish(&self, target: &Location, index: Option<&Location>, replaces: bool) -> Result<()> {
        match target {
            Location::Disk(path) => self.rename(path, index.and_then(Location::on_disk), replaces),
            Location::Remote(url) if self.draft().is_dir() => upload_folder(&self.draft(), url, replaces),
            Location::Remote(url) => {
                if replaces {
                    index.map_or(Ok(()), Location::remove)?;
                    upload_tree(&self.draft(), url)?;
                } else {
                    upload_new(&self.draft(), url)?;
                }
                match index {
                    Some(Location::Remote(index)) => upload_tree(&self.index_draft(), index),
                    _ => Ok(()),
                }
            }
        }
    }

    /// What the draft replaces goes only once that is on disk.
    fn rename(&self, target: &Path, index: Option<&Path>, replaces: bool) -> Result<()> {
        let draft = self.draft();
        sync_tree(&draft)?;
        index.map_or(Ok(()), |_| sync_tree(&self.index_draft()))?;
        cancel::check()?;

        // A rename replaces a file, but not a folder.
        let in_the_way = index.or(draft.is_dir().then_some(target));
        let _turn = (in_the_way.is_some() || !replaces).then(|| lock_folder(folder_of(target)));
        let is_empty_folder = || target.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if !replaces && target.exists() && !is_empty_folder() {
            return Err(taken(target));
        }
        let old = in_the_way.filter(|old| old.exists());
        let set_aside = self.folder.path().join("old");
        if let Some(old) = old {
            fs::rename(old, &set_aside).io_context("replace", old)?;
        }
        let renamed = fs::rename(&draft, target);
        if let (Err(_), Some(old)) = (&renamed, old) {
            fs::rename(&set_aside, old).io_context("restore", old)?;
        }
        renamed.io_context("write", target)?;
        if let Some(index) = index {
            fs::rename(self.index_draft(), index).io_context("write", index)?;
        }
        Location::from(folder_of(target)).sync_folder()
    }
}

/// The error for a draft whose place was free as its run began.
fn taken(target: impl AsRef<OsStr>) -> Error {
    let text = format!("another run has written {} meanwhile, so it is left alone", target.as_ref().display());
    Error::store(Reason::Exists, text).about(target).with_cure("Name another path")
}

/// Removes the drafts in `folder` whose owners were killed. Those of this machine begin with `own_prefix`.
fn remove_abandoned(folder: &Path, own_prefix: &str) {
    let is_abandoned = |draft: &Path, name: &str| {
        let lock = File::options().write(true).open(draft.join(LOCK)).ok()?;
        let age = lock.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        Some((name.starts_with(own_prefix) || age > ABANDONED_AFTER) && lock.try_lock().is_ok())
    };
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        if let Some(name) = name.to_str().filter(|name| name.starts_with(PREFIX))
            && is_abandoned(&entry.path(), name) == Some(true)
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

#[allow(unsafe_code)]
fn host_name() -> [u8; 256] {
    let mut name = [0; 256];
    // SAFETY: the call writes no more bytes than it is told that the buffer has.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    name
}

fn sync_tree(path: &Path) -> Result<()> {
    cancel::check()?;
    if !path.is_dir() {
        return File::open(path).and_then(|file| file.sync_all()).io_context("write", path);
    }
    for entry in path.read_dir().io_context("list", path)? {
        sync_tree(&entry.io_context("list", path)?.path())?;
    }
    Location::from(path).sync_folder()
}

/// A bucket cannot rename, so a mark tells readers that the folder is not whole yet.
fn upload_folder(draft: &Path, url: &Url, replaces: bool) -> Result<()> {
    let target = Location::Remote(url.clone());
    let mark = target.join(UNFINISHED_MARK);
    // The number tells this run's mark from a rival's.
    let text = format!("tokpack has not finished writing this folder, in run {}\n", fastrand::u64(..));
    let mark_draft = AtomicFile::with(&target, |out| out.write_all(text.as_bytes()))?;
    if replaces {
        mark_draft.publish(&mark)?;
    } else if !mark_draft.commit_if_absent(&mark)? {
        return Err(taken(url));
    }
    let mut old = target.list()?;
    old.retain(|old| *old != mark);
    if !replaces && !old.is_empty() {
        return mark.remove().and(Err(taken(url)));
    }
    old.iter().try_for_each(Location::remove)?;
    upload_tree(draft, url)?;
    mark.remove()
}

/// Uploads a file, unless there is such an object.
fn upload_new(path: &Path, url: &Url) -> Result<()> {
    match File::open(path).and_then(|file| remote::upload_if_absent(&file, url)) {
        Err(error) if error.kind() == AlreadyExists => Err(taken(url)),
        uploaded => uploaded.io_context("write", url),
    }
}

fn upload_tree(path: &Path, url: &Url) -> Result<()> {
    if !path.is_dir() {
        return File::open(path)
            .and_then(|file| remote::upload(&file, url, PutMode::Overwrite))
            .io_context("write", url);
    }
    for entry in Location::from(path).list()? {
        upload_tree(Path::new(&entry), &url.join(entry.name()))?;
    }
    Ok(())
}
