//! Reads the rows of a CSV or TSV file, and finds its delimiter.

use std::io::{self, BufRead};
use std::sync::Arc;

use csv_core::{ReadFieldResult, ReaderBuilder};
use tokpack_io::{Error, Reason, RecordPosition, Result};

use super::{Cells, HEADER_ROWS, Rows, Table, header_among};
use crate::input::block::BYTE_ORDER_MARK;
use crate::input::bytes::Bytes;
use crate::input::format::extension;
use crate::input::{FileOptions, ReadOptions, Reader};

const DELIMITERS: [u8; 4] = [b',', b'\t', b';', b'|'];
/// No UTF-8 has this byte. It stands for the delimiter of a table with one column, whose commas nobody quotes.
const NO_DELIMITER: u8 = 0xFE;
/// The header lies within these first bytes.
const START_BYTES: u64 = 64 << 10;
const STEP_BYTES: usize = 512;

pub(in crate::input) fn open(mut bytes: Bytes, options: Arc<ReadOptions>) -> Result<Box<dyn Reader>> {
    let start = bytes.start(START_BYTES)?;
    let usual = if extension(&bytes.path) == "tsv" { b'\t' } else { b',' };
    let (mut delimiter, mut header) = match options.files.delimiter {
        Some(given) => best_header(&start, &[given as u8], &options.files),
        None => best_header(&start, &[&[usual][..], &DELIMITERS].concat(), &options.files),
    };
    if header.ends.len() == 1 && options.files.delimiter.is_none() {
        delimiter = NO_DELIMITER;
    }
    let skips_spaces = header.ends.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(b" "));
    let parser = |max_row_bytes| Parser { skips_spaces, ..Parser::new(delimiter, max_row_bytes) };
    if skips_spaces {
        header = header_among(&first_rows(&start, parser(usize::MAX)), &options.files).cloned().unwrap_or_default();
    }
    let parser = parser(options.max_record_bytes);
    Table::open(Box::new(parser), bytes, header, options)
}

/// The delimiter, if these first bytes of a text file are a header with known names, and rows that fit it.
pub(in crate::input) fn delimiter_of_a_table(start: &[u8], options: &FileOptions) -> Option<char> {
    // Building a parser takes longer than tokenizing a page, and most text has no known name in its first line.
    let is_blank = |byte: &u8| byte.is_ascii_whitespace() || DELIMITERS.contains(byte);
    let mut lines = without_byte_order_mark(start).split(|byte| matches!(byte, b'\r' | b'\n'));
    let first_line = lines.find(|line| !line.iter().all(is_blank))?;
    let mut cells = first_line.split(|byte| DELIMITERS.contains(byte) || *byte == b'"');
    let has_several_cells = first_line.iter().any(|byte| DELIMITERS.contains(byte) || *byte == b'"');
    if !has_several_cells || !cells.any(|cell| str::from_utf8(cell).is_ok_and(|name| options.knows(name))) {
        return None;
    }
    let is_a_table = |&delimiter: &u8| match &first_rows(start, Parser::new(delimiter, usize::MAX))[..] {
        [header, first, ..] => {
            // Prose has such a word between commas too.
            let names_needed = if delimiter == b'\t' { 1 } else { 2 };
            header.known_names(options) >= names_needed && header.filled() > 1 && header.ends.len() == first.ends.len()
        }
        _ => false,
    };
    DELIMITERS.into_iter().find(is_a_table).map(char::from)
}

/// Returns the delimiter that gives the header most known names, or else most cells, and that header.
fn best_header(start: &[u8], delimiters: &[u8], options: &FileOptions) -> (u8, Cells) {
    let header = |delimiter| {
        header_among(&first_rows(start, Parser::new(delimiter, usize::MAX)), options).cloned().unwrap_or_default()
    };
    let headers = delimiters.iter().rev().map(|&delimiter| (delimiter, header(delimiter)));
    headers.max_by_key(|(_, header)| (header.known_names(options), header.filled())).unwrap_or_default()
}

/// The first rows that are not empty, as far as they can be read.
fn first_rows(mut start: &[u8], mut parser: Parser) -> Vec<Cells> {
    let next = || {
        let mut row = Cells::default();
        matches!(parser.read_row(&mut start, &mut row), Ok(Ok(true))).then_some(row)
    };
    std::iter::from_fn(next).filter(|row| row.filled() > 0).take(HEADER_ROWS).collect()
}

pub(super) fn without_byte_order_mark(cell: &[u8]) -> &[u8] {
    cell.strip_prefix(BYTE_ORDER_MARK).unwrap_or(cell)
}

/// Why the rest of a file cannot be cut into rows.
enum Fault {
    OpenQuote,
    TooLarge,
}

/// The library guesses at a cell whose quotes do not close, and passes over empty lines. So this keeps each cell's
/// bytes as the file has them, to check the one and count the other.
struct Parser {
    library: csv_core::Reader,
    delimiter: u8,
    max_row_bytes: usize,
    /// Whether a space follows each delimiter, and is no part of the cell.
    skips_spaces: bool,
    raw: Vec<u8>,
    rows: u64,
    is_after_return: bool,
}

impl Parser {
    fn new(delimiter: u8, max_row_bytes: usize) -> Self {
        let library = ReaderBuilder::new().delimiter(delimiter).build();
        Self {
            library,
            delimiter,
            max_row_bytes,
            skips_spaces: false,
            raw: Vec::new(),
            rows: 0,
            is_after_return: false,
        }
    }

    fn read_row(&mut self, input: &mut dyn BufRead, row: &mut Cells) -> io::Result<std::result::Result<bool, Fault>> {
        row.begin(self.rows + 1);
        loop {
            if self.skips_spaces && !row.ends.is_empty() && input.fill_buf()?.starts_with(b" ") {
                input.consume(1);
            }
            let start = row.bytes.len();
            let outcome = self.read_cell(input, &mut row.bytes)?;
            let mut raw = &self.raw[..];
            if row.ends.is_empty() {
                raw = without_byte_order_mark(raw);
                while let [end @ (b'\r' | b'\n'), rest @ ..] = raw {
                    row.number += u64::from(!(self.is_after_return && *end == b'\n'));
                    self.is_after_return = *end == b'\r';
                    raw = rest;
                }
            }
            let is_last = match outcome {
                ReadFieldResult::Field { record_end } => record_end,
                ReadFieldResult::End => return Ok(Ok(false)),
                _ => return Ok(Err(Fault::TooLarge)),
            };
            self.is_after_return = raw.ends_with(b"\r");
            if raw.starts_with(b"\"") && !self.settle_quotes(raw, &mut row.bytes, start) {
                return Ok(Err(Fault::OpenQuote));
            }
            row.end_cell();
            if is_last {
                self.rows = row.number;
                return Ok(Ok(true));
            }
        }
    }

    /// Appends a cell to `text`. It stops early if the row grows too large.
    fn read_cell(&mut self, input: &mut dyn BufRead, text: &mut Vec<u8>) -> io::Result<ReadFieldResult> {
        self.raw.clear();
        self.read_within_quotes(input, text)?;
        loop {
            let available = input.fill_buf()?;
            let length = text.len();
            text.resize(length + STEP_BYTES, 0);
            let (outcome, read, written) = self.library.read_field(available, &mut text[length..]);
            text.truncate(length + written);
            self.raw.extend_from_slice(&available[..read]);
            input.consume(read);
            if matches!(outcome, ReadFieldResult::Field { .. } | ReadFieldResult::End) || length > self.max_row_bytes {
                return Ok(outcome);
            }
        }
    }

    /// If a cell begins with a quote, reads what is at hand of it up to its closing one. The library goes byte by byte,
    /// and neither plain bytes nor a doubled quote change its state there.
    fn read_within_quotes(&mut self, input: &mut dyn BufRead, text: &mut Vec<u8>) -> io::Result<()> {
        let available = input.fill_buf()?;
        let Some(mut rest) = available.strip_prefix(b"\"") else { return Ok(()) };
        self.library.read_field(b"\"", &mut [0]);
        while let Some(quote) = memchr::memchr(b'"', rest) {
            let is_doubled = rest.get(quote + 1) == Some(&b'"');
            if !is_doubled {
                text.extend_from_slice(rest.split_off(..quote).unwrap_or_default());
                break;
            }
            text.extend_from_slice(&rest[..=quote]);
            rest = &rest[quote + 2..];
        }
        let read = available.len() - rest.len();
        self.raw.extend_from_slice(&available[..read]);
        input.consume(read);
        Ok(())
    }

    /// Corrects the cell at the end of `text`, whose `raw` bytes begin with a quote. Returns false if that is not closed.
    fn settle_quotes(&self, raw: &[u8], text: &mut Vec<u8>, start: usize) -> bool {
        let ends_a_cell = |byte: &u8| [self.delimiter, b'\r', b'\n'].contains(byte);
        let raw = raw.split_last().filter(|(last, _)| ends_a_cell(last)).map_or(raw, |(_, rest)| rest);
        let quotes = memchr::memchr_iter(b'"', &text[start..]).count();
        if raw.ends_with(b"\"") && raw.len() == text.len() - start + quotes + 2 {
            // A line break that was typed is saved as the file's line end.
            if text[start..].contains(&b'\r') {
                let cell = text.split_off(start);
                let lines = cell.split(|&byte| byte == b'\r').map(|line| line.strip_prefix(b"\n").unwrap_or(line));
                text.extend(cell.starts_with(b"\n").then_some(b'\n'));
                text.extend(lines.collect::<Vec<_>>().join(&b'\n'));
            }
            return true;
        }
        // Many TSV files quote nothing, so that a cell may begin with a quotation.
        text.truncate(start);
        text.extend_from_slice(raw);
        !raw.iter().any(ends_a_cell) && raw[1..].contains(&b'"')
    }
}

impl Rows for Parser {
    fn has_tabs(&self) -> bool {
        self.delimiter == b'\t'
    }

    fn read(&mut self, row: &mut Cells, bytes: &mut Bytes) -> Result<bool> {
        bytes.with(|input| self.read_row(input, row))?.map_err(|fault| {
            let cause = match fault {
                Fault::OpenQuote => {
                    "a cell begins with a quote that does not close at its end, or the file is cut off. \
                                     Put that cell in quotes, and double each quote within it"
                        .into()
                }
                Fault::TooLarge => {
                    format!("the row is over {} bytes. Close its quotes, or raise max_record_bytes", self.max_row_bytes)
                }
            };
            let position =
                RecordPosition { path: bytes.path.as_ref().as_ref().into(), noun: "row", number: row.number };
            Error::input(Reason::Damaged, cause).at_record(position)
        })
    }
}
