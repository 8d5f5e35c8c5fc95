//! Character classes as bit masks. Bit `i` of a mask speaks of byte `i` of a 64-byte block.

use crate::kernel::unicode::{NUMBER, WHITESPACE};
use crate::kernel::vectors::Vectors;

/// The classes that every pattern has, and a pattern's `own`. All bytes of a character have its class.
#[derive(Clone, Copy, Default)]
pub(super) struct Masks<Own = ()> {
    /// The bytes that are text and not padding.
    pub present: u64,
    pub letter: u64,
    pub number: u64,
    pub whitespace: u64,
    /// What the pattern's punctuation rule takes.
    pub other: u64,
    pub space: u64,
    /// Carriage return or line feed.
    pub newline: u64,
    pub apostrophe: u64,
    /// Bytes after the first of their character.
    pub continuation: u64,
    pub own: Own,
}

impl<Own> Masks<Own> {
    #[inline(always)]
    pub fn visible(&self) -> u64 {
        self.present & !self.whitespace
    }

    /// Whitespace within a line.
    #[inline(always)]
    pub fn blank(&self) -> u64 {
        self.whitespace & !self.newline
    }
}

/// 64 bytes of text, from which a pattern makes its masks.
pub(super) struct Block<'a, V> {
    pub vectors: V,
    pub bytes: &'a [u8; 64],
    /// For each byte outside ASCII, the Unicode properties of its character.
    pub properties: &'a [u8; 64],
    pub present: u64,
    pub non_ascii: u64,
}

impl<V: Vectors> Block<'_, V> {
    #[inline(always)]
    pub fn within(&self, low: u8, high: u8) -> u64 {
        self.vectors.within(self.bytes, low, high)
    }

    #[inline(always)]
    pub fn equal_to(&self, byte: u8) -> u64 {
        self.within(byte, byte)
    }

    #[inline(always)]
    pub fn ascii_letters(&self) -> u64 {
        // This bit is all that tells the cases apart.
        self.vectors.within(&self.bytes.map(|byte| byte | 0x20), b'a', b'z')
    }

    /// The characters outside ASCII that have any of these properties.
    #[inline(always)]
    pub fn having(&self, properties: u8) -> u64 {
        if self.non_ascii == 0 { 0 } else { self.vectors.has_any(self.properties, properties) & self.non_ascii }
    }

    /// The usual classes, where `letters` are the properties that make a letter and all the rest is `other`.
    #[inline(always)]
    pub fn masks<Own>(&self, letters: u8, own: Own) -> Masks<Own> {
        let space = self.equal_to(b' ');
        let letter = self.ascii_letters() | self.having(letters);
        let number = self.within(b'0', b'9') | self.having(NUMBER);
        let whitespace = self.within(b'\t', b'\r') | space | self.having(WHITESPACE);
        Masks {
            present: self.present,
            letter,
            number,
            whitespace,
            other: self.present & !(letter | number | whitespace),
            space,
            newline: self.equal_to(b'\n') | self.equal_to(b'\r'),
            apostrophe: self.equal_to(b'\''),
            continuation: if self.non_ascii == 0 { 0 } else { self.within(0x80, 0xBF) },
            own,
        }
    }
}
