//! A file or a remote object, as the Parquet library reads one.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use parquet::errors::Result;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, Length};
use tokpack_io::remote::ChunkedObject;

use super::random_access::RandomAccessFile;

#[derive(Clone)]
pub(super) struct ParquetFile(Arc<Shared>);

struct Shared {
    file: RandomAccessFile,
    size: u64,
    /// For an object, once it is known which of its columns are read.
    chunks: OnceLock<ChunkedObject>,
    /// The library keeps only the text of a failed read, which would then pass for damage.
    failure: Mutex<Option<io::Error>>,
}

impl ParquetFile {
    pub fn new(file: RandomAccessFile, size: u64) -> Self {
        Self(Shared { file, size, chunks: OnceLock::new(), failure: Mutex::default() }.into())
    }

    /// Says which columns are going to be read, so that an object's can be fetched ahead.
    pub fn expect_columns(&self, metadata: &ParquetMetaData, leaves: &[usize]) {
        let RandomAccessFile::Remote(object) = &self.0.file else { return };
        let chunks =
            metadata.row_groups().iter().flat_map(|group| leaves.iter().filter_map(|&leaf| group.columns().get(leaf)));
        let within_file = |offset: i64| (offset.max(0) as u64).min(self.0.size);
        let ranges: Vec<Range<u64>> = chunks
            .map(|chunk| {
                let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
                within_file(start)..within_file(start.saturating_add(chunk.compressed_size()))
            })
            .collect();
        self.0.chunks.get_or_init(|| ChunkedObject::new(object.clone(), ranges, leaves.len()));
    }

    /// Why a read has failed, if one has for another reason than the file's end.
    pub fn take_failure(&self) -> Option<io::Error> {
        self.0.failure.lock().take()
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let Shared { file, size, chunks, failure } = &*self.0;
        let count = size.saturating_sub(offset).min(out.len() as u64) as usize;
        let out = &mut out[..count];
        let read = match chunks.get() {
            Some(chunks) => chunks.read_at(out, offset),
            None => file.read_exact_at(out, offset).map(|()| count),
        };
        read.map_err(|error| {
            let kind = error.kind();
            *failure.lock() = Some(error);
            kind.into()
        })
    }
}

impl Length for ParquetFile {
    fn len(&self) -> u64 {
        self.0.size
    }
}

impl ChunkReader for ParquetFile {
    type T = BufReader<ParquetCursor>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        Ok(BufReader::new(ParquetCursor { file: self.clone(), position: start }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<bytes::Bytes> {
        if start.saturating_add(length as u64) > self.0.size {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        ParquetCursor { file: self.clone(), position: start }.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

/// Reads on from a position.
pub(super) struct ParquetCursor {
    file: ParquetFile,
    position: u64,
}

impl Read for ParquetCursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(out, self.position).inspect(|&count| self.position += count as u64)
    }
}
