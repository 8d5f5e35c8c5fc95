//! Writes a plan's file to a disk or a bucket, and brings it back.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use memmap2::{Mmap, MmapMut};
use tokpack_io::{Error, IoContext, Location, Reason, Result, StagingDir, WritebackFile};
use tokpack_store::{self as store, Access, Blob, FileRole, Mapping};

use super::Plan;
use super::file::{EAGER_BYTES, MAGIC, PlanBytes, write};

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
        folder.publish(target, None, true)
    }

    /// Without `mmap`, and from a bucket, the plan is a copy of its own.
    pub fn load(source: &Location, mmap: bool) -> Result<Self> {
        let Some(path) = source.on_disk().filter(|_| mmap) else {
            return Self::mapped(PlanBytes::Private(private_copy(source)?), source);
        };
        let file = File::open(path).io_context("open", path)?;
        Self::mapped(PlanBytes::Shared(Mapping::new(&file, path)?), source)
    }
}

/// In memory or, if it is large, in a nameless temporary file.
fn private_copy(source: &Location) -> Result<Mmap> {
    let blob = Blob::found(source, FileRole::Bulk, &Access::default())?;
    let size = blob.size() as usize;
    let folder = std::env::temp_dir();
    let copy_to =
        |out: &mut dyn Write| blob.read_in_pieces(|piece| out.write_all(piece).io_context("write in", &folder));
    if size <= EAGER_BYTES {
        let mut map = MmapMut::map_anon(size).io_context("map", source)?;
        copy_to(&mut io::Cursor::new(&mut map[..]))?;
        return map.make_read_only().io_context("map", source);
    }
    let mut file = tempfile::tempfile().io_context("write in", &folder)?;
    copy_to(&mut file)?;
    store::map_file(&file, &folder)
}
