//! Takes the fields that `keep` names from each record, and holds each column to the type of its first value.

use super::records::Encoded;
use super::{RecordOptions, Shape};
use crate::columns::{ColumnType, Values};
use crate::input::{Block, Budget, Fault, Part, Record, Stream, json, look_ahead_in};

/// How far a job looks ahead for each column's first value. Every task of an array reads this much at most.
const LOOK_AHEAD_BYTES: usize = 16 << 20;

/// One thread's buffers, with the values of its last record.
#[derive(Default)]
pub(super) struct KeptRow {
    pub values: Values,
    text: json::Text,
}

impl KeptRow {
    /// Takes a record's values. `json` is None for a record that has no fields, such as a text file.
    pub fn read(&mut self, json: Option<&str>, options: &RecordOptions, types: &[ColumnType]) -> Encoded {
        json::read_scalars(json.unwrap_or("{}"), &options.keep, options.max_depth, &mut self.text, &mut self.values)?;
        for ((value, &earlier), name) in self.values.iter().zip(types).zip(&options.keep) {
            if earlier.joined(value.kind()).is_none() {
                return Err(Fault::BadColumn(value.kind().clash(earlier, name)));
            }
        }
        Ok(())
    }
}

/// Looks through blocks for each column's first value.
struct Search {
    options: RecordOptions,
    types: Vec<ColumnType>,
    bytes: usize,
}

impl Search {
    fn new(options: &RecordOptions, shape: &Shape) -> Self {
        let options = options.for_shape(shape);
        let mut types = vec![ColumnType::Null; options.keep.len()];
        types.extend(shape.own_column().map(|(_, kind)| kind));
        Self { options, types, bytes: 0 }
    }

    fn goes_on(&self) -> bool {
        self.bytes < LOOK_AHEAD_BYTES && self.types.contains(&ColumnType::Null)
    }

    /// Returns whether to go on.
    fn look(&mut self, block: &Block) -> bool {
        let mut row = KeptRow::default();
        for record in block.records() {
            if !self.goes_on() {
                break;
            }
            self.bytes += record.bytes().len() + 1;
            let (Record::Line(bytes) | Record::Json(bytes)) = record else { continue };
            if row.read(str::from_utf8(bytes).ok(), &self.options, &self.types).is_ok() {
                for (kind, value) in self.types.iter_mut().zip(row.values.iter()) {
                    *kind = if *kind == ColumnType::Null { value.kind() } else { *kind };
                }
            }
        }
        self.goes_on()
    }
}

/// The type of each column's first value, or null where none comes soon.
pub fn types_in_files(parts: Vec<Part>, options: &RecordOptions, shape: &Shape) -> Vec<ColumnType> {
    let mut search = Search::new(options, shape);
    if search.goes_on() {
        look_ahead_in(parts, options.reading(std::slice::from_ref(shape), 1 << 16), |block| search.look(block));
    }
    search.types
}

/// Like [`types_in_files`]. The stream keeps what it has shown.
pub(super) fn types_in_stream(
    stream: &mut Stream,
    options: &RecordOptions,
    shape: &Shape,
    budget: &Budget,
) -> Vec<ColumnType> {
    let mut search = Search::new(options, shape);
    if search.goes_on() {
        stream.look_ahead(budget, |block| search.look(block));
    }
    search.types
}
