//! Hive partitions: folders named `key=value`, which hold a field that their files' records lack.

use std::path::Path;

use percent_encoding::percent_decode_str;
use tokpack_io::Location;
use tokpack_store::{ColumnType, Scalar};

/// What Hive, Spark and Arrow write for a null.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// The kept fields that the folders above a file give, each as its place among the names and its text.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Partition(Vec<(usize, String)>);

impl Partition {
    /// Of two folders with one key, the inner counts.
    pub fn of(file: &Location, names: &[String]) -> Self {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let folders = Path::new(file.as_ref()).ancestors().skip(1);
        let mut values: Vec<(usize, String)> = folders
            .filter_map(|folder| folder.file_name()?.to_str()?.split_once('='))
            .filter_map(|(key, value)| Some((names.iter().position(|name| *name == decoded(key))?, decoded(value))))
            .collect();
        values.sort_by_key(|(column, _)| *column);
        values.dedup_by_key(|(column, _)| *column);
        values.retain(|(_, text)| text != NULL);
        Self(values)
    }

    /// Each value with its column. It has the column's type if it can, and else is an integer if that loses nothing.
    pub fn values<'a>(&'a self, types: &'a [ColumnType]) -> impl Iterator<Item = (usize, Scalar<'a>)> {
        self.0.iter().map(|(column, text)| {
            let integer = text.parse::<i64>().ok().filter(|integer| match types.get(*column) {
                Some(ColumnType::Text) => false,
                // As when `month=01` follows `month=12`.
                Some(ColumnType::Integer | ColumnType::LargeInteger) => true,
                _ => integer.to_string() == *text,
            });
            (*column, integer.map_or(Scalar::Text(text), Scalar::Integer))
        })
    }
}

/// The type that holds each column's values in the partitions of all these files.
pub(super) fn partition_types<'a>(files: impl Iterator<Item = &'a Location>, names: &[String]) -> Vec<ColumnType> {
    let mut types = vec![ColumnType::Null; names.len()];
    for file in files {
        for (column, value) in Partition::of(file, names).values(&[]) {
            types[column] = types[column].joined(value.kind()).unwrap_or(ColumnType::Text);
        }
    }
    types
}
