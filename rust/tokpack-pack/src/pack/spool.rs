//! Arrays too large for memory, which are written to a nameless file and then mapped.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use memmap2::Mmap;
use tokpack_io::error::Doing;
use tokpack_io::{Result, watch};
use tokpack_store as store;

/// The folder in which spools lie.
pub(super) type Scratch<'a> = &'a Path;

pub(super) struct Spool<'a> {
    file: File,
    folder: Scratch<'a>,
}

impl<'a> Spool<'a> {
    pub fn new(folder: Scratch<'a>) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).doing("write in", folder)?;
        Ok(Self { file, folder })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        watch::check()?;
        self.file.write_all(bytes).doing("write in", self.folder)
    }

    pub fn map(&self) -> Result<Mmap> {
        store::map_file(&self.file, self.folder)
    }
}
