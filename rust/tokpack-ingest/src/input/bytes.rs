//! The bytes of an input as UTF-8, with its compression undone.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{Decoder, DecoderResult, Encoding};
use tokpack_io::{Error, Location, Reason, Result};
use zstd::zstd_safe;

use super::gzip::GzipMembers;

pub const COMPRESSION_ENDINGS: [&str; 5] = [".gz", ".zst", ".zstd", ".xz", ".bz2"];
pub(super) const HEAD_BYTES: usize = 4096;
pub(super) const BUFFER_BYTES: usize = 128 << 10;
/// `zstd --long=31` writes windows of this size.
const ZSTD_WINDOW_LOG: u32 = 31;

pub(super) struct Bytes {
    pub reader: Box<dyn BufRead + Send>,
    pub path: Arc<Location>,
    /// The stored bytes that have been read.
    pub consumed: Arc<AtomicU64>,
    /// The first [`HEAD_BYTES`], which `reader` still has.
    pub head: Vec<u8>,
    /// Whether these are the stored bytes, so that any range of them can be read by itself.
    pub are_as_stored: bool,
}

impl Bytes {
    /// `path` names the input in messages.
    pub fn new(source: impl Read + Send + 'static, path: &Location) -> Result<Self> {
        let consumed = Arc::new(AtomicU64::new(0));
        let failed = |error| unreadable(path, error);
        let (magic, raw) = peek(Counted(source, consumed.clone()), HEAD_BYTES).map_err(failed)?;
        let (inner, are_as_stored): (Box<dyn Read + Send>, _) = match magic[..] {
            [0x1F, 0x8B, ..] => (Box::new(GzipMembers::new(BufReader::with_capacity(BUFFER_BYTES, raw))), false),
            [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(raw).map_err(failed)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG).map_err(failed)?;
                (Box::new(decoder), false)
            }
            [0xFD, b'7', b'z', b'X', b'Z', ..] => (Box::new(liblzma::read::XzDecoder::new_multi_decoder(raw)), false),
            // The first block's own mark follows, or that of the end.
            [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..] | [b'B', b'Z', b'h', _, 0x17, 0x72, 0x45, ..] => {
                (Box::new(bzip2::read::MultiBzDecoder::new(raw)), false)
            }
            _ if magic.len() < 4 && is_named_as_compressed(path) => {
                return Err(failed(io::ErrorKind::UnexpectedEof.into()));
            }
            // All of it has been read, so a folder of small files is spared a buffer and two reads for each.
            _ if magic.len() < HEAD_BYTES => {
                let reader = Box::new(Cursor::new(magic.clone()));
                return Ok(Self { reader, path: path.clone().into(), consumed, head: magic, are_as_stored: true });
            }
            _ => (Box::new(raw), true),
        };
        let (head, inner) = peek(inner, HEAD_BYTES).map_err(failed)?;
        let reader = Box::new(BufReader::with_capacity(BUFFER_BYTES, inner));
        Ok(Self { reader, path: path.clone().into(), consumed, head, are_as_stored })
    }

    /// Turns bytes of that encoding into UTF-8. A byte order mark overrules it.
    pub fn decoded(self, encoding: &'static Encoding) -> Result<Self> {
        let decoding =
            Decoding { source: self.reader, decoder: Some(encoding.new_decoder()), ready: Cursor::default() };
        let (head, inner) = peek(decoding, HEAD_BYTES).map_err(|error| unreadable(&self.path, error))?;
        let reader = Box::new(BufReader::with_capacity(BUFFER_BYTES, inner));
        Ok(Self { reader, head, are_as_stored: false, ..self })
    }

    pub fn with<T>(&mut self, read: impl FnOnce(&mut dyn BufRead) -> io::Result<T>) -> Result<T> {
        read(&mut self.reader).map_err(|error| unreadable(&self.path, error))
    }

    /// Returns what `read` appends to a buffer, and leaves it to be read again.
    pub fn look_ahead(
        &mut self,
        read: impl FnOnce(&mut dyn BufRead, &mut Vec<u8>) -> io::Result<usize>,
    ) -> Result<Vec<u8>> {
        let mut seen = Vec::new();
        self.with(|bytes| read(bytes, &mut seen))?;
        let rest = std::mem::replace(&mut self.reader, Box::new(io::empty()));
        self.reader = Box::new(Cursor::new(seen.clone()).chain(rest));
        Ok(seen)
    }

    /// The first `count` bytes, which stay to be read.
    pub fn start(&mut self, count: u64) -> Result<Vec<u8>> {
        self.look_ahead(|bytes, seen| bytes.take(count).read_to_end(seen))
    }

    /// The stored bytes read since the last call.
    pub fn progress(&self) -> u64 {
        self.consumed.swap(0, Ordering::Relaxed)
    }

    /// The error for an input that is refused as a whole.
    pub fn refusal(&self, reason: Reason, cause: impl Into<String>) -> Error {
        Error::input(reason, cause.into()).in_file(&*self.path)
    }
}

pub(super) fn is_named_as_compressed(path: &Location) -> bool {
    let name = path.name().to_lowercase();
    COMPRESSION_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| _ = self.1.fetch_add(count as u64, Ordering::Relaxed))
    }
}

/// Gives UTF-8. Where the source does not fit its encoding, it gives a byte that no UTF-8 has, so that the record is
/// refused in its place and no replacement character is trained.
struct Decoding {
    source: Box<dyn BufRead + Send>,
    /// None after the end.
    decoder: Option<Decoder>,
    ready: Cursor<Vec<u8>>,
}

impl Read for Decoding {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder
            && self.ready.fill_buf()?.is_empty()
        {
            let input = self.source.fill_buf()?;
            let is_last = input.is_empty();
            let mut text = vec![0; BUFFER_BYTES];
            let (outcome, read, written) = decoder.decode_to_utf8_without_replacement(input, &mut text, is_last);
            self.source.consume(read);
            text.truncate(written);
            match outcome {
                DecoderResult::Malformed(..) => text.push(0xFF),
                DecoderResult::InputEmpty if is_last => self.decoder = None,
                _ => {}
            }
            self.ready = Cursor::new(text);
        }
        self.ready.read(buffer)
    }
}

/// The first bytes, and a reader that still has them.
fn peek<R: Read>(mut reader: R, count: usize) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut head = Vec::with_capacity(count);
    reader.by_ref().take(count as u64).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

/// Explains why an input could not be read. Only here is zstd's lack of memory told from damage.
pub(super) fn unreadable(path: &Location, error: io::Error) -> Error {
    if is_zstd_out_of_memory(&error) {
        let message = "there is not enough memory for its zstd window. Compress it without --long";
        return Error::input(Reason::Unreadable, message).in_file(path);
    }
    tokpack_io::unreadable(path, error)
}

/// The zstd crate keeps only the name of an error's code, so this asks the library for the name of that code.
fn is_zstd_out_of_memory(error: &io::Error) -> bool {
    let code = zstd_safe::zstd_sys::ZSTD_ErrorCode::ZSTD_error_memory_allocation as usize;
    error.to_string() == zstd_safe::get_error_name(code.wrapping_neg())
}
