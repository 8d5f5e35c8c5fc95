//! Reads a text file as one document, or as its lines or paragraphs. Line ends are as Python's `open` gives them.

use std::io::{self, BufRead};
use std::sync::Arc;

use tokpack_io::Result;

use super::block::{BYTE_ORDER_MARK, EntryKind};
use super::bytes::Bytes;
use super::{Block, Lease, ReadOptions, Reader, SampleBy};

pub(super) struct TextFile {
    bytes: Bytes,
    options: Arc<ReadOptions>,
    unit: SampleBy,
    /// Whether the last byte was a carriage return, so that a line feed belongs to it.
    is_after_return: bool,
    ended: bool,
}

impl TextFile {
    pub fn new(mut bytes: Bytes, unit: SampleBy, options: Arc<ReadOptions>) -> Result<Self> {
        if bytes.head.starts_with(BYTE_ORDER_MARK) {
            bytes.with(|bytes| bytes.read_exact(&mut [0; 3]))?;
        }
        Ok(Self { bytes, options, unit, is_after_return: false, ended: false })
    }

    /// Appends the next line without its end, up to a length of `max`. Returns whether the line is blank.
    fn read_line(&mut self, text: &mut Vec<u8>, max: usize, lease: &Lease) -> Result<bool> {
        let mut is_blank = true;
        loop {
            let mut read_some = |bytes: &mut dyn BufRead| -> io::Result<bool> {
                let available = bytes.fill_buf()?;
                self.ended = available.is_empty();
                let skipped = usize::from(self.is_after_return && available.first() == Some(&b'\n'));
                let rest = &available[skipped..];
                let end = memchr::memchr2(b'\n', b'\r', rest);
                let line = &rest[..end.unwrap_or(rest.len())];
                is_blank &= line.trim_ascii_start().is_empty();
                text.extend_from_slice(&line[..line.len().min(max.saturating_sub(text.len()))]);
                self.is_after_return = end.is_some_and(|end| rest[end] == b'\r');
                let used = skipped + line.len() + usize::from(end.is_some());
                bytes.consume(used);
                Ok(end.is_some() || self.ended)
            };
            if self.bytes.with(&mut read_some)? {
                return Ok(is_blank);
            }
            lease.hold(text.len())?;
            // Nothing that follows a record which stops the job is of use.
            if text.len() >= max && (!self.options.skip_oversized || self.unit == SampleBy::Document) {
                self.ended = true;
                return Ok(false);
            }
        }
    }

    /// Appends what is at hand, up to a length of `max` or a carriage return. Only that makes a line differ from its bytes.
    fn read_plain_lines(&mut self, text: &mut Vec<u8>, max: usize) -> Result<()> {
        if self.is_after_return {
            return Ok(());
        }
        self.bytes.with(|bytes| {
            let available = bytes.fill_buf()?;
            let plain = memchr::memchr(b'\r', available).unwrap_or(available.len()).min(max.saturating_sub(text.len()));
            text.extend_from_slice(&available[..plain]);
            bytes.consume(plain);
            Ok(())
        })
    }

    /// Adds the next record. Each further line of it becomes a blank one, so that records are numbered by their lines.
    fn read_record(&mut self, block: &mut Block, lease: &Lease) -> Result<()> {
        let start = block.buffer.len();
        let max = start.saturating_add(self.options.max_record_bytes).saturating_add(1);
        let is_blank = self.read_line(&mut block.buffer, max, lease)?;
        if is_blank && self.unit != SampleBy::Document {
            block.buffer.truncate(start);
            block.add_blank_lines(u64::from(!self.ended));
            return Ok(());
        }
        let mut further_lines = 0;
        while !self.ended && self.unit != SampleBy::Line {
            let end = block.buffer.len();
            block.buffer.extend((end < max).then_some(b'\n'));
            if self.unit == SampleBy::Document {
                self.read_plain_lines(&mut block.buffer, max)?;
                lease.hold(block.buffer.len())?;
            }
            let is_blank = self.read_line(&mut block.buffer, max, lease)?;
            if self.unit == SampleBy::Paragraph {
                further_lines += u64::from(!(is_blank && self.ended));
                if is_blank {
                    block.buffer.truncate(end);
                    break;
                }
            }
        }
        block.end_entry(EntryKind::Text);
        block.add_blank_lines(further_lines);
        Ok(())
    }
}

impl Reader for TextFile {
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        block.buffer.clear();
        while !self.ended && block.size() < self.options.block_bytes {
            self.read_record(block, lease)?;
        }
        lease.hold(block.size())?;
        block.input_bytes = self.bytes.progress();
        Ok(block.size() > 0)
    }
}
