//! One shard's columns, as a Parquet file with a row for each document.

use std::borrow::Cow;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, BooleanArray, Float64Array, Int64Array, LargeStringArray, RecordBatch};
use arrow_schema::DataType;
use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{ChunkReader, Length};
use serde::{Deserialize, Serialize};
use tokpack_io::checksums::{self, BlockSums};
use tokpack_io::{Error, Location, Result, cancel, parallel};

use super::blob::Blob;
use super::manifest::SideFile;
use crate::columns::{ColumnType, Scalar, Table, Values};

pub(super) const GROUP_ROWS: usize = 8192;
/// One value is read by decoding its page, so these are small. An older file has one page for each row group.
const PAGE_ROWS: usize = 256;
/// Enough for a page's header.
const HEADER_BYTES: usize = 256;

/// What is known of a file of columns without reading it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnsReceipt {
    #[serde(flatten)]
    pub file: SideFile,
    /// The types of this file's own values.
    pub types: Vec<ColumnType>,
    /// The types that it holds them in, which are those of the whole store.
    pub stored_as: Vec<ColumnType>,
    /// The file with the checksums of its blocks, so that one column can be read alone. An older store has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksums: Option<SideFile>,
}

impl ColumnsReceipt {
    pub(super) fn is_consistent(&self) -> bool {
        self.checksums.as_ref().is_none_or(|sums| sums.size == checksums::size(self.file.size))
    }
}

/// The bytes of a file of columns, and of its checksums.
#[derive(Default)]
pub struct ColumnBytes {
    pub values: Vec<u8>,
    pub checksums: Vec<u8>,
}

/// Returns a table as the bytes of a file whose columns have the types `stored_as`.
pub fn write_columns(table: &Table, stored_as: &[ColumnType]) -> Result<(ColumnBytes, ColumnsReceipt)> {
    let batch = |rows: Range<usize>| {
        let columns = table.names.iter().zip(stored_as).enumerate().map(|(column, (name, &kind))| {
            (name, array_of(rows.clone().map(|row| table.get(row, column).as_in(kind)), kind), true)
        });
        RecordBatch::try_from_iter_with_nullable(columns)
    };
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_dictionary_enabled(false)
        .set_write_batch_size(PAGE_ROWS)
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_statistics_enabled(EnabledStatistics::None)
        // Without the library's version, so that the bytes depend on the values alone.
        .set_created_by("tokpack".into())
        .build();
    let write = || {
        let mut writer = ArrowWriter::try_new(Vec::new(), batch(0..0)?.schema(), Some(properties))?;
        for rows in parallel::ranges(table.rows(), GROUP_ROWS) {
            writer.write(&batch(rows)?)?;
            writer.flush()?;
        }
        writer.into_inner()
    };
    let bytes = write().map_err(|error| Error::argument(format!("the kept fields cannot be stored: {error}")))?;
    let bytes = ColumnBytes { checksums: BlockSums::of(&bytes), values: bytes };
    let receipt = ColumnsReceipt {
        file: SideFile::of(&bytes.values),
        types: table.types.clone(),
        stored_as: stored_as.into(),
        checksums: Some(SideFile::of(&bytes.checksums)),
    };
    Ok((bytes, receipt))
}

fn array_of<'a>(values: impl Iterator<Item = Scalar<'a>>, kind: ColumnType) -> ArrayRef {
    macro_rules! collected {
        ($array:ty, $variant:path) => {
            Arc::new(values.map(|value| if let $variant(own) = value { Some(own) } else { None }).collect::<$array>())
        };
    }
    match kind {
        ColumnType::Boolean => collected!(BooleanArray, Scalar::Boolean),
        ColumnType::Integer | ColumnType::LargeInteger => collected!(Int64Array, Scalar::Integer),
        ColumnType::Float => collected!(Float64Array, Scalar::Float),
        ColumnType::Text => collected!(LargeStringArray, Scalar::Text),
        ColumnType::Null => Arc::new(arrow_array::NullArray::new(values.count())),
    }
}

pub struct ColumnFile {
    blob: Arc<Blob>,
    pub(super) names: Arc<[String]>,
    pub(super) types: Vec<ColumnType>,
    rows: usize,
    footer: OnceLock<ArrowReaderMetadata>,
}

impl ColumnFile {
    pub fn new(blob: Blob, names: Arc<[String]>, types: Vec<ColumnType>, rows: u64) -> Self {
        Self { blob: blob.into(), names, types, rows: rows as usize, footer: OnceLock::new() }
    }

    pub(super) fn path(&self) -> &Location {
        self.blob.path()
    }

    /// The values of one column in some rows, which must rise. It reads no other column, and only those rows' pages.
    pub(super) fn read(&self, column: usize, rows: &[usize]) -> Result<Values> {
        let chunks = Chunks { blob: self.blob.clone(), at: 0, failure: Arc::default() };
        let failure = chunks.failure.clone();
        // The library can panic on a damaged file.
        let values = catch_unwind(AssertUnwindSafe(|| self.decode(chunks, column, rows)));
        match values {
            Ok(Ok(values)) if values.count() == rows.len() && values.iter().all(|value| self.is_of(column, value)) => {
                Ok(values)
            }
            Ok(Err(error)) => Err(failure.lock().take().unwrap_or_else(|| Error::damaged(self.blob.path(), error))),
            _ => Err(Error::damaged(self.blob.path(), "it does not have the values that the manifest describes")),
        }
    }

    fn is_of(&self, column: usize, value: Scalar) -> bool {
        self.types[column].joined(value.kind()) == Some(self.types[column])
    }

    fn decode(&self, chunks: Chunks, column: usize, rows: &[usize]) -> parquet::errors::Result<Values> {
        let footer = match self.footer.get() {
            Some(footer) => footer,
            None => {
                let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
                let footer = ArrowReaderMetadata::load(&chunks, options)?;
                self.footer.get_or_init(|| footer)
            }
        };
        // A selection counts only the rows of the groups that are read.
        let mut groups = Vec::new();
        let mut selected = Vec::new();
        for run in rows.chunk_by(|&one, &next| next == one + 1 && next % GROUP_ROWS > 0) {
            if groups.last() != Some(&(run[0] / GROUP_ROWS)) {
                groups.push(run[0] / GROUP_ROWS);
            }
            let start = (groups.len() - 1) * GROUP_ROWS + run[0] % GROUP_ROWS;
            selected.push(start..start + run.len());
        }
        let in_groups = groups.iter().map(|group| GROUP_ROWS.min(self.rows - group * GROUP_ROWS)).sum();
        let batches = ParquetRecordBatchReaderBuilder::new_with_metadata(chunks, footer.clone())
            .with_projection(ProjectionMask::roots(footer.parquet_schema(), [column]))
            .with_row_groups(groups)
            .with_row_selection(RowSelection::from_consecutive_ranges(selected.into_iter(), in_groups))
            .with_batch_size(GROUP_ROWS)
            .build()?;
        let mut values = Values::default();
        for batch in batches {
            let array = batch?.column(0).clone();
            for row in 0..array.len() {
                values.push(scalar_at(&*array, row).as_in(self.types[column]));
            }
        }
        Ok(values)
    }

    /// All values of one column.
    pub(super) fn read_all(&self, column: usize) -> Result<Values> {
        let mut values = Values::default();
        for rows in parallel::ranges(self.rows, GROUP_ROWS) {
            cancel::check()?;
            self.read(column, &Vec::from_iter(rows))?.iter().for_each(|value| values.push(value));
        }
        Ok(values)
    }

    /// All of the file's values.
    pub(super) fn table(&self) -> Result<Table> {
        let mut table = Table::new(&self.names);
        for group in parallel::ranges(self.rows, GROUP_ROWS).map(Vec::from_iter) {
            let columns = (0..self.names.len()).map(|column| self.read(column, &group)).collect::<Result<Vec<_>>>()?;
            let rows = (0..columns[0].count()).flat_map(|row| columns.iter().map(move |values| values.get(row)));
            table.extend(rows).map_err(|(_, fault)| Error::damaged(self.blob.path(), fault))?;
        }
        Ok(table)
    }
}

fn scalar_at(array: &dyn Array, row: usize) -> Scalar<'_> {
    match array.data_type() {
        _ if array.is_null(row) => Scalar::Null,
        DataType::Boolean => Scalar::Boolean(array.as_boolean().value(row)),
        DataType::Int64 => Scalar::Integer(array.as_primitive::<Int64Type>().value(row)),
        DataType::Float64 => Scalar::Float(array.as_primitive::<Float64Type>().value(row)),
        DataType::LargeUtf8 => Scalar::Text(array.as_string::<i64>().value(row)),
        _ => Scalar::Null,
    }
}

/// A blob, as the Parquet library reads one.
#[derive(Clone)]
struct Chunks {
    blob: Arc<Blob>,
    at: u64,
    /// The library keeps only the text of a failed read, which would then pass for damage to this file.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Chunks {
    fn read_range(&self, range: Range<u64>) -> io::Result<Cow<'_, [u8]>> {
        self.blob.read(range).map_err(|error| io::Error::other(self.failure.lock().insert(error).clone()))
    }
}

impl Length for Chunks {
    fn len(&self) -> u64 {
        self.blob.size()
    }
}

impl ChunkReader for Chunks {
    type T = BufReader<Self>;

    fn get_read(&self, at: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::with_capacity(HEADER_BYTES, Self { at, ..self.clone() }))
    }

    fn get_bytes(&self, at: u64, length: usize) -> parquet::errors::Result<Bytes> {
        Ok(self.read_range(at..at.saturating_add(length as u64))?.into_owned().into())
    }
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.blob.size().min(self.at.saturating_add(buffer.len() as u64));
        let bytes = self.read_range(self.at..end)?;
        let count = bytes.len();
        buffer[..count].copy_from_slice(&bytes);
        self.at = end;
        Ok(count)
    }
}
