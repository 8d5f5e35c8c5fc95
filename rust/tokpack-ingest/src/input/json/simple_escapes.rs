//! Unescapes the stretches of a JSON string that have only the commonest escapes, with no branch for each.
//!
//! Source code has an escape in every dozen bytes, at places that the processor cannot predict.

/// Copies whole blocks of 64 bytes from `source` to `output`, up to the first that has the closing quote, a fault or
/// a rarer escape. Returns how many bytes it has read and written. It may leave junk after those, and may do nothing.
#[allow(unsafe_code, unused_variables)]
#[inline(always)]
pub(super) fn unescape(source: &[u8], output: &mut [u8]) -> (usize, usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
        // SAFETY: the processor has the features that the function is compiled for.
        return unsafe { avx2::unescape(source, output) };
    }
    (0, 0)
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use tokpack_encode::{BIT_POSITIONS, escapers};

    #[target_feature(enable = "avx2,popcnt")]
    pub fn unescape(source: &[u8], output: &mut [u8]) -> (usize, usize) {
        let mut read = 0;
        let mut written = 0;
        let mut first_is_escaped = 0;
        for block in source.as_chunks::<64>().0 {
            let Some(output) = output[written..].first_chunk_mut::<72>() else { break };
            let [low, high]: [__m256i; 2] = cast(*block);
            let backslashes = bits(is(low, b'\\'), is(high, b'\\'));
            let escapers = escapers(backslashes & !first_is_escaped);
            let escaped = escapers << 1 | first_is_escaped;
            let quotes = bits(is(low, b'"'), is(high, b'"'));
            let controls = bits(is_control(low), is_control(high));
            let changes = [change_if_escaped(low), change_if_escaped(high)];
            let letters = !bits(is(changes[0], 0), is(changes[1], 0));
            if quotes & !escaped | controls | escaped & !(letters | quotes | backslashes) != 0 {
                break;
            }
            let meanings = [
                _mm256_xor_si256(low, _mm256_and_si256(changes[0], bytes_of(escaped as u32))),
                _mm256_xor_si256(high, _mm256_and_si256(changes[1], bytes_of((escaped >> 32) as u32))),
            ];
            written += write_kept(cast(meanings), !escapers, output);
            read += 64;
            first_is_escaped = escapers >> 63;
        }
        // An escape that the last block began is left whole to the caller.
        (read - first_is_escaped as usize, written)
    }

    /// Writes the bytes that have a bit in `kept`, and returns their number.
    #[inline]
    #[target_feature(enable = "avx2,popcnt")]
    fn write_kept(eights: [i64; 8], kept: u64, output: &mut [u8; 72]) -> usize {
        let mut count = 0;
        for (eight, kept) in eights.into_iter().zip(kept.to_le_bytes()) {
            let positions = _mm_cvtsi64_si128(cast(BIT_POSITIONS[usize::from(kept)]));
            let packed = _mm_cvtsi128_si64(_mm_shuffle_epi8(_mm_cvtsi64_si128(eight), positions));
            output[count % 64..][..8].copy_from_slice(&packed.to_le_bytes());
            count += kept.count_ones() as usize;
        }
        count
    }

    /// For `n`, `r` and `t`, the bits in which the letter differs from what it stands for. For other bytes, 0.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn change_if_escaped(bytes: __m256i) -> __m256i {
        let change = |letter: u8, meaning: u8| _mm256_and_si256(is(bytes, letter), splat(letter ^ meaning));
        _mm256_or_si256(_mm256_or_si256(change(b'n', b'\n'), change(b'r', b'\r')), change(b't', b'\t'))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn is_control(bytes: __m256i) -> __m256i {
        _mm256_cmpeq_epi8(_mm256_min_epu8(bytes, splat(0x1F)), bytes)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn is(bytes: __m256i, byte: u8) -> __m256i {
        _mm256_cmpeq_epi8(bytes, splat(byte))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn splat(byte: u8) -> __m256i {
        _mm256_set1_epi8(byte as i8)
    }

    /// A bit for each byte of two comparisons.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn bits(low: __m256i, high: __m256i) -> u64 {
        u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
    }

    /// A byte of ones for each bit that is set.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn bytes_of(bits: u32) -> __m256i {
        let each_eight_times =
            _mm256_shuffle_epi8(_mm256_set1_epi32(bits as i32), cast([[0_u8; 8], [1; 8], [2; 8], [3; 8]]));
        let own_bit: __m256i = cast([[1_u8, 2, 4, 8, 16, 32, 64, 128]; 4]);
        _mm256_cmpeq_epi8(_mm256_and_si256(each_eight_times, own_bit), own_bit)
    }
}
