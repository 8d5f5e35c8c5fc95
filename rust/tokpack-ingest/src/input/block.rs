//! A run of consecutive records in one buffer, which a thread reuses from block to block.

use std::ops::Range;

use tokpack_io::Result;

use super::decode_ahead::DecodeAhead;
use super::file::UnopenedFiles;
use super::lines::LineRange;
use super::{BLOCK_BYTES, Lease};

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One line of a file, element of an array or row of a table.
#[derive(Clone, Copy)]
pub enum Record<'a> {
    /// A line of JSONL, which may be blank.
    Line(&'a [u8]),
    Json(&'a [u8]),
    Text(&'a [u8]),
    Null,
    /// A row that does not fit its table's header, with the cause.
    BadRow(&'a [u8]),
}

impl<'a> Record<'a> {
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Line(bytes) | Self::Json(bytes) | Self::Text(bytes) | Self::BadRow(bytes) => bytes,
            // No text has these bytes, so a null does not hash like an empty text.
            Self::Null => b"\xFF",
        }
    }

    pub fn is_blank(self) -> bool {
        matches!(self, Self::Line(line) if line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii_start().is_empty())
    }
}

#[derive(Clone, Copy)]
pub(super) enum EntryKind {
    Json,
    Text,
    Null,
    BadRow,
    Blank,
}

#[derive(Clone, Default)]
pub struct Block {
    /// Which part of its unit the block is from, or the first if it has several.
    pub part: usize,
    /// How many bytes of the input, as stored, the block stands for.
    pub input_bytes: u64,
    /// Where its first line starts, if it is from a plain file.
    pub first_byte: Option<u64>,
    /// Keeps its length when the block is cleared, so that reading into it needs no zeroing.
    pub(super) buffer: Vec<u8>,
    /// The part of the buffer that is JSONL. A block has either this or `entries`.
    pub(super) lines: Range<usize>,
    entries: Vec<(EntryKind, Range<usize>)>,
    entries_taken: usize,
    pub(super) unread: Option<LineRange>,
    pub(super) unopened: Option<UnopenedFiles>,
    /// The table that the block is from, if whoever loads the block should decode ahead in it.
    pub(super) table: Option<DecodeAhead>,
}

impl Block {
    pub fn clear(&mut self) {
        if self.buffer.capacity() > 8 * BLOCK_BYTES {
            self.buffer = Vec::new();
        }
        self.part = 0;
        self.input_bytes = 0;
        self.lines = 0..0;
        self.unread = None;
        self.unopened = None;
        self.table = None;
        self.first_byte = None;
        self.entries_taken = 0;
        self.entries.clear();
    }

    /// The parts that it is from. Only a reader that gathers files gives a block of several.
    pub fn parts(&self) -> Range<usize> {
        self.part..self.part + self.unopened.as_ref().map_or(1, |files| files.count)
    }

    /// Does the reading that the reader left to be done.
    pub fn load(&mut self, lease: &Lease) -> Result<()> {
        self.load_part(self.part, lease)
    }

    /// Makes the block's records those of one of its parts.
    pub fn load_part(&mut self, part: usize, lease: &Lease) -> Result<()> {
        if let Some(table) = self.table.take() {
            table.fill();
        }
        if let Some(files) = self.unopened.take() {
            self.entries.clear();
            let read = files.read_into(part, self, lease);
            self.unopened = Some(files);
            return read;
        }
        self.unread.take().map_or(Ok(()), |range| range.read_into(self, lease))
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let mut rest = &self.buffer[self.lines.clone()];
        let lines = std::iter::from_fn(move || {
            let end = memchr::memchr(b'\n', rest).or((!rest.is_empty()).then_some(rest.len()))?;
            let line = &rest[..end];
            rest = rest.get(end + 1..).unwrap_or_default();
            Some(Record::Line(line))
        });
        lines.chain(self.entries[self.entries_taken..].iter().map(|(kind, range)| self.entry(*kind, range.clone())))
    }

    /// Removes the first record.
    pub fn take_record(&mut self) -> Option<Record<'_>> {
        if let Some((kind, range)) = self.entries.get(self.entries_taken).cloned() {
            self.entries_taken += 1;
            return Some(self.entry(kind, range));
        }
        let line = self.lines.start..self.lines.start + self.records().next()?.bytes().len();
        self.lines.start = self.lines.end.min(line.end + 1);
        Some(Record::Line(&self.buffer[line]))
    }

    fn entry(&self, kind: EntryKind, range: Range<usize>) -> Record<'_> {
        match kind {
            EntryKind::Json => Record::Json(&self.buffer[range]),
            EntryKind::Text => Record::Text(&self.buffer[range]),
            EntryKind::Null => Record::Null,
            EntryKind::BadRow => Record::BadRow(&self.buffer[range]),
            EntryKind::Blank => Record::Line(&[]),
        }
    }

    /// The bytes of all records.
    pub fn size(&self) -> usize {
        self.lines.len() + self.entries_end() + self.entries.len()
    }

    pub(super) fn entries_end(&self) -> usize {
        self.entries.last().map_or(0, |(_, range)| range.end)
    }

    /// Adds a record whose bytes are those of the buffer from the last record's end to its own.
    pub(super) fn end_entry(&mut self, kind: EntryKind) {
        self.entries.push((kind, self.entries_end()..self.buffer.len()));
    }

    pub(super) fn push_entry(&mut self, kind: EntryKind, bytes: &[u8]) {
        self.buffer.truncate(self.entries_end());
        self.buffer.extend_from_slice(bytes);
        self.end_entry(kind);
    }

    /// Adds lines that hold no record, so that the next record has the number of its place in the file.
    pub(super) fn add_blank_lines(&mut self, count: u64) {
        (0..count).for_each(|_| self.push_entry(EntryKind::Blank, &[]));
    }

    /// That stretch of the buffer, which grows to hold it.
    pub(super) fn space(&mut self, range: Range<usize>) -> &mut [u8] {
        if self.buffer.len() < range.end {
            self.buffer.resize(range.end, 0);
        }
        &mut self.buffer[range]
    }
}
