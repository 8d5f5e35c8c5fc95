//! A file or a remote object, read at any offset.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tokpack_io::Location;
use tokpack_io::remote::{ObjectReader, SPARE_BYTES};

use super::FileStamp;

const LARGEST_REQUEST: u64 = 4 << 20;

#[derive(Clone)]
pub(super) enum RandomAccessFile {
    File(Arc<File>),
    Remote(Arc<ObjectReader>),
}

impl RandomAccessFile {
    pub fn open(path: &Location, stamp: FileStamp) -> io::Result<Self> {
        Ok(match path {
            Location::Disk(path) => Self::File(File::open(path)?.into()),
            Location::Remote(url) => Self::Remote(ObjectReader::new(url, stamp.size, stamp.ctime_ns).into()),
        })
    }

    pub fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::File(file) => file.read_exact_at(out, offset),
            Self::Remote(object) => object.read_exact_at(out, offset),
        }
    }

    pub fn reader(&self, position: u64, size: u64) -> SequentialReader {
        SequentialReader { file: self.clone(), position, size, ahead: VecDeque::new(), request: 0 }
    }
}

/// Reads on from a position. The requests for a remote object grow as long as it is read in order.
pub(super) struct SequentialReader {
    file: RandomAccessFile,
    position: u64,
    size: u64,
    ahead: VecDeque<u8>,
    request: u64,
}

impl Read for SequentialReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = match &self.file {
            RandomAccessFile::File(file) => file.read_at(out, self.position)?,
            RandomAccessFile::Remote(object) => {
                if self.ahead.is_empty() {
                    self.request = (4 * self.request).clamp(SPARE_BYTES, LARGEST_REQUEST);
                    if self.request == LARGEST_REQUEST {
                        let starts = (self.position..self.size).step_by(self.request as usize).skip(1);
                        object.expect(starts.map(|start| start..self.size.min(start + self.request)));
                    }
                    let mut bytes = Vec::from(std::mem::take(&mut self.ahead));
                    bytes.resize(self.size.saturating_sub(self.position).min(self.request) as usize, 0);
                    object.read_exact_at(&mut bytes, self.position.min(self.size))?;
                    self.ahead = bytes.into();
                }
                self.ahead.read(out)?
            }
        };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for SequentialReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        let position = position.ok_or(io::ErrorKind::InvalidInput)?;
        // Arrow seeks before each batch, mostly to where it already is.
        match position.checked_sub(self.position).filter(|&skipped| skipped <= self.ahead.len() as u64) {
            Some(skipped) => drop(self.ahead.drain(..skipped as usize)),
            None => *self = self.file.reader(position, self.size),
        }
        self.position = position;
        Ok(position)
    }
}
