//! Character classes as bit masks. Bit `i` of a mask speaks of byte `i` of a 64-byte block.

/// Two bits for each code point, written by `build.rs`.
static CLASSES: &[u8; 0x11_0000 / 4] = include_bytes!(concat!(env!("OUT_DIR"), "/classes.bin"));
const LETTER: u8 = 1;
const NUMBER: u8 = 2;
const WHITESPACE: u8 = 3;

/// Numerals newer than Unicode 16. The `Digits` step of `tokenizers` 1.0.0 knows them; its regexes do not.
const NEWER_NUMERALS: [(u32, u32); 5] =
    [(0x11DE0, 0x11DE9), (0x1246F, 0x1246F), (0x12475, 0x1247F), (0x12550, 0x12686), (0x16FF4, 0x16FF6)];

/// All bytes of a character have its class. What is present and in no class is "other".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Masks {
    pub present: u64,
    pub letter: u64,
    pub number: u64,
    pub whitespace: u64,
    pub space: u64,
    /// Carriage return or line feed.
    pub newline: u64,
    pub apostrophe: u64,
    pub non_ascii: u64,
    /// Bytes after the first of their character.
    pub continuation: u64,
}

impl Masks {
    #[inline(always)]
    pub fn other(&self) -> u64 {
        self.present & !(self.letter | self.number | self.whitespace)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backend {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

impl Default for Backend {
    /// The best that this processor runs.
    fn default() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt")
        {
            return Self::Avx2;
        }
        Self::Portable
    }
}

/// The classes of ASCII, given a function that marks the bytes `b` with `low <= b | fold <= high`.
#[inline(always)]
fn ascii(within: impl Fn(u8, u8, u8) -> u64) -> Masks {
    let space = within(b' ', b' ', 0);
    Masks {
        present: u64::MAX,
        letter: within(b'a', b'z', 0x20),
        number: within(b'0', b'9', 0),
        whitespace: within(b'\t', b'\r', 0) | space,
        space,
        newline: within(b'\n', b'\n', 0) | within(b'\r', b'\r', 0),
        apostrophe: within(b'\'', b'\'', 0),
        non_ascii: within(0x80, 0xFF, 0),
        continuation: within(0x80, 0xBF, 0),
    }
}

#[inline(always)]
pub(super) fn ascii_portable(block: &[u8; 64]) -> Masks {
    ascii(|low, high, fold| bit_mask(block, |byte| (low..=high).contains(&(byte | fold))))
}

/// A bit for each byte that passes `test`, in a form that compilers vectorize on any processor.
#[inline(always)]
pub fn bit_mask(block: &[u8; 64], test: impl Fn(u8) -> bool) -> u64 {
    let flags = block.map(|byte| u8::from(test(byte)));
    // The product gathers the low bits of eight bytes in its top byte.
    let gather = |eight: [u8; 8]| (u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    u64::from_le_bytes(bytemuck::cast::<_, [[u8; 8]; 8]>(flags).map(gather))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn ascii_avx2(block: &[u8; 64]) -> Masks {
    use std::arch::x86_64::*;
    let [first, second]: [__m256i; 2] = bytemuck::cast(*block);
    ascii(|low, high, fold| {
        let half = |bytes| {
            let above =
                _mm256_sub_epi8(_mm256_or_si256(bytes, _mm256_set1_epi8(fold as i8)), _mm256_set1_epi8(low as i8));
            let capped = _mm256_min_epu8(above, _mm256_set1_epi8((high - low) as i8));
            u64::from(_mm256_movemask_epi8(_mm256_cmpeq_epi8(above, capped)) as u32)
        };
        half(first) | half(second) << 32
    })
}

/// Adds the classes of characters outside ASCII. `text` is UTF-8 with at least three bytes of padding.
#[inline(always)]
pub(super) fn beyond_ascii(text: &[u8], masks: &mut [Masks], newer_numerals: bool) {
    let mut carries = [false; 3];
    for (block, masks) in masks.iter_mut().enumerate().filter(|(_, masks)| masks.non_ascii != 0) {
        let mut leads = masks.non_ascii & !masks.continuation;
        let (mut low_bits, mut high_bits) = (0, 0);
        while leads != 0 {
            let bit = leads.trailing_zeros();
            leads &= leads - 1;
            let start = block * 64 + bit as usize;
            let point = code_point(text[start..start + 4].try_into().expect("four bytes"));
            let mut class = CLASSES[point as usize / 4] >> (point % 4 * 2) & 3;
            if newer_numerals
                && point > 0xFFFF
                && NEWER_NUMERALS.iter().any(|range| (range.0..=range.1).contains(&point))
            {
                class = NUMBER;
            }
            low_bits |= u64::from(class & 1) << bit;
            high_bits |= u64::from(class >> 1) << bit;
        }
        let classes = [(LETTER, &mut masks.letter), (NUMBER, &mut masks.number), (WHITESPACE, &mut masks.whitespace)];
        for ((class, mask), carry) in classes.into_iter().zip(&mut carries) {
            let leads = if class & 1 == 1 { low_bits } else { !low_bits }
                & if class >> 1 == 1 { high_bits } else { !high_bits };
            // Adding one bit at the bottom of a run of continuation bytes clears the whole run.
            let tails = masks.continuation & !masks.continuation.wrapping_add(leads << 1 | u64::from(*carry));
            *mask |= leads | tails;
            *carry = (leads | tails) >> 63 == 1;
        }
    }
}

/// Decodes a character of two to four bytes without branching on its length.
#[inline(always)]
fn code_point(bytes: [u8; 4]) -> u32 {
    let len = bytes[0].leading_ones();
    let [first, rest @ ..] = bytes.map(u32::from);
    rest.iter().fold(first & 0x7F >> len, |point, byte| point << 6 | byte & 0x3F) >> (6 * (4 - len))
}
