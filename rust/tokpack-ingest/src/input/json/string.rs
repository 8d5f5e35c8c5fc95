//! Unescapes JSON strings, 64 bytes at a time.

use super::{Malformed, simple_escapes};

/// A buffer for one unescaped string, to be used again and again.
#[derive(Default)]
pub struct Text {
    /// Valid UTF-8 up to `len`, and scratch space after it.
    bytes: Vec<u8>,
    len: usize,
    /// How many lone surrogates in the string became U+FFFD.
    pub replaced_surrogates: u64,
}

impl Text {
    #[allow(unsafe_code)]
    pub fn as_str(&self) -> &str {
        let bytes = &self.bytes[..self.len];
        debug_assert!(std::str::from_utf8(bytes).is_ok());
        // SAFETY: `read` sets `len` only after a whole string, which it joins from encoded characters
        // and from stretches of a `str` that are cut at ASCII bytes.
        unsafe { std::str::from_utf8_unchecked(bytes) }
    }

    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    /// Reads the string whose opening quote is just before `start`, and returns the position after its end.
    pub(super) fn read(&mut self, record: &str, start: usize) -> Result<usize, Malformed> {
        assert!(record.is_char_boundary(start));
        self.len = 0;
        self.replaced_surrogates = 0;
        scan::<true>(record.as_bytes(), start, self)
    }
}

/// Like [`Text::read`], but only checks the string.
pub(super) fn skip(record: &str, start: usize) -> Result<usize, Malformed> {
    scan::<false>(record.as_bytes(), start, &mut Text::default())
}

/// What each one-letter escape stands for, or 0.
static ESCAPES: [u8; 256] = {
    let mut table = [0; 256];
    let letters = b"\"\\/bfnrt";
    let meanings = b"\"\\/\x08\x0c\n\r\t";
    let mut index = 0;
    while index < letters.len() {
        table[letters[index] as usize] = meanings[index];
        index += 1;
    }
    table
};

#[inline(always)]
fn scan<const KEEP: bool>(source: &[u8], mut at: usize, text: &mut Text) -> Result<usize, Malformed> {
    let mut written = 0;
    let mut padded;
    loop {
        if KEEP {
            let (read, wrote) = simple_escapes::unescape(&source[at..], &mut text.bytes[written..]);
            at += read;
            written += wrote;
        }
        // Escapes that start in the first 64 bytes are handled, and each copy is 64 bytes whatever is needed.
        let window: &[u8; 128] = match source[at..].first_chunk() {
            Some(window) => window,
            None => {
                padded = [0; 128];
                padded[..source.len() - at].copy_from_slice(&source[at..]);
                &padded
            }
        };
        let mut unused = [0; 132];
        let output: &mut [u8; 132] = if KEEP {
            if text.bytes.len() < written + 132 {
                text.bytes.resize(written + 132 + written / 4, 0);
            }
            text.bytes[written..].first_chunk_mut().expect("sized above")
        } else {
            &mut unused
        };
        let mut specials = special_bytes(window.first_chunk().expect("the window is longer"));
        let mut from = 0;
        let mut to = 0;
        while from < 64 {
            if KEEP {
                output[to % 64..][..64].copy_from_slice(&window[from..][..64]);
            }
            let special = specials.trailing_zeros() as usize;
            to += special - from;
            from = special;
            if special == 64 {
                break;
            }
            let meaning = ESCAPES[window[special + 1] as usize];
            match window[special] {
                b'\\' if meaning != 0 => {
                    output[to % 64] = meaning;
                    from += 2;
                    to += 1;
                }
                b'\\' => {
                    let fault = Malformed { at: at + special + 1, expected: "a valid escape" };
                    let (character, len) = unicode_escape(&window[special..]).ok_or(fault)?;
                    text.replaced_surrogates += u64::from(character.is_none());
                    to += character.unwrap_or(char::REPLACEMENT_CHARACTER).encode_utf8(&mut output[to..]).len();
                    from += len;
                }
                b'"' => {
                    text.len = if KEEP { written + to } else { 0 };
                    return Ok(at + special + 1);
                }
                _ => {
                    return Err(Malformed {
                        at: at + special,
                        expected: "a closing quote, or an escape for a control character",
                    });
                }
            }
            specials &= u64::MAX.unbounded_shl(from as u32);
        }
        at += from;
        written += to;
    }
}

/// The character of a `\u` escape, or none for a lone surrogate, and the escape's length.
#[inline]
fn unicode_escape(bytes: &[u8]) -> Option<(Option<char>, usize)> {
    static DIGITS: [i8; 256] = {
        let mut table = [-1; 256];
        let mut byte = 0;
        while byte < 128 {
            if let Some(digit) = (byte as u8 as char).to_digit(16) {
                table[byte] = digit as i8;
            }
            byte += 1;
        }
        table
    };
    let unit = |escape: &[u8]| {
        let value = escape[2..6].iter().fold(0, |value, &digit| value << 4 | i32::from(DIGITS[digit as usize]));
        u32::try_from(value).ok().filter(|_| escape.starts_with(b"\\u"))
    };
    let first = unit(bytes)?;
    if (0xD800..0xDC00).contains(&first)
        && let Some(second @ 0xDC00..0xE000) = unit(&bytes[6..])
    {
        return Some((char::from_u32(0x1_0000 + ((first - 0xD800) << 10) + (second - 0xDC00)), 12));
    }
    Some((char::from_u32(first), 6))
}

/// A bit for each quote, backslash and control character.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn special_bytes(block: &[u8; 64]) -> u64 {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 processor has SSE2, and these intrinsics touch no memory.
    let quarter = |bytes: __m128i| unsafe {
        let is = |byte: u8| _mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte as i8));
        let control = _mm_cmpeq_epi8(_mm_min_epu8(bytes, _mm_set1_epi8(0x1F)), bytes);
        _mm_movemask_epi8(_mm_or_si128(_mm_or_si128(is(b'"'), is(b'\\')), control)) as u64
    };
    let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(*block);
    quarter(a) | quarter(b) << 16 | quarter(c) << 32 | quarter(d) << 48
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) use special_bytes_portable as special_bytes;

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
pub(super) fn special_bytes_portable(block: &[u8; 64]) -> u64 {
    tokpack_io::simd::bit_mask(block, |byte| byte < b' ' || byte == b'"' || byte == b'\\')
}
