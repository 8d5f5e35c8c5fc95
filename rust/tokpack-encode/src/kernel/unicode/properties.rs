// The bits of a code point's byte in the table of properties. `build.rs` includes this file too.

/// A letter that is uppercase, titlecase or has no case.
pub const NOT_LOWERCASE: u8 = 1;
/// A letter that is lowercase or has no case.
pub const NOT_UPPERCASE: u8 = 2;
pub const MARK: u8 = 4;
pub const NUMBER: u8 = 8;
pub const WHITESPACE: u8 = 16;
/// Punctuation or a symbol.
pub const PUNCTUATION: u8 = 32;
pub const HAN: u8 = 64;
/// NFC may change this character, move it, or join it to the one before.
pub const NFC_UNSTABLE: u8 = 128;
