//! Zeroed arrays on huge pages, for tables that are probed at random.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

pub(super) struct Table<T> {
    memory: MmapMut,
    bytes: std::ops::Range<usize>,
    item: PhantomData<T>,
}

impl<T: Pod> Table<T> {
    pub fn zeroed(len: usize) -> Self {
        let size = len * size_of::<T>();
        let memory = MmapMut::map_anon(size + HUGE_PAGE).expect("out of memory for the encoder's tables");
        // Only a hint: without huge pages, random probes miss the TLB.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let start = memory.as_ptr().align_offset(HUGE_PAGE);
        Self { memory, bytes: start..start + size, item: PhantomData }
    }
}

impl<T: Pod> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory[self.bytes.clone()])
    }
}

impl<T: Pod> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory[self.bytes.clone()])
    }
}

/// Asks for the cache line of `item` ahead of its use.
#[inline(always)]
#[allow(unsafe_code, unused_variables, clippy::not_unsafe_ptr_arg_deref)]
pub fn prefetch<T>(item: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address changes nothing that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(item.cast());
    }
}
