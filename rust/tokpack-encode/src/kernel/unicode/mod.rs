//! The Unicode properties of characters, and the facts of UTF-8 that the kernel relies on.

mod properties;

use std::ops::RangeInclusive;

pub(crate) use self::properties::*;

pub(crate) const LETTER: u8 = NOT_LOWERCASE | NOT_UPPERCASE;

/// Numerals newer than Unicode 16. The `Digits` step of `tokenizers` 1.0.0 knows them; its regexes do not.
pub(crate) const NEWER_NUMERALS: [RangeInclusive<u32>; 5] =
    [0x11DE0..=0x11DE9, 0x1246F..=0x1246F, 0x12475..=0x1247F, 0x12550..=0x12686, 0x16FF4..=0x16FF6];

/// Written by `build.rs`.
static TABLE: &[u8; 0x11_0000] = include_bytes!(concat!(env!("OUT_DIR"), "/properties.bin"));

/// The property bits of a code point.
#[inline(always)]
pub(crate) fn properties(point: u32) -> u8 {
    TABLE[point as usize]
}

/// Decodes a character of two to four bytes without branching on its length.
#[inline(always)]
pub(crate) fn code_point(bytes: [u8; 4]) -> u32 {
    let len = bytes[0].leading_ones();
    let [first, rest @ ..] = bytes.map(u32::from);
    rest.iter().fold(first & 0x7F >> len, |point, byte| point << 6 | byte & 0x3F) >> (6 * (4 - len))
}

/// Decodes a character that is known to have `LEN` bytes, from two to four.
#[inline(always)]
pub(crate) fn code_point_of<const LEN: usize>(bytes: [u8; LEN]) -> u32 {
    bytes[1..].iter().fold(u32::from(bytes[0] & 0x7F >> LEN), |point, byte| point << 6 | u32::from(byte & 0x3F))
}

#[inline(always)]
pub(crate) fn is_continuation(byte: u8) -> bool {
    byte & 0xC0 == 0x80
}

/// The number of bytes in the character that starts with `lead`.
#[inline(always)]
pub(crate) fn char_len(lead: u8) -> usize {
    (lead.leading_ones() as usize).max(1)
}

/// Whether valid UTF-8 can hold this byte.
pub(crate) fn occurs_in_utf8(byte: u8) -> bool {
    !matches!(byte, 0xC0 | 0xC1 | 0xF5..)
}
