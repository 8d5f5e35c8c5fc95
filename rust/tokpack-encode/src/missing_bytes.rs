//! Counts the bytes of a text that a byte-level vocabulary has no token for, and that are therefore left out.

use crate::Tokenizer;
use crate::tokenizer::Engine;

const CHUNK_BYTES: usize = 64;

pub struct MissingBytes {
    is_missing: [bool; 256],
    /// Every missing byte is below the first of these, or is the second or above.
    usual: (u8, u8),
    lacks_line_breaks_or_tabs: bool,
}

impl MissingBytes {
    /// None if the tokenizer leaves out no byte, as far as is known.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let Engine::Kernel(kernel) = &tokenizer.engine else { return None };
        let missing = Some(kernel.model.missing_bytes()).filter(|missing| !missing.is_empty())?;
        let (ascii, others) = missing.split_at(missing.partition_point(u8::is_ascii));
        Some(Self {
            is_missing: std::array::from_fn(|byte| missing.contains(&(byte as u8))),
            usual: (ascii.last().map_or(0, |byte| byte + 1), others.first().copied().unwrap_or(u8::MAX)),
            lacks_line_breaks_or_tabs: missing.iter().copied().any(is_line_break_or_tab),
        })
    }

    pub fn count_in(&self, text: &str) -> u64 {
        // Vocabularies lack control characters and the highest bytes. Ruling those out compiles to vector instructions.
        let (low, high) = self.usual;
        let is_unusual = |byte: u8| (byte < low) & !is_line_break_or_tab(byte) | (byte >= high);
        let may_have_one = |chunk: &&[u8; CHUNK_BYTES]| {
            self.lacks_line_breaks_or_tabs || chunk.iter().fold(false, |any, &byte| any | is_unusual(byte))
        };
        let (chunks, rest) = text.as_bytes().as_chunks();
        let bytes = chunks.iter().filter(may_have_one).flatten().chain(rest);
        bytes.filter(|&&byte| self.is_missing[usize::from(byte)]).count() as u64
    }
}

fn is_line_break_or_tab(byte: u8) -> bool {
    (byte == b'\n') | (byte == b'\r') | (byte == b'\t')
}
