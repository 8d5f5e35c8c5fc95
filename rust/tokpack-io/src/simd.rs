//! Runs portable loops with the widest vector instructions that the processor has.

/// Calls `work`, compiled for AVX-512 or AVX2 where there is such. That holds only for what is inlined into it, so
/// mark the closure and what it calls `#[inline(always)]`.
#[allow(unsafe_code)]
#[inline]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,bmi1,popcnt")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2,bmi1,popcnt")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        let counts_bits = is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("popcnt");
        if counts_bits && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the processor has all of these, and each of the last two includes AVX-512F.
            return unsafe { with_avx512(work) };
        }
        if counts_bits && is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has all of these, as checked above.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}

/// A bit for each item that passes `test`, in a form that compilers vectorize on any processor.
#[inline(always)]
pub fn bit_mask<T: Copy>(block: &[T; 64], test: impl Fn(T) -> bool) -> u64 {
    let mut flags = [0; 64];
    for (flag, &item) in flags.iter_mut().zip(block) {
        *flag = u8::from(test(item));
    }
    // The product gathers the low bits of eight bytes in its top byte.
    let gather = |eight: [u8; 8]| (u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    u64::from_le_bytes(bytemuck::cast::<_, [[u8; 8]; 8]>(flags).map(gather))
}
