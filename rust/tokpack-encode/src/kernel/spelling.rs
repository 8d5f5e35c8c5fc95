//! How files write a token's bytes.

use std::hint::select_unpredictable;

/// Stands for a space in SentencePiece. The kernel turns it into one, in tokens and in text.
pub(crate) const METASPACE: &str = "▁";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// Printable Latin-1 stands for itself, and the other 68 bytes are spelled from U+0100 on, in order.
    ByteLevel,
    /// Text, with [`METASPACE`] for a space.
    Metaspace,
}

impl Spelling {
    /// Appends the bytes that a spelling stands for. Fails if no text is spelled like that.
    #[inline]
    pub fn read(self, spelling: &str, bytes: &mut Vec<u8>) -> Option<()> {
        if self == Self::ByteLevel {
            return read_byte_level(spelling.as_bytes(), bytes);
        }
        let mut rest = spelling.as_bytes();
        while let [byte, later @ ..] = rest {
            if *byte == b' ' {
                return None;
            }
            let after_space = rest.strip_prefix(METASPACE.as_bytes());
            bytes.push(if after_space.is_some() { b' ' } else { *byte });
            rest = after_space.unwrap_or(later);
        }
        Some(())
    }

    pub fn write(self, bytes: &[u8]) -> String {
        match self {
            Self::ByteLevel => bytes.iter().map(|&byte| character_of(byte)).collect(),
            Self::Metaspace => String::from_utf8_lossy(bytes).replace(' ', METASPACE),
        }
    }
}

/// Characters of one and of two bytes come in no order, so no branch depends on which it is.
#[inline(always)]
fn read_byte_level(spelling: &[u8], bytes: &mut Vec<u8>) -> Option<()> {
    let first = bytes.len();
    let mut all_found = 0;
    let mut previous = 0;
    let mut len = 0;
    bytes.resize(first + spelling.len(), 0);
    let output = &mut bytes[first..];
    for &byte in spelling {
        let of_two = usize::from(previous & 0x3F) << 6 | usize::from(byte & 0x3F);
        let is_lead = byte >= 0xC0;
        let point = select_unpredictable(byte < 0x80, usize::from(byte), of_two);
        let found = BYTE_OF[point.min(BYTE_OF.len() - 1)];
        // What a leading byte writes is overwritten by the next.
        output[len] = found as u8;
        len += select_unpredictable(is_lead, 0, 1);
        all_found |= select_unpredictable(is_lead, 0, found);
        previous = byte;
    }
    bytes.truncate(first + len);
    (all_found < NO_BYTE).then_some(())
}

const NO_BYTE: u16 = 0x100;

/// The byte that each code point stands for. The last entry is for all higher ones.
static BYTE_OF: [u16; 0x145] = {
    let mut table = [NO_BYTE; _];
    let mut byte = 0;
    while byte < 256 {
        table[character_of(byte as u8) as usize] = byte;
        byte += 1;
    }
    table
};

const fn character_of(byte: u8) -> char {
    let point = match byte as u32 {
        point @ 0..=0x20 => point + 0x100,
        point @ 0x7F..=0xA0 => point - 0x7F + 0x121,
        0xAD => 0x143,
        point => point,
    };
    char::from_u32(point).expect("all of these are characters")
}

/// The byte that a token such as `<0x0A>` stands for.
pub(crate) fn fallback_byte(name: &str) -> Option<u8> {
    let byte = u8::from_str_radix(name.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()?;
    (fallback_name(byte) == name).then_some(byte)
}

pub(crate) fn fallback_name(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}
