//! Streams the elements of a JSON array. It only finds where each ends; `json` checks them.

use std::sync::Arc;

use tokpack_io::{Error, Reason, RecordPosition, Result};

use super::block::EntryKind;
use super::file::Bytes;
use super::{Block, Lease, ReadOptions, Reader};

pub(super) struct ArrayStream {
    bytes: Bytes,
    options: Arc<ReadOptions>,
    splitter: Splitter,
    elements: u64,
    ended: bool,
}

impl ArrayStream {
    /// The first thing in `bytes` that is not white space must be `[`.
    pub fn new(mut bytes: Bytes, options: Arc<ReadOptions>) -> Result<Self> {
        bytes.with(|bytes| bytes.skip_until(b'['))?;
        Ok(Self { bytes, options, splitter: Splitter::default(), elements: 0, ended: false })
    }

    /// Moves the next element of the JSON array into `block`, as one record.
    fn read_element(&mut self, block: &mut Block, lease: &Lease) -> Result<()> {
        let start = block.buffer.len();
        let max = start.saturating_add(self.options.max_record_bytes).saturating_add(1);
        let closer = loop {
            let (used, closer) = self.bytes.with(|bytes| {
                let available = bytes.fill_buf()?;
                let end = self.splitter.find_end(available);
                let element = &available[..end.unwrap_or(available.len())];
                block.buffer.extend_from_slice(&element[..element.len().min(max - block.buffer.len())]);
                let used = element.len() + usize::from(end.is_some());
                let closer = end.map(|end| available[end]);
                bytes.consume(used);
                Ok((used, closer))
            })?;
            if closer.is_some() || block.buffer.len() == max && !self.options.skip_oversized {
                break closer;
            } else if used == 0 {
                return Err(self.fault("the JSON array is cut off. Fetch or write the file again"));
            }
            lease.hold(block.buffer.len())?;
        };
        self.ended = closer != Some(b',');
        let is_empty_array = self.ended && self.elements == 0 && block.buffer[start..].trim_ascii().is_empty();
        if !is_empty_array {
            block.end_entry(EntryKind::Json);
            self.elements += 1;
        }
        match closer {
            Some(b']') => self.expect_end(lease),
            Some(b'}') => Err(self.fault("the JSON array has a stray `}`. Fix the file")),
            _ => Ok(()),
        }
    }

    /// Reads on to the end, which is also what makes a decompressor check its checksum.
    fn expect_end(&mut self, lease: &Lease) -> Result<()> {
        loop {
            lease.hold(0)?;
            let (len, blank) = self.bytes.with(|bytes| {
                let available = bytes.fill_buf()?;
                let found = (available.len(), available.trim_ascii().is_empty());
                bytes.consume(found.0);
                Ok(found)
            })?;
            if !blank {
                return Err(self.fault("more follows the JSON array. Write one array, or one JSON object on each line"));
            } else if len == 0 {
                return Ok(());
            }
        }
    }

    fn fault(&self, fault: &str) -> Error {
        let position =
            RecordPosition { path: self.bytes.path().as_ref().into(), noun: "record", number: self.elements + 1 };
        Error::input(Reason::Damaged, fault).at_record(position)
    }
}

impl Reader for ArrayStream {
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        lease.hold(self.options.block_bytes)?;
        block.buffer.clear();
        while !self.ended && block.size() < self.options.block_bytes {
            self.read_element(block, lease)?;
        }
        block.input_bytes = self.bytes.progress();
        Ok(block.size() > 0)
    }
}

#[derive(Default)]
struct Splitter {
    depth: u64,
    in_string: bool,
    escaped: bool,
}

impl Splitter {
    /// The position of the comma or bracket that ends the current element, if it is in `bytes`.
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < bytes.len() {
            if self.escaped {
                self.escaped = false;
            } else if self.in_string {
                at += memchr::memchr2(b'"', b'\\', &bytes[at..])?;
                self.escaped = bytes[at] == b'\\';
                self.in_string = self.escaped;
            } else {
                match bytes[at] {
                    b'"' => self.in_string = true,
                    b'[' | b'{' => self.depth += 1,
                    b',' | b']' | b'}' if self.depth == 0 => return Some(at),
                    b']' | b'}' => self.depth -= 1,
                    _ => {}
                }
            }
            at += 1;
        }
        None
    }
}
