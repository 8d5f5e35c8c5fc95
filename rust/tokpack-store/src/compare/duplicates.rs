//! Finds equal documents, or equal groups of them, by sorting their hashes.

use std::ops::Range;

use tokpack_io::memory::{self, ScratchArray};
use tokpack_io::{Error, Reason, Result, cancel, hash_document, parallel, seed_of_mask};
use twox_hash::XxHash3_128;

use crate::store::read_ahead::Need;
use crate::store::{Contents, Document, Documents};

/// An entry is the top 88 bits of a hash, above an index of this many bits.
const INDEX_BITS: u32 = 40;
const INDEX_MASK: u128 = (1 << INDEX_BITS) - 1;
/// More entries than this, which take 4 GiB, are sorted in a temporary file.
pub const MAX_IN_MEMORY: usize = 1 << 28;
/// Up to this many are sorted by comparing them.
const FEW_ENTRIES: usize = 256;

/// The things that are compared: single documents, or whole groups.
struct Items {
    /// In an order that has each group together.
    documents: Documents,
    /// For groups: where each starts, and the index that each document had before.
    groups: Option<(Vec<usize>, Vec<i64>)>,
}

impl Items {
    /// Gathers each group, in the order of their first documents. A group that a view repeats counts as several.
    fn of(documents: &Documents) -> Result<Self> {
        if !documents.has_groups() {
            return Ok(Self { documents: documents.clone(), groups: None });
        }
        let distances = documents.distances_to_group_starts()?;
        let group_of = |index: i64| index - distances[index as usize] as i64;
        let mut order: Vec<i64> = (0..documents.count() as i64).collect();
        order.sort_by_key(|&index| group_of(index));
        let starts = (0..order.len()).filter(|&at| group_of(order[at]) == order[at]);
        let offsets = starts.chain([order.len()]).collect();
        Ok(Self { documents: documents.select(&order)?, groups: Some((offsets, order)) })
    }

    fn count(&self) -> usize {
        self.groups.as_ref().map_or(self.documents.count(), |(offsets, _)| offsets.len() - 1)
    }

    fn documents_of(&self, item: usize) -> Range<usize> {
        self.groups.as_ref().map_or(item..item + 1, |(offsets, _)| offsets[item]..offsets[item + 1])
    }

    /// Gives each document, in the order that they had before, the result of its item.
    fn for_each_document<T: Copy + Default>(&self, of_items: Vec<T>) -> Vec<T> {
        let Some((_, order)) = &self.groups else { return of_items };
        let mut results = vec![T::default(); order.len()];
        for (item, result) in of_items.into_iter().enumerate() {
            order[self.documents_of(item)].iter().for_each(|&index| results[index as usize] = result);
        }
        results
    }

    /// Sets each of `results` from its item's hash and index.
    /// A group has the sum of its documents' hashes. `hash` also gets a document's place in its group.
    fn fill<T: Send>(
        &self,
        results: &mut [T],
        hash: impl Fn(&mut Hasher, &Document, usize) -> Result<u128> + Sync,
        result: impl Fn(u128, usize) -> T + Sync,
    ) -> Result<()> {
        cancel::begin_pass(self.documents.count());
        super::fill(results, |items, results| {
            let mut hasher = Hasher::default();
            let indices = self.documents_of(items.start).start..self.documents_of(items.end - 1).end;
            let mut scan = self.documents.scan(indices, Need::IdsAndMask);
            for (item, own) in items.zip(results) {
                let mut sum = 0u128;
                for (place, index) in self.documents_of(item).enumerate() {
                    let document = scan.get(index)?;
                    sum = sum.wrapping_add(hash(&mut hasher, &document, place)?);
                }
                *own = result(sum, item);
            }
            Ok(())
        })
    }
}

/// One thread's buffers. Neither hash depends on the type that the ids are stored in.
#[derive(Default)]
struct Hasher {
    contents: Contents,
    narrow: Vec<u16>,
}

impl Hasher {
    fn ids(&mut self, document: &Document) -> Result<u128> {
        self.contents.load(document)?;
        Ok(hash_document(&self.contents.ids, None))
    }

    /// Ids that fit in 16 bits are hashed so, which for most small vocabularies takes no copy.
    #[inline]
    fn ids_and_mask(&mut self, document: &Document) -> Result<u128> {
        if let Some(bytes) = document.plain_16_bit_ids()? {
            return Ok(XxHash3_128::oneshot(&bytes));
        }
        self.contents.load(document)?;
        let ids = &self.contents.ids;
        let seed = seed_of_mask(self.contents.mask());
        let bits = ids.iter().fold(0, |bits, id| bits | id);
        if bits > i32::MAX as u32 {
            let text = "a document has an id outside 0 to 2^31 - 1, and cannot be compared. Check the dtype";
            return Err(Error::store(Reason::Unsupported, text));
        }
        if bits > u16::MAX.into() {
            // With another seed, since these bytes could also be read as 16-bit ids.
            return Ok(XxHash3_128::oneshot_with_seed(!seed, bytemuck::cast_slice(ids)));
        }
        self.narrow.clear();
        self.narrow.extend(ids.iter().map(|&id| id as u16));
        Ok(XxHash3_128::oneshot_with_seed(seed, bytemuck::cast_slice(&self.narrow)))
    }
}

/// Hashes the ids of each document or of its whole group, as that is stored. `split` depends on every bit of it.
pub fn content_hashes(documents: &Documents) -> Result<Vec<u64>> {
    // A view that has lost some of a group's documents must still send the rest to the same side.
    if documents.has_groups() && documents.is_view() {
        let of_all = content_hashes(&documents.without_selection())?;
        return Ok((0..documents.count()).map(|index| of_all[documents.stored_index(index) as usize]).collect());
    }
    let items = Items::of(documents)?;
    let mut hashes = memory::zeroed(items.count())?;
    items.fill(&mut hashes, |hasher, document, _| hasher.ids(document), |hash, _| hash as u64)?;
    Ok(items.for_each_document(hashes))
}

/// Marks each document that, with its whole group, has the ids and loss masks of an earlier one.
pub fn duplicates(documents: &Documents, max_in_memory: usize) -> Result<Vec<bool>> {
    let items = Items::of(documents)?;
    if items.count() as u128 > INDEX_MASK {
        return Err(Error::argument("duplicates takes fewer than 2^40 documents. Search parts of the store apart"));
    }
    let mut is_duplicate = memory::zeroed(items.count())?;
    let mut scratch = ScratchArray::new(items.count(), items.count() > max_in_memory)?;
    let entries: &mut [u128] = scratch.items();
    // The order of a chat's turns makes no difference, but a pair with its sides swapped says the opposite.
    let has_pairs = documents.has_pairs();
    let hash = |hasher: &mut Hasher, document: &Document, place: usize| {
        Ok(hasher.ids_and_mask(document)?.rotate_left(if has_pairs { place as u32 } else { 0 }))
    };
    items.fill(entries, hash, |hash, item| hash & !INDEX_MASK | item as u128)?;
    sort_hashes(entries)?;
    for pair in entries.windows(2).filter(|pair| pair[0] >> INDEX_BITS == pair[1] >> INDEX_BITS) {
        is_duplicate[(pair[1] & INDEX_MASK) as usize] = true;
    }
    Ok(items.for_each_document(is_duplicate))
}

/// Sorts entries that begin with a hash, on all cores. Unlike the library's sort, it can be stopped.
fn sort_hashes(entries: &mut [u128]) -> Result<()> {
    sort(entries, size_of::<u128>() - 1, parallel::available_threads())
}

/// A radix sort in place, from `byte` down. Hashes are spread evenly, so it takes few passes.
fn sort(entries: &mut [u128], byte: usize, threads: usize) -> Result<()> {
    if entries.len() <= FEW_ENTRIES {
        entries.sort_unstable();
        return Ok(());
    }
    let buckets = deal_by_byte(entries, byte)?;
    let Some(next) = byte.checked_sub(1) else { return Ok(()) };
    parallel::try_map(buckets.into_iter(), threads, |bucket| sort(bucket, next, 1)).map(drop)
}

/// Orders the entries by one of their bytes, and returns those of each value.
fn deal_by_byte(mut entries: &mut [u128], byte: usize) -> Result<Vec<&mut [u128]>> {
    let bucket_of = |entry: &u128| usize::from(bytemuck::bytes_of(entry)[byte]);
    let mut sizes = [0; 256];
    entries.iter().for_each(|entry| sizes[bucket_of(entry)] += 1);
    let mut next = [0; 256];
    for bucket in 1..256 {
        next[bucket] = next[bucket - 1] + sizes[bucket - 1];
    }
    let ends: [usize; 256] = std::array::from_fn(|bucket| next[bucket] + sizes[bucket]);

    // Each swap puts one entry in its place. None depends on the one before, so the processor overlaps them.
    while next != ends {
        for bucket in 0..256 {
            cancel::check()?;
            for at in next[bucket]..ends[bucket] {
                let home = &mut next[bucket_of(&entries[at])];
                entries.swap(at, *home);
                *home += 1;
            }
        }
    }
    Ok(sizes.into_iter().filter_map(|size| entries.split_off_mut(..size)).collect())
}
