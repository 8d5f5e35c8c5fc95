//! Reads and writes lists of small integers, such as token ids, eight bytes at a time.

use std::io::Write;

use tokpack_io::simd;

const DIGIT_ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);
const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; 8]);
/// Commas are looked for in this many bytes at a time.
const BLOCK_BYTES: usize = 64;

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
                let mut commas = simd::bit_mask(block, |byte| byte == b',');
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

/// The four digits of each number below 10,000, with the first in the lowest byte.
static FOUR_DIGITS: [u32; 10_000] = {
    let mut table = [0; 10_000];
    let mut number = 0;
    while number < 10_000 {
        table[number as usize] =
            number / 1000 + ((number / 100 % 10) << 8) + ((number / 10 % 10) << 16) + ((number % 10) << 24);
        number += 1;
    }
    table
};

/// Appends a JSON list of the integers, without spaces.
///
/// The lengths of token ids are as good as random, so this has no branch on the length, unlike general formatters.
pub fn write_integers<T: Copy + Into<i64>>(integers: &[T], out: &mut Vec<u8>) {
    out.push(b'[');
    for &integer in integers {
        let integer: i64 = integer.into();
        if integer < 0 {
            out.push(b'-');
        }
        match u32::try_from(integer.unsigned_abs()) {
            // Seven digits leave room for the comma.
            Ok(number @ ..10_000_000) => {
                let [high, low] = [number / 10_000, number % 10_000].map(|four| u64::from(FOUR_DIGITS[four as usize]));
                let digits = (high | low << 32) >> 8;
                let leading_zeros = (digits | 1 << 48).trailing_zeros() / 8;
                let text = digits | u64::from_le_bytes(*b"0000000,");
                out.extend((text >> (8 * leading_zeros)).to_le_bytes());
                out.truncate(out.len() - leading_zeros as usize);
            }
            _ => drop(write!(out, "{},", integer.unsigned_abs())),
        }
    }
    out.pop_if(|last| *last == b',');
    out.push(b']');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_writes_what_the_standard_writer_does() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut integers = vec![i64::MIN, i64::MAX, 9_999_999, 10_000_000];
        integers.extend((0..100_000).map(|_| random.i64(..) >> random.u32(..64)));
        for list in [&integers[..], &[], &[0]] {
            let mut written = Vec::new();
            write_integers(list, &mut written);
            assert_eq!(written, serde_json::to_vec(list).unwrap());
        }
    }

    #[test]
    fn it_takes_only_what_the_standard_reader_does_and_gives_the_same_values() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut taken = 0;
        for _ in 0..200_000 {
            let text: Vec<u8> = (0..120).map(|_| *random.choice(b"00112345678999,,,,-- .e\xC3\xFF").unwrap()).collect();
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
