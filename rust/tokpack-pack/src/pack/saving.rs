//! Writes a plan's file to a disk or a bucket, and brings it back.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use memmap2::{Mmap, MmapMut};
use tokpack_io::{Error, IoContext, Location, Reason, Result, StagingDir, WritebackFile, cancel, parallel};
use tokpack_store::{self as store, Access, Blob, FileIdentity, FileRole};

use super::Plan;
use super::file::{EAGER_BYTES, MAGIC, write};

const COPY_BYTES: usize = 32 << 20;
/// A mapped plan's file is looked at no more often, since that takes as long as building a row.
const LOOK_EVERY_MS: u64 = 5;

/// Makes the folder, and fails if `target` holds anything but a plan.
pub(super) fn prepare_target(target: &Location) -> Result<()> {
    let is_no_file = match target.on_disk() {
        Some(path) => path.exists() && !path.is_file(),
        // A writer may have no right to list.
        None => target.list().is_ok_and(|objects| !objects.is_empty()),
    };
    if is_no_file || !MAGIC.starts_with(&store::first_bytes(target, MAGIC.len() as u64)?.unwrap_or_default()) {
        let fault = "exists and is not a plan, so it is left alone. Name another file";
        return Err(Error::plan(Reason::Exists, format!("{target} {fault}")).about(target));
    }
    target.parent().make_folder()
}

impl Plan {
    pub fn save(&self, target: &Location) -> Result<()> {
        prepare_target(target)?;
        let arrays = self.arrays()?;
        let folder = StagingDir::new(&target.parent())?;
        let fill = || {
            let mut out = BufWriter::with_capacity(1 << 20, WritebackFile::create(&folder.draft())?);
            write(&mut out, &self.header, arrays).and_then(|()| out.flush())
        };
        fill().io_context("write", target)?;
        folder.publish(target, None)
    }

    /// Without `mmap`, and from a bucket, the plan is a copy of its own.
    pub fn load(source: &Location, mmap: bool) -> Result<Self> {
        let Some(path) = source.on_disk().filter(|_| mmap) else {
            return Self::mapped(private_copy(source)?, source, None);
        };
        let file = File::open(path).io_context("open", path)?;
        let identity = FileIdentity::of(&file.metadata().io_context("open", path)?);
        let shared = SharedFile { path: path.into(), identity, loaded: Instant::now(), next_look: 0.into() };
        Self::mapped(store::map_file(&file, path)?, source, Some(shared))
    }
}

/// In memory or, if it is large, in a nameless temporary file.
fn private_copy(source: &Location) -> Result<Mmap> {
    let blob = Blob::found(source, FileRole::Bulk, &Access::default())?;
    let size = blob.size() as usize;
    let folder = std::env::temp_dir();
    let copy_to = |out: &mut dyn Write| {
        parallel::ranges(size, COPY_BYTES).try_for_each(|range| {
            cancel::check()?;
            out.write_all(&blob.read(range.start as u64..range.end as u64)?).io_context("write in", &folder)
        })
    };
    if size <= EAGER_BYTES {
        let mut map = MmapMut::map_anon(size).io_context("map", source)?;
        copy_to(&mut io::Cursor::new(&mut map[..]))?;
        return map.make_read_only().io_context("map", source);
    }
    let mut file = tempfile::tempfile().io_context("write in", &folder)?;
    copy_to(&mut file)?;
    store::map_file(&file, &folder)
}

/// The file behind a mapped plan, which others can write to.
pub(super) struct SharedFile {
    path: PathBuf,
    identity: FileIdentity,
    loaded: Instant,
    /// In milliseconds since it was loaded.
    next_look: AtomicU64,
}

impl SharedFile {
    /// Fails if the file has been written to. Its mapping would then give another plan's rows, or end the process.
    /// `is_intact` tells that from a `touch`, where the size is still the same.
    pub fn check(&self, is_intact: impl FnOnce() -> bool) -> Result<()> {
        let now = self.loaded.elapsed().as_millis() as u64;
        if now < self.next_look.load(Relaxed) {
            return Ok(());
        }
        if let Ok(found) = self.path.metadata().map(|file| FileIdentity::of(&file))
            && self.identity.is_changed_in_place(found)
            && !(self.identity.size == found.size && is_intact())
        {
            let text = format!(
                "the plan {} was overwritten while it was in use. Load it again, and replace a plan by renaming, \
                 as PackPlan.save and mv do",
                self.path.display()
            );
            return Err(Error::mismatch(Reason::Changed, text).about(&self.path));
        }
        self.next_look.store(now + LOOK_EVERY_MS, Relaxed);
        Ok(())
    }
}
