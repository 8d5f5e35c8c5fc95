//! Arrays too large for memory, which are written to a nameless file and then mapped.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use memmap2::Mmap;
use tokpack_io::{IoContext, Result, cancel};
use tokpack_store as store;

/// The folder in which spools lie.
pub(super) type SpillDir<'a> = &'a Path;

pub(super) struct Spool<'a> {
    file: File,
    folder: SpillDir<'a>,
}

impl<'a> Spool<'a> {
    pub fn new(folder: SpillDir<'a>) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).io_context("write in", folder)?;
        Ok(Self { file, folder })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        cancel::check()?;
        self.file.write_all(bytes).io_context("write in", self.folder)
    }

    pub fn map(&self) -> Result<Mmap> {
        store::map_file(&self.file, self.folder)
    }
}
