//! How files write a token's bytes.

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
        for character in spelling.chars() {
            match (self, character) {
                (Self::ByteLevel, _) => bytes.push(byte_of(character)?),
                (Self::Metaspace, ' ') => return None,
                (Self::Metaspace, '▁') => bytes.push(b' '),
                (Self::Metaspace, '\0'..='\x7F') => bytes.push(character as u8),
                (Self::Metaspace, _) => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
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

#[inline(always)]
fn byte_of(character: char) -> Option<u8> {
    match character as u32 {
        point @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(point as u8),
        point @ 0x100..=0x120 => Some((point - 0x100) as u8),
        point @ 0x121..=0x142 => Some((point - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
}

fn character_of(byte: u8) -> char {
    let point = match u32::from(byte) {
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
