//! Columns that a view has in memory, beside those of its shards or in their place.
//!
//! They go by a document's index in the view, so two copies of one stored document may have different values.

use std::collections::HashMap;
use std::sync::Arc;

use tokpack_io::{Error, Result};

use super::blob::Blob;
use super::token_columns::Records;
use super::{Column, Documents, TokenColumn};
use crate::columns::{ColumnType, Values};

#[derive(Clone, Default)]
pub(super) struct Added {
    columns: Vec<(String, Arc<Column>)>,
    token_columns: Vec<AddedTokenColumn>,
}

#[derive(Clone)]
struct AddedTokenColumn {
    column: TokenColumn,
    blocks: Arc<[Arc<Blob>]>,
    /// Each document's block, and its first token there. None leaves it to the document's shard.
    places: Arc<[Option<(u32, u64)>]>,
}

impl Added {
    pub fn column_names(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().map(|(name, _)| name)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|(own, _)| own == name).map(|(_, column)| &**column)
    }

    pub fn token_columns(&self) -> impl Iterator<Item = &TokenColumn> {
        self.token_columns.iter().map(|added| &added.column)
    }

    fn token_column(&self, name: &str) -> Option<&AddedTokenColumn> {
        self.token_columns.iter().find(|added| added.column.name == name)
    }

    pub fn records(&self, name: &str, index: usize) -> Option<Records<'_>> {
        let AddedTokenColumn { column, blocks, places } = self.token_column(name)?;
        let (block, first) = places[index]?;
        Some(Records { blob: &blocks[block as usize], first, width: column.width(), part: 0..column.width() })
    }

    /// The values of the documents at `indices`, which must be in range.
    pub fn select(&self, indices: impl Iterator<Item = usize> + Clone) -> Self {
        let selected_column = |(name, column): &(String, Arc<Column>)| {
            let mut values = Values::default();
            indices.clone().for_each(|index| values.push(column.values.get(index)));
            (name.clone(), Arc::new(Column { kind: column.kind, values }))
        };
        let selected_tokens = |added: &AddedTokenColumn| AddedTokenColumn {
            places: indices.clone().map(|index| added.places[index]).collect(),
            ..added.clone()
        };
        Self {
            columns: self.columns.iter().map(selected_column).collect(),
            token_columns: self.token_columns.iter().map(selected_tokens).collect(),
        }
    }

    /// The columns that any of the parts has added, for all their documents. Fails if one has two types.
    pub fn joined(parts: &[&Documents]) -> Result<Self> {
        let mut joined = Self::default();
        for name in parts.iter().flat_map(|part| part.added.column_names()) {
            if joined.column(name).is_none() {
                joined.columns.push((name.clone(), joined_column(parts, name)?.into()));
            }
        }
        for column in parts.iter().flat_map(|part| part.added.token_columns()) {
            match joined.token_column(&column.name) {
                Some(known) if known.column != *column => return Err(known.column.clash(column)),
                Some(_) => {}
                None => joined.token_columns.push(joined_token_column(parts, column)),
            }
        }
        Ok(joined)
    }
}

fn joined_column(parts: &[&Documents], name: &str) -> Result<Column> {
    let columns = parts.iter().map(|part| part.column(name)).collect::<Result<Vec<_>>>()?;
    let kind = columns.iter().try_fold(ColumnType::Null, |earlier, column| earlier.joined(column.kind));
    let kind = kind.ok_or_else(|| Column::has_several_types(name))?;
    let mut values = Values::default();
    columns.iter().flat_map(|column| column.values.iter()).for_each(|value| values.push(value.as_in(kind)));
    Ok(Column { kind, values })
}

fn joined_token_column(parts: &[&Documents], column: &TokenColumn) -> AddedTokenColumn {
    let (mut blocks, mut places) = (Vec::new(), Vec::new());
    let mut numbers = HashMap::new();
    for part in parts {
        let Some(own) = part.added.token_column(&column.name) else {
            places.resize(places.len() + part.count(), None);
            continue;
        };
        let mut number_of = |block: &Arc<Blob>| {
            *numbers.entry(Arc::as_ptr(block)).or_insert_with(|| {
                blocks.push(block.clone());
                blocks.len() as u32 - 1
            })
        };
        let own_numbers: Vec<u32> = own.blocks.iter().map(&mut number_of).collect();
        let renumbered = |(block, first): (u32, u64)| (own_numbers[block as usize], first);
        places.extend(own.places.iter().map(|place| place.map(renumbered)));
    }
    AddedTokenColumn { column: column.clone(), blocks: blocks.into(), places: places.into() }
}

impl Documents {
    /// These documents with a value for each, in place of any column of that name.
    pub fn with_column(&self, name: &str, values: Values) -> Result<Self> {
        if values.count() != self.count() {
            return Err(Error::argument(format!("there are {} values for {} documents", values.count(), self.count())));
        }
        let kind = values.iter().try_fold(ColumnType::Null, |earlier, value| earlier.joined(value.kind()));
        let kind =
            kind.ok_or_else(|| Error::argument("the values must all be booleans, all numbers or all strings"))?;
        let mut uniform = Values::default();
        values.iter().for_each(|value| uniform.push(value.as_in(kind)));

        let mut view = self.clone();
        view.added.columns.retain(|(own, _)| own != name);
        view.added.columns.push((name.into(), Column { kind, values: uniform }.into()));
        Ok(view)
    }

    /// These documents with a value for each token, in place of any of that name. `values` has them back to back.
    pub fn with_token_column(&self, column: TokenColumn, values: Blob) -> Result<Self> {
        let mut tokens = 0;
        let place = |length: i64| {
            tokens += length as u64;
            Some((0, tokens - length as u64))
        };
        let places = self.lengths()?.into_iter().map(place).collect();
        if column.width() == 0 || tokens.checked_mul(column.width() as u64) != Some(values.size()) {
            return Err(Error::argument(format!("there must be a value for each of the {tokens} tokens")));
        }

        let mut view = self.clone();
        view.added.token_columns.retain(|added| added.column.name != column.name);
        view.added.token_columns.push(AddedTokenColumn { column, blocks: [values.into()].into(), places });
        Ok(view)
    }
}
