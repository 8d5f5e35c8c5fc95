//! The things that are compared: single documents, or whole groups.

use std::ops::Range;

use tokpack_io::{Error, Result};

use crate::store::Documents;
use crate::store::read_ahead::{Need, Scan};

/// An item's number takes at most this many bits.
pub(super) const INDEX_BITS: u32 = 40;

pub(super) struct Items {
    /// In an order that has each group together.
    pub documents: Documents,
    grouping: Grouping,
}

enum Grouping {
    /// Each item is this many documents in a row.
    Even(usize),
    /// Where each group starts, and the index that each document had before.
    Gathered { offsets: Vec<usize>, order: Vec<i64> },
}

impl Items {
    /// Gathers each group, in the order of their first documents. A group that a view repeats counts as several.
    pub fn of(documents: &Documents) -> Result<Self> {
        if documents.count() >> INDEX_BITS > 0 {
            return Err(Error::argument("fewer than 2^40 documents can be compared. Search parts of the store apart"));
        }
        let documents = documents.without_added_columns();
        if documents.has_pairs() {
            return Ok(Self { documents, grouping: Grouping::Even(2) });
        }
        if !documents.has_groups() {
            return Ok(Self { documents, grouping: Grouping::Even(1) });
        }
        let distances = documents.distances_to_group_starts()?;
        let group_of = |index: i64| index - distances[index as usize] as i64;
        let mut order: Vec<i64> = (0..documents.count() as i64).collect();
        order.sort_by_key(|&index| group_of(index));
        let starts = (0..order.len()).filter(|&at| group_of(order[at]) == order[at]);
        let offsets = starts.chain([order.len()]).collect();
        Ok(Self { documents: documents.select(&order)?, grouping: Grouping::Gathered { offsets, order } })
    }

    pub fn count(&self) -> usize {
        match &self.grouping {
            Grouping::Even(size) => self.documents.count() / size,
            Grouping::Gathered { offsets, .. } => offsets.len() - 1,
        }
    }

    /// The indices in `documents` of some items' documents.
    #[inline]
    pub fn documents_in(&self, items: Range<usize>) -> Range<usize> {
        match &self.grouping {
            Grouping::Even(size) => items.start * size..items.end * size,
            Grouping::Gathered { offsets, .. } => offsets[items.start]..offsets[items.end],
        }
    }

    #[inline]
    pub fn documents_of(&self, item: usize) -> Range<usize> {
        self.documents_in(item..item + 1)
    }

    /// Goes through some items' documents in order.
    pub fn scan(&self, items: Range<usize>) -> Scan<'_> {
        self.documents.scan(self.documents_in(items), Need::IdsAndMask)
    }

    /// The index that an item's first document had before.
    pub fn first_index(&self, item: usize) -> i64 {
        let first = self.documents_of(item).start;
        match &self.grouping {
            Grouping::Even(_) => first as i64,
            Grouping::Gathered { order, .. } => order[first],
        }
    }

    /// Gives each document, in the order that they had before, the result of its item.
    pub fn for_each_document<T: Copy + Default>(&self, of_items: Vec<T>) -> Vec<T> {
        match &self.grouping {
            Grouping::Even(1) => of_items,
            Grouping::Even(size) => {
                of_items.into_iter().flat_map(|result| std::iter::repeat_n(result, *size)).collect()
            }
            Grouping::Gathered { order, .. } => {
                let mut results = vec![T::default(); order.len()];
                for (item, result) in of_items.into_iter().enumerate() {
                    order[self.documents_of(item)].iter().for_each(|&index| results[index as usize] = result);
                }
                results
            }
        }
    }
}
