//! Reads the lines of an indexed file, for as long as it has the contents that were indexed.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::LineIndex;
use crate::error::Doing;
use crate::input::Stamp;
use crate::storage::{Location, folder_of};
use crate::{Error, Reason, Result, memory};

pub(super) struct IndexedFile {
    pub path: Location,
    /// Its index, which is named by its contents.
    folder: PathBuf,
    /// What it was when those were last compared.
    stamp: Mutex<Option<Stamp>>,
}

impl IndexedFile {
    pub fn new(index: &LineIndex) -> Self {
        Self { path: index.file.path.clone(), folder: index.folder.clone(), stamp: index.file.stamp.into() }
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let path = Path::new(&self.path);
        let mut bytes = memory::zeroed(range.end.saturating_sub(range.start) as usize)?;
        let file = File::open(path).doing("open", path)?;
        let read = file.read_exact_at(&mut bytes, range.start);
        // It is looked at afterwards, so that a change during the read is seen too.
        let found = Stamp::of(&file.metadata().doing("open", path)?);
        let known = *self.stamp.lock();
        if known != Some(found) {
            let is_only_touched = known.is_some_and(|known| known.size == found.size)
                && LineIndex::open(path, folder_of(&self.folder))?.folder == self.folder;
            if !is_only_touched {
                return Err(Self::changed().in_file(path));
            }
            *self.stamp.lock() = Some(found);
        }
        read.map(|()| bytes).doing("read", path)
    }

    pub fn changed() -> Error {
        Error::mismatch(Reason::Changed, "it has changed since the dataset was made. Make it again")
    }
}
