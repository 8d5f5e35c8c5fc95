//! Opens input files: undoes compression, and picks the reader for what is inside.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokpack_encode::chat::Value;
use tokpack_encode::chat::values::entry;
use tokpack_io::{Error, IoContext, Location, Reason, RecordPosition, Result};
use zstd::zstd_safe;

use super::array::ArrayStream;
use super::block::{BYTE_ORDER_MARK, EntryKind};
use super::gzip::GzipMembers;
use super::lines::{LineRange, LineStream};
use super::random_access::RandomAccessFile;
use super::{Block, FileStamp, Lease, Part, ReadOptions, Reader, columnar, json};

const HEAD_BYTES: u64 = 4096;
/// How far to look for the end of a first line that begins with `[`.
const FIRST_LINE_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: usize = 128 << 10;
/// `zstd --long=31` writes windows of this size.
const ZSTD_WINDOW_LOG: u32 = 31;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Lines,
    Array,
    Text,
    Parquet,
    ArrowFile,
    ArrowStream,
}

/// The decompressed bytes of an input.
pub(super) struct Bytes {
    reader: Box<dyn BufRead + Send>,
    path: Arc<Location>,
    consumed: Arc<AtomicU64>,
    compressed: bool,
    format: Format,
}

impl Bytes {
    /// `path` names the input in messages, and its extension tells plain text from JSON.
    pub fn new(source: impl Read + Send + 'static, path: &Location) -> Result<Self> {
        let consumed = Arc::new(AtomicU64::new(0));
        let failed = |error| unreadable(path, error);
        let (magic, raw) = peek(Counted(source, consumed.clone())).map_err(failed)?;
        let (inner, compressed): (Box<dyn Read + Send>, _) = match magic[..] {
            [0x1F, 0x8B, ..] => (Box::new(GzipMembers::new(BufReader::with_capacity(BUFFER_BYTES, raw))), true),
            [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(raw).map_err(failed)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG).map_err(failed)?;
                (Box::new(decoder), true)
            }
            _ if magic.len() < 4 && extensions(path).0 => return Err(failed(io::ErrorKind::UnexpectedEof.into())),
            _ => (Box::new(raw), false),
        };
        let (head, inner) = peek(inner).map_err(failed)?;
        let refuse = |cause: String| Error::input(Reason::Unsupported, cause).in_file(path);
        let extension = extensions(path).1;
        let mut format = recognise(&head, &extension).map_err(|cause| refuse(cause.into()))?;
        if let Some(line) = loading_of_csv(path, &extension) {
            return Err(refuse(format!("CSV is read through the datasets package. Pass this as the input: {line}")));
        }
        let mut reader: Box<dyn BufRead + Send> = Box::new(BufReader::with_capacity(BUFFER_BYTES, inner));
        if format == Format::Array {
            let mut first_line = Vec::new();
            reader.by_ref().take(FIRST_LINE_BYTES).read_until(b'\n', &mut first_line).map_err(failed)?;
            if is_a_line_of_jsonl(&first_line, reader.fill_buf().map_err(failed)?, &extension) {
                format = Format::Lines;
            }
            reader = Box::new(Cursor::new(first_line).chain(reader));
        }
        Ok(Self { reader, path: path.clone().into(), consumed, compressed, format })
    }

    pub fn path(&self) -> &Location {
        &self.path
    }

    pub fn with<T>(&mut self, read: impl FnOnce(&mut dyn BufRead) -> io::Result<T>) -> Result<T> {
        read(&mut self.reader).map_err(|error| unreadable(&self.path, error))
    }

    /// The stored bytes read since the last call.
    pub fn progress(&self) -> u64 {
        self.consumed.swap(0, Ordering::Relaxed)
    }

    /// What a record's number counts.
    pub fn record_noun(&self) -> &'static str {
        match self.format {
            Format::Lines | Format::Text => "line",
            Format::Array => "record",
            Format::Parquet | Format::ArrowFile | Format::ArrowStream => "row",
        }
    }

    fn is_plain_lines(&self) -> bool {
        self.format == Format::Lines && !self.compressed
    }

    /// The reader for input that is read from front to back.
    pub fn into_reader(self, options: Arc<ReadOptions>) -> Result<Box<dyn Reader>> {
        Ok(match self.format {
            Format::Lines => Box::new(LineStream { bytes: self, options, ended: false, failure: None }),
            Format::Array => Box::new(ArrayStream::new(self, options)?),
            Format::Text => Box::new(TextFile { bytes: Some(self), options }),
            Format::ArrowStream => columnar::arrow_stream(self.reader, &self.path, self.consumed, options)?,
            Format::Parquet | Format::ArrowFile => {
                let message = "Parquet and Arrow files cannot be piped or compressed. Pass the plain file";
                return Err(Error::input(Reason::Unsupported, message).in_file(&*self.path));
            }
        })
    }
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| _ = self.1.fetch_add(count as u64, Ordering::Relaxed))
    }
}

/// The first bytes, and a reader that still has them.
fn peek<R: Read>(mut reader: R) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut head = Vec::with_capacity(HEAD_BYTES as usize);
    reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

/// Whether the name ends in a compression's extension, and the extension before that.
fn extensions(path: &Location) -> (bool, String) {
    let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let inner = [".gz", ".zst", ".zstd"].iter().find_map(|ending| name.strip_suffix(ending));
    (inner.is_some(), inner.unwrap_or(&name).rsplit_once('.').map_or("", |(_, extension)| extension).into())
}

fn recognise(head: &[u8], extension: &str) -> std::result::Result<Format, &'static str> {
    Ok(match head {
        _ if head.starts_with(b"version https://git-lfs") => {
            return Err("this is a Git LFS pointer, not the data. Run `git lfs pull`");
        }
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [0, 0, 0xFE, 0xFF, ..] | [b'{' | b'[', 0, ..] | [0, b'{' | b'[', ..] => {
            return Err("this file is UTF-16 or UTF-32. Save it as UTF-8");
        }
        [0xFD, b'7', b'z', b'X', b'Z', ..] | [b'P', b'K', 3, 4, ..] | [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..] => {
            return Err("this is an xz, bzip2 or zip file. Unpack it, or compress it with gzip or zstd");
        }
        _ if extension == "txt" => Format::Text,
        _ if head.starts_with(b"PAR1") || extension == "parquet" => Format::Parquet,
        _ if head.starts_with(b"ARROW1") => Format::ArrowFile,
        _ if head.starts_with(&[0xFF; 4]) || extension == "arrow" => Format::ArrowStream,
        _ if head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start().starts_with(b"[") => Format::Array,
        _ => Format::Lines,
    })
}

/// The Python that loads a CSV or TSV file, if the extension says that it is one.
fn loading_of_csv(path: &Location, extension: &str) -> Option<String> {
    let separator = match extension {
        "csv" => "",
        "tsv" => r#", sep="\t""#,
        _ => return None,
    };
    let file = serde_json::json!(path.to_string());
    Some(format!(r#"datasets.load_dataset("csv", data_files={file}{separator}, keep_default_na=False, split="train")"#))
}

/// Whether a first line that begins with `[` is one chat, as a bare list of messages, and not the file's one array.
fn is_a_line_of_jsonl(line: &[u8], after: &[u8], extension: &str) -> bool {
    let Some(line) = str::from_utf8(line).ok().filter(|line| json::is_list_of_objects(line)) else { return false };
    let is_a_message = |first: Value| ["role", "from"].iter().any(|key| entry(&first, key).is_some());
    let may_be_lines = !after.trim_ascii().is_empty() || matches!(extension, "jsonl" | "ndjson");
    let first_item = || json::read_value(line).ok()?.get_item_by_index(0).ok();
    may_be_lines && line.trim_ascii_end().ends_with(']') && first_item().is_some_and(is_a_message)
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

/// The part's whole file, and its size.
fn whole_file(part: &Part) -> Result<(RandomAccessFile, u64)> {
    let stamp = part.stamp.map_or_else(|| FileStamp::read(&part.path), Ok)?;
    Ok((RandomAccessFile::open(&part.path, stamp).map_err(|error| unreadable(&part.path, error))?, stamp.size))
}

fn open(part: &Part) -> Result<(RandomAccessFile, u64, Bytes)> {
    let (source, size) = whole_file(part)?;
    let bytes = Bytes::new(source.reader(0, size), &part.path)?;
    Ok((source, size, bytes))
}

pub fn is_plain_lines(part: &Part) -> Result<bool> {
    Ok(open(part)?.2.is_plain_lines())
}

/// Where record `number` of a part, counted from 1, is in its file.
pub fn position_of(part: &Part, number: u64) -> Result<RecordPosition> {
    let (_, _, bytes) = open(part)?;
    Ok(RecordPosition {
        path: part.path.as_ref().into(),
        noun: bytes.record_noun(),
        number: lines_before(part)? + number,
    })
}

/// How many lines of its file start before a part.
pub fn lines_before(part: &Part) -> Result<u64> {
    let Some(last) = part.start.checked_sub(1) else { return Ok(0) };
    let mut head = BufReader::with_capacity(BUFFER_BYTES, whole_file(part)?.0.reader(0, last).take(last));
    let mut lines = 1;
    while let chunk @ [_, ..] = head.fill_buf().io_context("read", &part.path)? {
        lines += memchr::memchr_iter(b'\n', chunk).count() as u64;
        let len = chunk.len();
        head.consume(len);
    }
    Ok(lines)
}

/// Reads the parts of a unit one after another, with one file open at a time.
pub struct FileReader {
    parts: Vec<Part>,
    options: Arc<ReadOptions>,
    index: usize,
    current: Option<Box<dyn Reader>>,
    /// Whether several threads are going to take its blocks.
    pub is_shared: bool,
}

impl FileReader {
    pub fn new(parts: Vec<Part>, options: Arc<ReadOptions>) -> Self {
        Self { parts, options, index: 0, current: None, is_shared: false }
    }

    fn open_part(&self, part: &Part) -> Result<Box<dyn Reader>> {
        let (file, size, bytes) = open(part)?;
        let options = self.options.clone();
        match bytes.format {
            _ if bytes.is_plain_lines() => {
                Ok(Box::new(LineRange { file, path: bytes.path, size, range: part.start..part.end, options }))
            }
            Format::Parquet if !bytes.compressed => columnar::parquet(file, &part.path, size, options, self.is_shared),
            Format::ArrowFile if !bytes.compressed => columnar::arrow_file(file, &part.path, size, options),
            _ => bytes.into_reader(options),
        }
    }
}

impl Reader for FileReader {
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        while let Some(part) = self.parts.get(self.index) {
            block.part = self.index;
            let mut reader = self.current.take().map_or_else(|| self.open_part(part), Ok)?;
            if reader.next(block, lease)? {
                self.current = Some(reader);
                return Ok(true);
            }
            self.index += 1;
        }
        Ok(false)
    }
}

/// A text file is one document, with its line ends as Python's `open` gives them.
struct TextFile {
    bytes: Option<Bytes>,
    options: Arc<ReadOptions>,
}

impl Reader for TextFile {
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        let Some(mut bytes) = self.bytes.take() else { return Ok(false) };
        let text = &mut block.buffer;
        let step = super::BLOCK_BYTES as u64;
        text.clear();
        while text.len() <= self.options.max_record_bytes && bytes.with(|bytes| bytes.take(step).read_to_end(text))? > 0
        {
            lease.hold(text.len())?;
        }
        if text.len() <= self.options.max_record_bytes {
            text.drain(..if text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 });
            if text.contains(&b'\r') {
                let mut previous = 0;
                text.retain_mut(|byte| {
                    let second_of_pair = (std::mem::replace(&mut previous, *byte), *byte) == (b'\r', b'\n');
                    *byte = if *byte == b'\r' { b'\n' } else { *byte };
                    !second_of_pair
                });
            }
        }
        block.end_entry(EntryKind::Text);
        block.input_bytes = bytes.progress();
        Ok(true)
    }
}
