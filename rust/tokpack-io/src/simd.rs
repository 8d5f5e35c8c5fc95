//! Runs portable loops with the widest vector instructions that the processor has.

/// Calls `work`, compiled for AVX-512 or AVX2 where there is such. That holds only for what is inlined into it, so
/// mark the closure and what it calls `#[inline(always)]`.
#[allow(unsafe_code)]
#[inline]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the processor has both of these, and each includes AVX-512F.
            return unsafe { with_avx512(work) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2, as checked above.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}
