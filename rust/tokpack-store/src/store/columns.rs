//! The columns of some documents, across their shards.

use std::collections::HashSet;
use std::sync::Arc;

use tokpack_io::{Error, Location, Reason, RecordPosition, Result, cancel, parallel};

use super::column_file::{ColumnFile, GROUP_ROWS, write_columns};
use super::manifest::FileKind;
use super::shard::Shard;
use super::{Access, Documents, Folder, Manifest, documents_of};
use crate::columns::{ColumnType, MARGIN, Values, late_change_of_type};

/// A value for each document, all of one type or null.
#[derive(Clone)]
pub struct Column {
    pub kind: ColumnType,
    pub values: Values,
}

impl Column {
    pub(super) fn has_several_types(name: &str) -> Error {
        let text = format!("the column {name:?} has different types in the stores that were joined. Read each apart");
        Error::mismatch(Reason::OtherData, text)
    }
}

impl Shard {
    /// Its file of columns and the place of `name` there, if it has that column.
    fn column(&self, name: &str) -> Option<(&ColumnFile, usize)> {
        let file = self.metadata.columns.as_ref()?;
        Some((file, file.names.iter().position(|own| own == name)?))
    }
}

impl Documents {
    /// Where stores were joined, the columns that any of them has, and then those that were added.
    pub fn column_names(&self) -> Vec<String> {
        let files = self.shards.iter().filter_map(|shard| shard.metadata.columns.as_ref());
        let mut lists: Vec<_> = files.map(|file| &file.names).collect();
        // The shards of one store share their list.
        lists.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let mut seen = HashSet::new();
        let all = lists.into_iter().flat_map(|names| &**names).chain(self.added.column_names());
        let mut names: Vec<String> = all.filter(|name| seen.insert(*name)).cloned().collect();
        // Every store of pairs has a place for margins.
        names.retain(|name| {
            !(self.has_pairs() && name == MARGIN && matches!(self.column_type(name), Ok(ColumnType::Null)))
        });
        names
    }

    /// The files that hold exactly these documents' columns, in order, if there are such.
    pub fn column_files(&self) -> Option<Vec<&Location>> {
        let are_all_stored = !self.is_view() && self.added.column_names().next().is_none();
        let files = self.shards.iter().map(|shard| shard.metadata.columns.as_ref().map(ColumnFile::path));
        files.collect::<Option<_>>().filter(|_| are_all_stored && !self.column_names().is_empty())
    }

    /// The type that holds a column's values in all shards. An error has the first shard that does not fit in.
    fn joined_type(&self, name: &str) -> std::result::Result<ColumnType, (usize, ColumnType)> {
        self.shards.iter().enumerate().try_fold(ColumnType::Null, |earlier, (number, shard)| {
            let own = shard.column(name).map_or(ColumnType::Null, |(file, column)| file.types[column]);
            earlier.joined(own).ok_or((number, earlier))
        })
    }

    pub fn column_type(&self, name: &str) -> Result<ColumnType> {
        match self.added.column(name) {
            Some(added) => Ok(added.kind),
            None => self.joined_type(name).map_err(|_| Column::has_several_types(name)),
        }
    }

    /// Fails at the first record whose value cannot share a column with those of earlier shards.
    pub fn check_column_types(&self) -> Result<()> {
        for name in self.column_names() {
            let Err((number, earlier)) = self.joined_type(&name) else { continue };
            let shard = Self::new(vec![self.shards[number].clone()], self.vocabulary.clone());
            let values = shard.stored_values(&name, ColumnType::Null)?;
            let clashes = |&index: &usize| earlier.joined(values.get(index).kind()).is_none();
            let index = (0..values.count()).find(clashes).unwrap_or(0);
            let error = late_change_of_type(&values.get(index).kind().clash(earlier, &name));
            return Err(match shard.get(index)?.origin()? {
                Some((path, line)) => error.at_record(RecordPosition::line(path, line)),
                None => error,
            });
        }
        Ok(())
    }

    /// Reads only the pages that these documents are in. A shard without that column gives nulls.
    pub fn column(&self, name: &str) -> Result<Column> {
        if let Some(added) = self.added.column(name) {
            return Ok(added.clone());
        }
        let kind = self.column_type(name)?;
        Ok(Column { kind, values: self.stored_values(name, kind)? })
    }

    /// Reads a column, with each number as `kind` has it.
    fn stored_values(&self, name: &str, kind: ColumnType) -> Result<Values> {
        let mut order: Vec<usize> = (0..self.count()).collect();
        if self.is_view() {
            order.sort_unstable_by_key(|&index| self.stored_index(index));
        }
        let by_shard = order.chunk_by(|&one, &other| self.locate(one).0 == self.locate(other).0);
        let chunks: Vec<&[usize]> = by_shard.flat_map(|indices| indices.chunks(GROUP_ROWS)).collect();
        // A batch's few values do not pay for starting threads, unless they are in a bucket.
        let threads = if self.count() > GROUP_ROWS || self.is_remote() { parallel::available_threads() } else { 1 };

        let values = parking_lot::Mutex::new(Values::nulls(self.count()));
        parallel::try_map(chunks.into_iter(), threads, |indices| {
            cancel::check()?;
            let shard = &self.shards[self.locate(indices[0]).0];
            let Some((file, column)) = shard.column(name) else { return Ok::<_, Error>(()) };
            let copies = || indices.chunk_by(|&one, &other| self.stored_index(one) == self.stored_index(other));
            let rows: Vec<usize> = copies().map(|copies| self.locate(copies[0]).1 as usize).collect();
            let read = file.read(column, &rows)?;
            let mut values = values.lock();
            for (copies, value) in copies().zip(read.iter()) {
                copies.iter().for_each(|&index| values.set(index, value.as_in(kind)));
            }
            Ok(())
        })?;
        Ok(values.into_inner())
    }
}

/// Gives the units from `first_new` on the types of the whole store, so that other tools can read all files as one table.
/// Fails at the first record whose type cannot be mixed with an earlier unit's.
pub fn unify_types(manifest: &mut Manifest, first_new: usize, folder: &Folder) -> Result<()> {
    let names = manifest.column_names();
    if names.is_empty() {
        return Ok(());
    }
    let documents = documents_of(folder.root(), manifest, &Access::default());
    documents.check_column_types()?;
    let types = names.iter().map(|name| documents.column_type(name)).collect::<Result<Vec<_>>>()?;

    let with_shards = manifest.units.iter_mut().enumerate().filter(|(_, unit)| unit.counts.documents > 0);
    let mut others: Vec<_> = with_shards.zip(&*documents.shards).collect();
    others.retain(|((index, unit), _)| {
        *index >= first_new && unit.columns.as_ref().is_some_and(|columns| columns.stored_as != types)
    });
    parallel::try_map(others.into_iter(), parallel::available_threads(), |((_, unit), shard)| {
        let Some(file) = &shard.metadata.columns else { return Ok(()) };
        let (bytes, receipt) = write_columns(&file.table()?, &types)?;
        unit.columns = Some(receipt);
        folder.publish_bytes(&unit.path(folder.root(), FileKind::ColumnChecksums), &bytes.checksums)?;
        folder.publish_bytes(&unit.path(folder.root(), FileKind::Columns), &bytes.values)
    })
    .map(drop)
}
