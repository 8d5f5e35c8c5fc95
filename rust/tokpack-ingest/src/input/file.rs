//! Opens input files, and picks the reader for what is inside.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use tokpack_io::{IoContext, Reason, RecordPosition, Result};

use super::array::ArrayStream;
use super::bytes::{BUFFER_BYTES, Bytes, is_named_as_compressed, unreadable};
use super::format::{Format, extension};
use super::lines::{LineRange, LineStream};
use super::random_access::RandomAccessFile;
use super::text_file::TextFile;
use super::{Block, FileOptions, FileStamp, Lease, Part, ReadOptions, Reader, SampleBy, columnar, sheets};

/// The most files in one block. On a network's disk, each takes a round trip.
const MAX_FILES: usize = 64;

/// The reader for input that is read from front to back.
pub(super) fn front_to_back(format: Format, bytes: Bytes, options: Arc<ReadOptions>) -> Result<Box<dyn Reader>> {
    Ok(match format {
        Format::Lines => Box::new(LineStream { bytes, options, ended: false, failure: None }),
        Format::Values(enclosure) => Box::new(ArrayStream::new(bytes, enclosure, options)?),
        Format::Text(unit) => Box::new(TextFile::new(bytes, unit, options)?),
        Format::Csv => sheets::open_csv(bytes, options)?,
        Format::Workbook => sheets::open_workbook(bytes, options)?,
        Format::ArrowStream => columnar::arrow_stream(bytes.reader, &bytes.path, bytes.consumed, options)?,
        Format::Parquet | Format::ArrowFile => {
            let message = "Parquet and Arrow files cannot be piped or compressed. Pass the plain file";
            return Err(bytes.refusal(Reason::Unsupported, message));
        }
    })
}

/// The part's whole file, and its size.
fn whole_file(part: &Part) -> Result<(RandomAccessFile, u64)> {
    let stamp = part.stamp.map_or_else(|| FileStamp::read(&part.path), Ok)?;
    Ok((RandomAccessFile::open(&part.path, stamp).map_err(|error| unreadable(&part.path, error))?, stamp.size))
}

fn format_of(part: &Part, options: &FileOptions) -> Result<(Format, Bytes)> {
    let (file, size) = whole_file(part)?;
    Format::of(Bytes::new(file.reader(0, size), &part.path)?, options)
}

pub fn is_plain_lines(part: &Part, options: &FileOptions) -> Result<bool> {
    format_of(part, options).map(|(format, bytes)| format == Format::Lines && bytes.are_as_stored)
}

/// Where record `number` of a part, counted from 1, is in its file.
pub fn position_of(part: &Part, number: u64, options: &FileOptions) -> Result<RecordPosition> {
    Ok(RecordPosition {
        path: part.path.as_ref().into(),
        noun: format_of(part, options)?.0.record_noun(),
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
    parts: Arc<[Part]>,
    options: Arc<ReadOptions>,
    index: usize,
    current: Option<Box<dyn Reader>>,
    /// Whether several threads are going to take its blocks.
    pub is_shared: bool,
    /// Whether a block may have several small files, each of which takes a call of [`Block::load_part`].
    pub gathers_files: bool,
}

impl FileReader {
    pub fn new(parts: Vec<Part>, options: Arc<ReadOptions>) -> Self {
        Self { parts: parts.into(), options, index: 0, current: None, is_shared: false, gathers_files: false }
    }

    /// Returns how many files the next block has, given that it begins with one that is one record.
    fn files_in_next_block(&self) -> usize {
        let mut room = self.options.block_bytes as u64;
        let fits = |part: &&Part| {
            // A bucket's files are better asked for side by side, and a compressed one may grow to any size.
            let is_plain = part.path.on_disk().is_some() && !is_named_as_compressed(&part.path);
            room = room.saturating_sub(part.end);
            self.gathers_files && is_plain && room > 0 && is_one_document(part, &self.options.files)
        };
        self.parts[self.index..].iter().take(MAX_FILES).take_while(fits).count().max(1)
    }

    fn open_part(&self, part: &Part) -> Result<Box<dyn Reader>> {
        let (file, size) = whole_file(part)?;
        let (format, bytes) = Format::of(Bytes::new(file.reader(0, size), &part.path)?, &self.options.files)?;
        let options = self.options.clone();
        match format {
            _ if !bytes.are_as_stored => front_to_back(format, bytes, options),
            Format::Lines => {
                Ok(Box::new(LineRange { file, path: bytes.path, size, range: part.start..part.end, options }))
            }
            Format::Parquet => columnar::parquet(file, &part.path, size, options, self.is_shared),
            Format::ArrowFile => columnar::arrow_file(file, &part.path, size, options),
            _ => front_to_back(format, bytes, options),
        }
    }
}

/// Whether a file is one record, whatever is in it.
fn is_one_document(part: &Part, options: &FileOptions) -> bool {
    match options.sample_by {
        Some(unit) => unit == SampleBy::Document,
        None => options.delimiter.is_none() && extension(&part.path) == "txt",
    }
}

/// Files that are one record each. They are opened when their block is loaded, so that many threads can do that at once.
#[derive(Clone)]
pub(super) struct UnopenedFiles {
    /// All parts of the unit.
    parts: Arc<[Part]>,
    /// How many of them the block has.
    pub count: usize,
    options: Arc<ReadOptions>,
}

impl UnopenedFiles {
    pub fn read_into(&self, part: usize, block: &mut Block, lease: &Lease) -> Result<()> {
        let (format, bytes) = format_of(&self.parts[part], &self.options.files)?;
        front_to_back(format, bytes, self.options.clone())?.next(block, lease).map(drop)
    }
}

impl Reader for FileReader {
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        while let Some(part) = self.parts.get(self.index) {
            block.part = self.index;
            if is_one_document(part, &self.options.files) {
                let count = self.files_in_next_block();
                if count > 1 {
                    lease.hold(self.parts[self.index..][..count].iter().map(|part| part.end as usize).sum())?;
                }
                block.unopened =
                    Some(UnopenedFiles { parts: self.parts.clone(), count, options: self.options.clone() });
                self.index += count;
                return Ok(true);
            }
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
