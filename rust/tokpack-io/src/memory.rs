//! Large arrays: zeroed, in a file, or used again. `allocator` puts them on huge pages.

use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use crate::allocator::HUGE_PAGE;
use crate::error::IoContext;
use crate::{Error, Result};

/// More only pile up if the user has kept many.
const MAX_FREE: usize = 2;

pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::out_of_memory(len.saturating_mul(size_of::<T>())))
}

/// A zeroed array in memory or, so that the system can page it out, in a temporary file.
pub enum ScratchArray<T> {
    Memory(Vec<T>),
    File(memmap2::MmapMut),
}

impl<T: bytemuck::Pod> ScratchArray<T> {
    #[allow(unsafe_code)]
    pub fn new(len: usize, is_in_a_file: bool) -> Result<Self> {
        if !is_in_a_file {
            return zeroed(len).map(Self::Memory);
        }
        let folder = std::env::temp_dir();
        let mut file = tempfile::tempfile().io_context("write in", &folder)?;
        // Written out now, since a full disk would later show as a signal and not as an error.
        let zeros = vec![0; HUGE_PAGE];
        for bytes in crate::parallel::ranges(len * size_of::<T>(), zeros.len()) {
            crate::cancel::check()?;
            file.write_all(&zeros[..bytes.len()]).io_context("write in", &folder)?;
        }
        // SAFETY: the file has no name, so nothing else can change it while it is mapped.
        unsafe { memmap2::MmapMut::map_mut(&file) }.map(Self::File).io_context("map", &folder)
    }
}

impl<T: bytemuck::Pod> Deref for ScratchArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Memory(items) => items,
            Self::File(bytes) => bytemuck::cast_slice(bytes),
        }
    }
}

impl<T: bytemuck::Pod> DerefMut for ScratchArray<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Memory(items) => items,
            Self::File(bytes) => bytemuck::cast_slice_mut(bytes),
        }
    }
}

/// Arrays, each of which is used again once it is dropped, as long as the same length is asked for.
#[derive(Default)]
pub struct Pool {
    len: usize,
    free: Arc<Mutex<Vec<Vec<i64>>>>,
}

pub struct Pooled {
    len: usize,
    memory: Vec<i64>,
    home: Weak<Mutex<Vec<Vec<i64>>>>,
}

impl Pool {
    /// The items are left from its last use.
    pub fn take(&mut self, len: usize) -> Result<Pooled> {
        if len != self.len {
            *self = Self { len, free: Arc::default() };
        }
        // Enough for the items to lie on whole huge pages.
        let spare = if self.len * size_of::<i64>() < HUGE_PAGE / 2 { 0 } else { 2 * HUGE_PAGE / size_of::<i64>() };
        let memory = self.free.lock().pop().map_or_else(|| zeroed(self.len + spare), Ok)?;
        Ok(Pooled { len: self.len, memory, home: Arc::downgrade(&self.free) })
    }
}

impl Pooled {
    pub fn items(&mut self) -> &mut [i64] {
        let skipped = self.memory.as_ptr().align_offset(HUGE_PAGE).min(self.memory.len() - self.len);
        &mut self.memory[skipped..][..self.len]
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        // It never waits: after a fork, the lock's holder may be gone.
        if let Some(home) = self.home.upgrade()
            && let Some(mut free) = home.try_lock().filter(|free| free.len() < MAX_FREE)
        {
            free.push(std::mem::take(&mut self.memory));
        }
    }
}
