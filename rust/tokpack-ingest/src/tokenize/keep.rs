//! Takes the fields that `keep` names from each record, and holds each column to the type of its first value.

use tokpack_store::{ColumnType, Counts, Scalar, TokenColumn, Values};

use super::partitions::{Partition, partition_types};
use super::records::Encoded;
use super::{Encoding, RecordEncoder, Scratch, Shape};
use crate::input::{Preview, Record, RecordError, json};

/// How far a job looks ahead for each column's first value. Every task of an array reads this much at most.
pub(super) const LOOK_AHEAD_BYTES: usize = 16 << 20;

/// One thread's buffers, with the values of its last record.
#[derive(Default)]
pub(super) struct KeptRow {
    pub values: Values,
    /// A record for each of its ids, with their values in the token columns.
    pub token_values: Vec<u8>,
    /// That of the file that is being read.
    pub partition: Partition,
    text: json::Text,
}

impl KeptRow {
    /// Takes a record's values. `json` is None for a record that has no fields, such as a text file.
    pub fn read(&mut self, json: Option<&str>, records: &RecordEncoder, types: &[ColumnType]) -> Encoded {
        let paths = &records.kept_scalars;
        json::read_scalars(json.unwrap_or("{}"), paths, records.options.max_depth, &mut self.text, &mut self.values)?;
        for (column, value) in self.partition.values(types) {
            if self.values.get(column) == Scalar::Null {
                if let Some(&earlier) = types.get(column).filter(|earlier| earlier.joined(value.kind()).is_none()) {
                    let clash = value.kind().clash(earlier, &paths.names()[column]);
                    return Err(RecordError::BadColumn(format!("by the name of a folder above this file, {clash}")));
                }
                self.values.set(column, value);
            }
        }
        for ((value, &earlier), name) in self.values.iter().zip(types).zip(paths.names()) {
            if earlier.joined(value.kind()).is_none() {
                return Err(RecordError::BadColumn(value.kind().clash(earlier, name)));
            }
        }
        Ok(())
    }
}

/// Returns the type of each column's first value among the documents or else of its partitions, or null if there is none.
pub(super) fn infer_column_types(
    preview: &mut Preview,
    encoding: &Encoding,
    shape: &Shape,
    token_columns: &[TokenColumn],
) -> Vec<ColumnType> {
    let options = &encoding.settings.records;
    let reading = options.reading(std::slice::from_ref(shape), 1 << 16);
    let is_a_scalar = |name: &&String| token_columns.iter().all(|column| column.name != **name);
    let scalars = options.for_shape(shape).keep.iter().filter(is_a_scalar).count();
    let mut types = vec![ColumnType::Null; scalars];
    types.extend(shape.own_column().map(|(_, kind)| kind));
    if !types.contains(&ColumnType::Null) {
        return types;
    }
    // The job itself says why there is no encoder.
    let Ok(encoder) = RecordEncoder::new(encoding, shape.clone(), encoding.date(), 1) else { return types };
    let encoder = encoder.with_token_columns(token_columns.into());
    let mut scratch = Scratch::default();
    let parts = if let Preview::Files(parts) = preview { parts.clone() } else { Vec::new() };
    let mut gives_a_document = |part: usize, record: Record| {
        let own = parts.get(part).and_then(|part| encoder.shape_of(part).ok());
        let shape = own.as_deref().unwrap_or(shape);
        let mut counts = Counts::default();
        encoder.session(shape, &mut scratch).encode_record(record, &mut counts, |_| {}).is_ok() && counts.documents > 0
    };
    let mut row = KeptRow::default();
    let mut bytes_read = 0;
    preview.scan(reading, |(part, _), record| {
        bytes_read += record.bytes().len() + 1;
        let is_new = |(kind, value): (&ColumnType, Scalar)| *kind == ColumnType::Null && value.kind() != *kind;
        if let Record::Line(bytes) | Record::Json(bytes) = record
            && row.read(str::from_utf8(bytes).ok(), &encoder, &types).is_ok()
            && types.iter().zip(row.values.iter()).any(is_new)
            && gives_a_document(part, record)
        {
            for (kind, value) in types.iter_mut().zip(row.values.iter()) {
                *kind = if *kind == ColumnType::Null { value.kind() } else { *kind };
            }
        }
        bytes_read < LOOK_AHEAD_BYTES && types.contains(&ColumnType::Null)
    });
    let of_partitions = partition_types(parts.iter().map(|part| &part.path), encoder.kept_scalars.names());
    for (kind, of_partitions) in types.iter_mut().zip(of_partitions).filter(|(kind, _)| **kind == ColumnType::Null) {
        *kind = of_partitions;
    }
    types
}
