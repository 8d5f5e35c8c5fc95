//! Records from Parquet and Arrow. A text column is taken as it is; anything else becomes JSON.

use std::io::ErrorKind::{ConnectionAborted, StaleNetworkFileHandle};
use std::io::{BufRead, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, LargeBinaryArray, RecordBatch, StructArray};
use arrow_json::writer::{EncoderOptions, make_encoder};
use arrow_schema::{ArrowError, DataType, Field};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::arrow_values::holds_text;
use super::block::Kind;
use super::file::unreadable;
use super::parquet_file::ParquetFile;
use super::random_access::RandomAccessFile;
use super::{Block, Lease, ReadOptions, Reader};
use crate::storage::Location;
use crate::{Error, Reason, Result};

const MAX_BATCH_ROWS: u64 = 1024;

type Batches = Box<dyn Iterator<Item = std::result::Result<RecordBatch, ArrowError>> + Send>;

pub(super) fn parquet(
    file: RandomAccessFile,
    path: &Location,
    size: u64,
    options: Arc<ReadOptions>,
) -> Result<Box<dyn Reader>> {
    let file = ParquetFile::new(file, size);
    let open = || ParquetRecordBatchReaderBuilder::try_new(file.clone());
    let builder = guarded(path, || open().map_err(|error| with_cause(&file, error.into())))?;
    let columns = builder.parquet_schema().columns();
    let wanted: Vec<usize> =
        (0..columns.len()).filter(|&leaf| is_wanted(&columns[leaf].path().string(), &options)).collect();
    let bytes_per_row = builder.metadata().row_groups().iter().map(|group| {
        let bytes = wanted
            .iter()
            .filter_map(|&leaf| group.columns().get(leaf))
            .map(|column| column.unencoded_byte_array_data_bytes().unwrap_or(0).max(column.uncompressed_size()));
        (bytes.fold(0, i64::saturating_add) / group.num_rows().max(1)).max(1) as u64
    });
    let batch_rows = (options.block_bytes as u64 / bytes_per_row.max().unwrap_or(1)).clamp(1, MAX_BATCH_ROWS);
    // Without the field, all columns are read, so that the error can list them.
    let has_field = columns.iter().any(|column| is_among(&column.path().string(), &options.fields));
    let leaves = if has_field { wanted } else { (0..columns.len()).collect() };
    file.expect_columns(builder.metadata(), &leaves);
    let projection = ProjectionMask::leaves(builder.parquet_schema(), leaves);
    let rows = builder.metadata().file_metadata().num_rows().max(1) as u64;
    let builder = builder.with_projection(projection).with_batch_size(batch_rows as usize);
    let batches = guarded(path, || Ok(builder.build()?))?;
    let batches = batches.map(move |batch| batch.map_err(|error| with_cause(&file, error)));
    let progress = Arc::new(AtomicU64::new(0));
    let counter = progress.clone();
    let batches = batches.inspect(move |batch| {
        let done = batch.as_ref().map_or(0, RecordBatch::num_rows) as u64;
        counter.fetch_add(size.saturating_mul(done) / rows, Ordering::Relaxed);
    });
    Ok(Table::reader(Box::new(batches), path, progress, options))
}

/// The failed read behind an error, where there was one.
fn with_cause(file: &ParquetFile, error: ArrowError) -> ArrowError {
    file.take_failure().map_or(error, Into::into)
}

pub(super) fn arrow_file(
    file: RandomAccessFile,
    path: &Location,
    size: u64,
    options: Arc<ReadOptions>,
) -> Result<Box<dyn Reader>> {
    let batches = guarded(path, || arrow_ipc::reader::FileReader::try_new(file.reader(0, size), None))?;
    let share = size / batches.num_batches().max(1) as u64;
    let progress = Arc::new(AtomicU64::new(0));
    let counter = progress.clone();
    let batches = batches.inspect(move |_| _ = counter.fetch_add(share, Ordering::Relaxed));
    Ok(Table::reader(Box::new(batches), path, progress, options))
}

pub(super) fn arrow_stream(
    bytes: Box<dyn BufRead + Send>,
    path: &Location,
    progress: Arc<AtomicU64>,
    options: Arc<ReadOptions>,
) -> Result<Box<dyn Reader>> {
    /// The library takes the end of the bytes for the end of the stream; only the end marker is that.
    struct UntilMarker(Box<dyn BufRead + Send>);
    impl Read for UntilMarker {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            match self.0.read(buffer)? {
                0 if !buffer.is_empty() => Err(std::io::Error::other("it ends before its end marker")),
                count => Ok(count),
            }
        }
    }
    let batches = guarded(path, || arrow_ipc::reader::StreamReader::try_new(UntilMarker(bytes), None))?;
    Ok(Table::reader(Box::new(batches), path, progress, options))
}

/// Runs a call into the Arrow libraries, which can panic on a damaged file.
fn guarded<T>(path: &Location, call: impl FnOnce() -> std::result::Result<T, ArrowError>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(ArrowError::IoError(_, cause)))
            if matches!(cause.kind(), ConnectionAborted | StaleNetworkFileHandle) =>
        {
            return Err(unreadable(path, cause));
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => "its structure is inconsistent".into(),
    };
    let message = format!("the table is cut off or damaged ({cause}). Fetch or write it again");
    Err(Error::input(Reason::Damaged, message).in_file(path))
}

fn is_among(column: &str, fields: &[String]) -> bool {
    let leads_to = |outer: &str, inner: &str| {
        inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    fields.iter().any(|field| leads_to(field, column) || leads_to(column, field))
}

fn is_wanted(column: &str, options: &ReadOptions) -> bool {
    let is_text = options.is_text.get() == Some(&true);
    is_among(column, &options.fields)
        || is_among(column, &options.kept_fields)
        || !is_text && is_among(column, &options.later_fields)
        || !is_text && options.has_pairs.get() != Some(&false) && is_among(column, &options.pair_fields)
}

struct Table {
    batches: Batches,
    path: Location,
    progress: Arc<AtomicU64>,
    options: Arc<ReadOptions>,
    rows: TableCursor,
}

impl Table {
    fn reader(
        batches: Batches,
        path: &Location,
        progress: Arc<AtomicU64>,
        options: Arc<ReadOptions>,
    ) -> Box<dyn Reader> {
        Box::new(Self {
            batches: Box::new(batches.fuse()),
            path: path.clone(),
            progress,
            options,
            rows: TableCursor::default(),
        })
    }
}

impl Reader for Table {
    fn next(&mut self, block: &mut Block, lease: &Lease) -> Result<bool> {
        lease.hold(self.options.block_bytes)?;
        while block.size() < self.options.block_bytes {
            if !self.rows.fill(block, &self.path, &self.options)? {
                match guarded(&self.path, || self.batches.next().transpose())? {
                    Some(batch) => self.rows = TableCursor::of(batch),
                    None => break,
                }
            }
        }
        lease.hold(block.size())?;
        block.input_bytes = self.progress.swap(0, Ordering::Relaxed);
        Ok(block.size() > 0)
    }
}

/// What is left of one batch.
#[derive(Default)]
pub(super) struct TableCursor {
    batch: Option<StructArray>,
    text: Option<LargeBinaryArray>,
    next: usize,
}

impl TableCursor {
    pub fn of(batch: RecordBatch) -> Self {
        Self { batch: Some(batch.into()), text: None, next: 0 }
    }

    /// Adds rows until the block is full. Returns false if there were none left.
    pub fn fill(&mut self, block: &mut Block, path: &Location, options: &ReadOptions) -> Result<bool> {
        let Some(batch) = self.batch.as_ref().filter(|batch| self.next < batch.len()) else { return Ok(false) };
        let unsupported = |error: ArrowError| {
            Error::input(Reason::Unsupported, format!("{error}. Name a column of text with `field`")).in_file(path)
        };
        if let (0, Some(field)) = (self.next, options.fields.first()) {
            let text = text_column(batch, field).map_err(unsupported)?;
            options.is_text.get_or_init(|| options.may_be_text && text.as_ref().is_some_and(|text| text.is_valid(0)));
            options.has_pairs.get_or_init(|| batch.column_by_name("chosen").is_some());
            let is_alone = batch.fields().iter().filter(|column| is_wanted(column.name(), options)).count() == 1;
            self.text = text.filter(|_| {
                is_alone && !batch.fields().iter().any(|column| is_among(column.name(), &options.kept_fields))
            });
        }
        let has_room = |block: &Block| block.size() < options.block_bytes;
        if let Some(text) = &self.text {
            while self.next < text.len() && has_room(block) {
                if text.is_valid(self.next) {
                    block.push_entry(Kind::Text, text.value(self.next))
                } else {
                    block.push_entry(Kind::Null, &[])
                }
                self.next += 1;
            }
            return Ok(true);
        }
        let batch = json_columns(batch, options).map_err(unsupported)?;
        let field = Arc::new(Field::new("", batch.data_type().clone(), false));
        // Nulls are left out: a table pads each row with the keys of all the others.
        let mut encoding = EncoderOptions::default().with_explicit_nulls(false);
        if let Some(values) = &options.arrow_values {
            encoding = encoding.with_encoder_factory(values.clone());
        }
        let mut encoder = make_encoder(&field, &batch, &encoding).map_err(unsupported)?;
        block.buffer.truncate(block.entries_end());
        while self.next < batch.len() && has_room(block) {
            encoder.encode(self.next, &mut block.buffer);
            block.end_entry(Kind::Json);
            self.next += 1;
        }
        Ok(true)
    }
}

/// The wanted columns. If none of the main ones is there, also the names of the rest, so that an error can list them.
fn json_columns(batch: &StructArray, options: &ReadOptions) -> std::result::Result<StructArray, ArrowError> {
    let all = || batch.fields().iter().cloned().zip(batch.columns().iter().cloned());
    let mut columns: Vec<_> = all().filter(|(field, _)| is_wanted(field.name(), options)).collect();
    let is_cast = |field: &Field| options.arrow_values.is_none() && holds_text(field.data_type());
    for (field, column) in columns.iter_mut().filter(|(field, _)| is_cast(field)) {
        // The first release read bytes as text only in a column of their own.
        let strict = arrow_cast::CastOptions { safe: false, ..Default::default() };
        *column = arrow_cast::cast_with_options(column, &DataType::LargeUtf8, &strict)?;
        *field = Arc::new(Field::new(field.name(), DataType::LargeUtf8, true));
    }
    if !columns.iter().any(|(field, _)| is_among(field.name(), &options.fields)) {
        let present: ArrayRef = Arc::new(arrow_array::BooleanArray::from(vec![true; batch.len()]));
        let others = batch.fields().iter().filter(|field| !is_wanted(field.name(), options));
        columns.extend(
            others.map(|field| (Arc::new(Field::new(field.name(), DataType::Boolean, false)), present.clone())),
        );
    }
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    StructArray::try_new_with_length(fields.into(), arrays, None, batch.len())
}

/// The column at a dotted path, if it holds text.
fn text_column(table: &StructArray, path: &str) -> std::result::Result<Option<LargeBinaryArray>, ArrowError> {
    let (fields, columns) = table.flatten();
    for (field, column) in fields.iter().zip(columns) {
        match path.strip_prefix(field.name().as_str()) {
            Some("") if holds_text(column.data_type()) && field.extension_type_name().is_none() => {
                return Ok(Some(arrow_cast::cast(&column, &DataType::LargeBinary)?.as_binary().clone()));
            }
            Some(rest) if let (Some(rest), Some(inner)) = (rest.strip_prefix('.'), column.as_struct_opt()) => {
                return text_column(inner, rest);
            }
            _ => {}
        }
    }
    Ok(None)
}
