//! Turns a batch's rows into records. A text column is taken as it is; anything else becomes JSON.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, LargeBinaryArray, RecordBatch, StringViewArray, StructArray};
use arrow_json::writer::{EncoderOptions, make_encoder};
use arrow_schema::{ArrowError, DataType, Field, Fields};
use foldhash::HashSet;
use tokpack_io::{Error, Location, Reason, Result};

use super::arrow_values::{ArrowValues, holds_text};
use super::block::EntryKind;
use super::names::{folded, is_part_of_a_prompt};
use super::{Block, ReadOptions};

pub(super) fn is_among(column: &str, fields: &[String]) -> bool {
    let leads_to = |outer: &str, inner: &str| {
        inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let column = folded(column);
    fields.iter().map(|field| folded(field)).any(|field| leads_to(&field, &column) || leads_to(&column, &field))
}

/// The fields that `keep` names, indexed, since they may be thousands.
#[derive(Debug, Default)]
pub struct KeptFields {
    /// Their folded paths, and every path that one of those goes through.
    paths: HashSet<String>,
    outer_paths: HashSet<String>,
    /// The last part of each path.
    leaves: HashSet<String>,
}

/// The paths that a dotted one goes through, and then itself.
fn outer_paths(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(at, _)| &path[..at]).chain([path])
}

fn leaf_of(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or_default()
}

impl KeptFields {
    pub fn new(names: &[String]) -> Self {
        let paths: HashSet<String> = names.iter().map(|name| folded(name).into()).collect();
        let outer_paths = paths.iter().flat_map(|path| outer_paths(path)).map(String::from).collect();
        Self { paths, outer_paths, leaves: names.iter().map(|name| leaf_of(name).into()).collect() }
    }

    /// What [`is_among`] says of these fields.
    fn takes_from(&self, column: &str) -> bool {
        let column = folded(column);
        self.outer_paths.contains(&*column) || outer_paths(&column).any(|path| self.paths.contains(path))
    }

    /// Whether one of them ends in this name.
    pub(super) fn has_leaf(&self, name: &str) -> bool {
        self.leaves.contains(leaf_of(name))
    }
}

/// Whether each of a table's columns is taken, whatever its name.
pub(super) fn takes_all(columns: &Fields, options: &ReadOptions) -> bool {
    let layouts: [&[&str]; 8] = [
        &["text"],
        &["messages"],
        &["conversations"],
        &["conversation"],
        &["prompt", "completion"],
        &["instruction", "output"],
        &["input_ids"],
        &["chosen"],
    ];
    let has_a_plain_layout = || layouts.iter().any(|names| names.iter().all(|name| columns.find(name).is_some()));
    options.takes_all_columns || options.is_layout_open && !has_a_plain_layout()
}

pub(super) fn is_wanted(column: &str, options: &ReadOptions) -> bool {
    let is_read = match options.is_text.get() {
        Some(true) => is_among(column, &options.fields[..1]),
        _ => {
            let is_a_part = || is_part_of_a_prompt(&folded(column.split('.').next().unwrap_or_default()));
            is_among(column, &options.fields)
                || is_among(column, &options.side_fields)
                || options.takes_prompt_parts && is_a_part()
        }
    };
    is_read || is_among(column, &options.competing_fields) || options.kept_fields.takes_from(column)
}

/// What is left of one batch.
#[derive(Default)]
pub(super) struct TableCursor {
    batch: Option<StructArray>,
    text: Option<TextColumn>,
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
            options
                .is_text
                .get_or_init(|| options.may_be_text && text.as_ref().is_some_and(|text| text.get(0).is_some()));
            let is_taken = |name: &str| takes_all(batch.fields(), options) || is_wanted(name, options);
            let is_alone = batch.fields().iter().filter(|column| is_taken(column.name())).count() == 1;
            self.text = text.filter(|_| {
                is_alone && !batch.fields().iter().any(|column| options.kept_fields.takes_from(column.name()))
            });
        }
        let has_room = |block: &Block| block.size() < options.block_bytes;
        if let Some(text) = &self.text {
            while self.next < batch.len() && has_room(block) {
                match text.get(self.next) {
                    Some(bytes) => block.push_entry(EntryKind::Text, bytes),
                    None => block.push_entry(EntryKind::Null, &[]),
                }
                self.next += 1;
            }
            return Ok(true);
        }
        let batch = json_columns(batch, options).map_err(unsupported)?;
        let field = Arc::new(Field::new("", batch.data_type().clone(), false));
        // Nulls are left out: a table pads each row with the keys of all the others.
        let values = Arc::new(ArrowValues { kept: options.kept_fields.clone() });
        let encoding = EncoderOptions::default().with_explicit_nulls(false).with_encoder_factory(values);
        let mut encoder = make_encoder(&field, &batch, &encoding).map_err(unsupported)?;
        block.buffer.truncate(block.entries_end());
        while self.next < batch.len() && has_room(block) {
            encoder.encode(self.next, &mut block.buffer);
            block.end_entry(EntryKind::Json);
            self.next += 1;
        }
        Ok(true)
    }
}

/// The wanted columns. If none of the main ones is there, also the names of the rest, so that an error can list them.
fn json_columns(batch: &StructArray, options: &ReadOptions) -> std::result::Result<StructArray, ArrowError> {
    if takes_all(batch.fields(), options) {
        return Ok(batch.clone());
    }
    let all = || batch.fields().iter().cloned().zip(batch.columns().iter().cloned());
    let mut columns: Vec<_> = all().filter(|(field, _)| is_wanted(field.name(), options)).collect();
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

enum TextColumn {
    Views(StringViewArray),
    /// Every other type of text is cast to this.
    Bytes(LargeBinaryArray),
}

impl TextColumn {
    /// None for a null.
    fn get(&self, row: usize) -> Option<&[u8]> {
        match self {
            Self::Views(views) => views.is_valid(row).then(|| views.value(row).as_bytes()),
            Self::Bytes(bytes) => bytes.is_valid(row).then(|| bytes.value(row)),
        }
    }
}

/// The column at a dotted path, if it holds text.
fn text_column(table: &StructArray, path: &str) -> std::result::Result<Option<TextColumn>, ArrowError> {
    let (fields, columns) = table.flatten();
    for (field, column) in fields.iter().zip(columns) {
        match path.strip_prefix(field.name().as_str()) {
            Some("") if holds_text(column.data_type()) && field.extension_type_name().is_none() => {
                return Ok(Some(match column.as_string_view_opt() {
                    Some(views) => TextColumn::Views(views.clone()),
                    None => TextColumn::Bytes(arrow_cast::cast(&column, &DataType::LargeBinary)?.as_binary().clone()),
                }));
            }
            Some(rest) if let (Some(rest), Some(inner)) = (rest.strip_prefix('.'), column.as_struct_opt()) => {
                return text_column(inner, rest);
            }
            _ => {}
        }
    }
    Ok(None)
}
