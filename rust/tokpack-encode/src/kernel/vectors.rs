//! The back ends for each kind of processor, and the few vector operations that the kernel is built on.

use tokpack_io::simd::bit_mask;

/// Sixteen bytes.
pub(crate) type Wide = [u64; 2];

pub(crate) trait Vectors: Copy {
    /// Bit `i` is set if byte `i` is in the range, which has at most 127 values.
    fn within(self, block: &[u8; 64], low: u8, high: u8) -> u64;

    /// Bit `i` is set if byte `i` has any of these bits.
    fn has_any(self, block: &[u8; 64], bits: u8) -> u64;

    /// The positions of a byte's set bits, each plus `base`, and then junk.
    fn bit_positions(self, byte: u8, base: u32) -> [u32; 8];

    /// `left & !right`
    fn and_not(self, left: Wide, right: Wide) -> Wide;

    fn equal(self, left: Wide, right: Wide) -> bool;

    /// Back ends give different hashes.
    fn hash(self, value: Wide) -> u32;

    /// Runs work on this back end, in a function of its own.
    fn run(self, work: impl Work);
}

/// Work that is compiled once for each back end. Its `run`, and all that it calls, must be inlined.
pub(crate) trait Work {
    fn run(self, vectors: impl Vectors);
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Backend {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
}

impl Backend {
    /// All that this processor runs, the best last.
    #[cfg(test)]
    pub fn available() -> Vec<Self> {
        match Self::best() {
            Self::Portable => vec![Self::Portable],
            #[cfg(target_arch = "x86_64")]
            best => vec![Self::Portable, best],
        }
    }

    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = avx2::Avx2::new() {
            return Self::Avx2(avx2);
        }
        Self::Portable
    }

    pub fn run(self, work: impl Work) {
        match self {
            Self::Portable => Portable.run(work),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.run(work),
        }
    }
}

#[derive(Clone, Copy)]
struct Portable;

impl Vectors for Portable {
    #[inline(always)]
    fn within(self, block: &[u8; 64], low: u8, high: u8) -> u64 {
        bit_mask(block, |byte| (low..=high).contains(&byte))
    }

    #[inline(always)]
    fn has_any(self, block: &[u8; 64], bits: u8) -> u64 {
        bit_mask(block, |byte| byte & bits != 0)
    }

    #[inline(always)]
    fn bit_positions(self, byte: u8, base: u32) -> [u32; 8] {
        BIT_POSITIONS[usize::from(byte)].map(|position| base + u32::from(position))
    }

    #[inline(always)]
    fn and_not(self, left: Wide, right: Wide) -> Wide {
        [left[0] & !right[0], left[1] & !right[1]]
    }

    #[inline(always)]
    fn equal(self, left: Wide, right: Wide) -> bool {
        (left[0] ^ right[0]) | (left[1] ^ right[1]) == 0
    }

    #[inline(always)]
    fn hash(self, value: Wide) -> u32 {
        let product = u128::from(value[0] ^ value[1].rotate_left(29)) * 0x9E37_79B9_7F4A_7C15;
        ((product >> 32) ^ (product >> 64)) as u32
    }

    #[inline(never)]
    fn run(self, work: impl Work) {
        work.run(self);
    }
}

/// Of the backslashes in some JSON, those that begin an escape: every other one of each run.
#[inline(always)]
pub fn escapers(backslashes: u64) -> u64 {
    const EVEN: u64 = 0x5555_5555_5555_5555;
    let run_starts = backslashes & !(backslashes << 1);
    // Adding its first bit clears a run.
    let odd_runs = backslashes.wrapping_add(run_starts & EVEN) & backslashes;
    let even_runs = backslashes & !odd_runs;
    even_runs & EVEN | odd_runs & !EVEN
}

/// For each byte, the positions of its set bits from the lowest on, and then zeros.
pub static BIT_POSITIONS: [[u8; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut byte = 0;
    while byte < 256 {
        let mut bits: usize = byte;
        let mut count = 0;
        while bits != 0 {
            table[byte][count] = bits.trailing_zeros() as u8;
            bits &= bits - 1;
            count += 1;
        }
        byte += 1;
    }
    table
};

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{BIT_POSITIONS, Vectors, Wide, Work};

    /// Proves that the processor has AVX2, AES and the bit instructions that came with them.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Avx2(());

    impl Avx2 {
        pub fn new() -> Option<Self> {
            let has_all = is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("aes")
                && is_x86_feature_detected!("bmi1")
                && is_x86_feature_detected!("bmi2")
                && is_x86_feature_detected!("lzcnt")
                && is_x86_feature_detected!("popcnt");
            has_all.then_some(Self(()))
        }

        #[inline(always)]
        fn equal_bytes(self, left: [__m256i; 2], right: [__m256i; 2]) -> u64 {
            // SAFETY: `new` has found AVX2.
            unsafe { self.top_bits([_mm256_cmpeq_epi8(left[0], right[0]), _mm256_cmpeq_epi8(left[1], right[1])]) }
        }

        #[inline(always)]
        fn top_bits(self, halves: [__m256i; 2]) -> u64 {
            // SAFETY: `new` has found AVX2.
            let (low, high) = unsafe { (_mm256_movemask_epi8(halves[0]), _mm256_movemask_epi8(halves[1])) };
            let mut bits = u64::from(low as u32) | u64::from(high as u32) << 32;
            // Where LLVM sees two such masks joined, it may make them vectors again, one bit at a time.
            // SAFETY: the block has no instruction, so it only hides where the value came from.
            unsafe { std::arch::asm!("/* {} */", inout(reg) bits, options(pure, nomem, nostack, preserves_flags)) };
            bits
        }
    }

    impl Vectors for Avx2 {
        #[inline(always)]
        fn within(self, block: &[u8; 64], low: u8, high: u8) -> u64 {
            let [first, second]: [__m256i; 2] = cast(*block);
            // SAFETY: `new` has found AVX2.
            unsafe {
                if low == high {
                    return self.equal_bytes([first, second], [_mm256_set1_epi8(low as i8); 2]);
                }
                // The range is moved to the bottom of the signed bytes, where one comparison tests it.
                let shift = _mm256_set1_epi8(0x80_u8.wrapping_sub(low) as i8);
                let limit = _mm256_set1_epi8((0x81 + (high - low)) as i8);
                let moved = [_mm256_add_epi8(first, shift), _mm256_add_epi8(second, shift)];
                self.top_bits([_mm256_cmpgt_epi8(limit, moved[0]), _mm256_cmpgt_epi8(limit, moved[1])])
            }
        }

        #[inline(always)]
        fn has_any(self, block: &[u8; 64], bits: u8) -> u64 {
            let [first, second]: [__m256i; 2] = cast(*block);
            // SAFETY: `new` has found AVX2.
            unsafe {
                let bits = _mm256_set1_epi8(bits as i8);
                let shared = [_mm256_and_si256(first, bits), _mm256_and_si256(second, bits)];
                !self.equal_bytes(shared, [_mm256_setzero_si256(); 2])
            }
        }

        #[inline(always)]
        fn bit_positions(self, byte: u8, base: u32) -> [u32; 8] {
            // SAFETY: `new` has found AVX2.
            cast(unsafe {
                let positions = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(cast(BIT_POSITIONS[usize::from(byte)])));
                _mm256_add_epi32(positions, _mm256_set1_epi32(base as i32))
            })
        }

        #[inline(always)]
        fn and_not(self, left: Wide, right: Wide) -> Wide {
            // SAFETY: every x86-64 processor has SSE2.
            cast(unsafe { _mm_andnot_si128(cast(right), cast(left)) })
        }

        #[inline(always)]
        fn equal(self, left: Wide, right: Wide) -> bool {
            // SAFETY: `new` has found AVX2, which includes SSE4.1.
            unsafe {
                let difference = _mm_xor_si128(cast(left), cast(right));
                _mm_testz_si128(difference, difference) != 0
            }
        }

        /// After two rounds of AES, every byte depends on all sixteen.
        #[inline(always)]
        fn hash(self, value: Wide) -> u32 {
            // SAFETY: `new` has found AES.
            unsafe {
                let key = _mm_setzero_si128();
                _mm_cvtsi128_si32(_mm_aesenc_si128(_mm_aesenc_si128(cast(value), key), key)) as u32
            }
        }

        #[inline(never)]
        fn run(self, work: impl Work) {
            #[target_feature(enable = "avx2,aes,bmi1,bmi2,lzcnt,popcnt")]
            fn with_features(proof: Avx2, work: impl Work) {
                work.run(proof);
            }
            // SAFETY: `new` has found these features.
            unsafe { with_features(self, work) }
        }
    }
}
