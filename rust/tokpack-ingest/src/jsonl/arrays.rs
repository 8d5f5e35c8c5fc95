//! Flat `.npy` files of int64 that are written as they grow. Any number of processes may write the same one at once.

use std::path::Path;

use tokpack_io::{AtomicFile, Result};

const HEADER_BYTES: u64 = 128;

pub(super) struct ArrayWriter {
    draft: AtomicFile,
    pub count: u64,
}

impl ArrayWriter {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self { draft: AtomicFile::new(&folder.into())?, count: 0 })
    }

    pub fn extend(&mut self, items: &[u64]) -> Result<()> {
        self.draft.write_at(bytemuck::cast_slice(items), HEADER_BYTES + 8 * self.count)?;
        self.count += items.len() as u64;
        Ok(())
    }

    /// The first writer's file stays, so that all processes map the same pages.
    pub fn publish(self, path: &Path) -> Result<()> {
        let fields = format!("{{'descr': '<i8', 'fortran_order': False, 'shape': ({},)}}", self.count);
        let header = [b"\x93NUMPY\x01\x00\x76\x00", format!("{fields:117}\n").as_bytes()].concat();
        self.draft.write_at(&header, 0)?;
        self.draft.commit_if_absent(&path.into()).map(drop)
    }
}
