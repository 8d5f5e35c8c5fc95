//! Reads lists of small integers, such as token ids, eight bytes at a time.

use tokpack_io::simd;

const DIGIT_ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);
const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; 8]);
/// Commas are looked for in this many bytes at a time.
const BLOCK_BYTES: usize = 32;

/// Shows `take` each integer at the start of `bytes` that has up to eight digits and a comma after it.
/// Returns how many bytes those take. Whatever follows is left to the general reader.
#[inline]
pub fn leading_integers(bytes: &[u8], mut take: impl FnMut(i64)) -> usize {
    if !bytes.first().is_some_and(|&first| first.is_ascii_digit() || first == b'-') {
        return 0;
    }
    // With the commas found first, no integer waits for the length of the one before it.
    simd::vectorized(
        #[inline(always)]
        || {
            let mut start = 0;
            for (block, first) in bytes.as_chunks::<BLOCK_BYTES>().0.iter().zip((0..).step_by(BLOCK_BYTES)) {
                let mut commas = 0u32;
                for (lane, &byte) in block.iter().enumerate() {
                    commas |= u32::from(byte == b',') << lane;
                }
                if commas == 0 {
                    break;
                }
                while commas != 0 {
                    let end = first + commas.trailing_zeros() as usize;
                    let Some(value) = integer_at(bytes, start, end) else { return start };
                    take(value);
                    start = end + 1;
                    commas &= commas - 1;
                }
            }
            start
        },
    )
}

/// The integer from `start` to `end`, which may have one space before it.
#[inline(always)]
fn integer_at(bytes: &[u8], start: usize, end: usize) -> Option<i64> {
    let window: &[u8; 10] = bytes[start..].first_chunk()?;
    let spaces = if window[0] == b' ' { 1 } else { 0 };
    let signs = if window[spaces] == b'-' { 1 } else { 0 };
    let count = end.wrapping_sub(start + spaces + signs);
    let all = u64::from_le_bytes(*window[spaces + signs..].first_chunk()?) ^ DIGIT_ZEROS;
    let has_leading_zero = (count > 1) & (all as u8 == 0);
    if !(1..=8).contains(&count) || has_leading_zero {
        return None;
    }
    let digits = all << (64 - 8 * count);
    // A digit is now below 10. Adding 118 sets the high bit of any other byte that lacks it.
    let others = (digits.wrapping_add(u64::from_ne_bytes([118; 8])) | digits) & HIGH_BITS;
    (others == 0).then(|| if signs == 1 { -value_of(digits) } else { value_of(digits) })
}

/// The number that eight digits make, with the first in the lowest byte. Each step joins neighbours.
#[inline(always)]
fn value_of(digits: u64) -> i64 {
    let pairs = (digits.wrapping_mul(10) + (digits >> 8)) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs.wrapping_mul(100) + (pairs >> 16)) & 0x0000_FFFF_0000_FFFF;
    ((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xFFFF_FFFF) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_only_what_the_standard_reader_does_and_gives_the_same_values() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut taken = 0;
        for _ in 0..200_000 {
            let text: Vec<u8> = (0..80).map(|_| *random.choice(b"00112345678999,,,,-- .e\xC3\xFF").unwrap()).collect();
            let mut values = Vec::new();
            let length = leading_integers(&text, |value| values.push(value as f64));
            let list = [b"[", &text[..length], b"0]"].concat();
            taken += values.len();
            values.push(0.0);
            assert_eq!(serde_json::from_slice::<Vec<f64>>(&list).unwrap(), values);
        }
        assert!(taken > 50_000);
    }
}
