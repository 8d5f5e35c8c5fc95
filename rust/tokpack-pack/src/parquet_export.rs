//! One Parquet file, whose row groups are encoded on several threads and then written in order.

use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_schema::{DataType, SchemaRef};
use parking_lot::Mutex;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnPath;
use tokpack_io::{Error, IoContext, Result, WritebackFile};

pub struct ParquetExport {
    path: PathBuf,
    encoders: ArrowRowGroupWriterFactory,
    file: Mutex<SerializedFileWriter<WritebackFile>>,
}

pub struct RowGroup(Vec<ArrowColumnChunk>);

/// A full disk must stay an error of the system's.
fn explained<T>(result: std::result::Result<T, ParquetError>, path: &Path) -> Result<T> {
    match result {
        Ok(value) => Ok(value),
        Err(ParquetError::External(cause)) if cause.is::<std::io::Error>() => {
            Err(*cause.downcast::<std::io::Error>().expect("it was just checked")).io_context("write", path)
        }
        Err(error) => Err(Error::argument(format!("these columns cannot be written as Parquet: {error}"))),
    }
}

impl ParquetExport {
    pub fn create(path: &Path, schema: SchemaRef) -> Result<Self> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_write_batch_size(1 << 14)
            // Lists then have the names that the format prescribes.
            .set_coerce_types(true);
        for field in schema.fields().iter().filter(|field| field.data_type().is_nested()) {
            let items = ColumnPath::new([field.name(), "list", "element"].map(String::from).into());
            // zstd finds repeated phrases in plain ids, and so packs them about as well as a dictionary, in less time.
            if matches!(field.data_type(), DataType::List(item) if item.data_type().is_numeric()) {
                properties = properties.set_column_dictionary_enabled(items.clone(), false);
            }
            // Nobody filters rows by their lowest or highest id.
            properties = properties.set_column_statistics_enabled(items, EnabledStatistics::None);
        }
        let file = WritebackFile::create(path).io_context("write", path)?;
        let writer = ArrowWriter::try_new(file, schema, Some(properties.build()));
        let (file, encoders) = explained(writer.and_then(ArrowWriter::into_serialized_writer), path)?;
        Ok(Self { path: path.into(), encoders, file: file.into() })
    }

    /// Any number of threads may do this at once.
    pub fn encode(&self, batch: &RecordBatch) -> Result<RowGroup> {
        let encode = || {
            // The row group's number matters only to encryption.
            let mut writers = self.encoders.create_column_writers(0)?.into_iter();
            let mut chunks = Vec::new();
            for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                for (leaf, mut writer) in compute_leaves(field, column)?.into_iter().zip(&mut writers) {
                    writer.write(&leaf)?;
                    chunks.push(writer.close()?);
                }
            }
            Ok(RowGroup(chunks))
        };
        explained(encode(), &self.path)
    }

    pub fn append(&self, RowGroup(chunks): RowGroup) -> Result<()> {
        let mut file = self.file.lock();
        let append = || {
            let mut group = file.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
            group.close().map(drop)
        };
        explained(append(), &self.path)
    }

    pub fn finish(&self) -> Result<()> {
        explained(self.file.lock().finish().map(drop), &self.path)
    }
}
