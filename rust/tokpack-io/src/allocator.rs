//! The system's allocator, with large blocks on huge pages. Faulting in small pages costs more than filling them.
//!
//! It serves all of tokpack's Rust code, and nothing else in the process. That includes the Parquet library, which
//! takes a new block for every page that it unpacks.

use std::alloc::{GlobalAlloc, Layout, System};

pub const HUGE_PAGE: usize = 2 << 20;

#[global_allocator]
static ALLOCATOR: OnHugePages = OnHugePages;

struct OnHugePages;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator as it is, and its result is returned as it is.
unsafe impl GlobalAlloc for OnHugePages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that this call needs.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        advised(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`; the block is the system's.
        advised(unsafe { System.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[inline]
#[allow(unsafe_code, unused_variables)]
fn advised(block: *mut u8, size: usize) -> *mut u8 {
    #[cfg(target_os = "linux")]
    if size >= 2 * HUGE_PAGE && !block.is_null() {
        // SAFETY: the range is the pages that the block touches, and this advice does not change their contents.
        unsafe {
            // Advice on only a part would split the block's mapping, which could then grow only by being copied.
            let before = block.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let end = libc::malloc_usable_size(block.cast());
            libc::madvise(block.wrapping_sub(before).cast(), before + end, libc::MADV_HUGEPAGE);
        }
    }
    block
}
