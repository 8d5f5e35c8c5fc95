//! Large arrays on huge pages. Faulting in small pages costs more than filling them.

use bytemuck::Zeroable;

use crate::{Error, Result};

pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    let vector = bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory(len.saturating_mul(size_of::<T>())))?;
    advise_huge_pages(&vector);
    Ok(vector)
}

#[allow(unsafe_code, unused_variables)]
fn advise_huge_pages<T>(items: &[T]) {
    const HUGE_PAGE: usize = 2 << 20;
    #[cfg(target_os = "linux")]
    if size_of_val(items) >= 2 * HUGE_PAGE {
        let start = items.as_ptr().cast::<u8>();
        let skipped = start.align_offset(HUGE_PAGE);
        // SAFETY: the range lies inside the slice, and this advice does not change its contents.
        unsafe {
            libc::madvise(start.add(skipped).cast_mut().cast(), size_of_val(items) - skipped, libc::MADV_HUGEPAGE)
        };
    }
}
