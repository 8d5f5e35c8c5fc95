//! Finds equal documents, or equal groups of them, by sorting their hashes.

use tokpack_io::memory::{self, ScratchArray};
use tokpack_io::{Error, Reason, Result, cancel, hash_document, parallel, seed_of_mask, simd};
use twox_hash::XxHash3_128;

use super::items::{INDEX_BITS, Items};
use crate::store::{Contents, Document, Documents};

const INDEX_MASK: u128 = (1 << INDEX_BITS) - 1;
/// More entries than this, which take 4 GiB, are sorted in a temporary file.
pub const MAX_IN_MEMORY: usize = 1 << 28;
/// Up to this many are sorted by comparing them.
const FEW_ENTRIES: usize = 256;

/// Sets each of `results` from its item's hash and index. A group has the sum of its documents' hashes.
/// `hash` gets a thread's buffers, a document, and its place in its group.
fn hash_items<T: Send>(
    items: &Items,
    results: &mut [T],
    hash: impl Fn(&mut ExactHasher, &mut Contents, &Document, usize) -> Result<u128> + Sync,
    result: impl Fn(u128, usize) -> T + Sync,
) -> Result<()> {
    cancel::begin_pass(items.documents.count());
    let is_a_pair = items.documents.has_pairs();
    super::fill(results, |own, results| {
        let mut hasher = ExactHasher::new(is_a_pair);
        let mut contents = Contents::default();
        let mut scan = items.scan(own.clone());
        for (item, own) in own.zip(results) {
            let mut sum = 0u128;
            for (place, index) in items.documents_of(item).enumerate() {
                sum = sum.wrapping_add(hash(&mut hasher, &mut contents, &scan.get(index)?, place)?);
            }
            *own = result(sum, item);
        }
        Ok(())
    })
}

/// Hashes ids and masks, whatever the type that the ids are stored in.
pub(super) struct ExactHasher {
    is_a_pair: bool,
    narrow: Vec<u16>,
}

impl ExactHasher {
    pub fn new(is_a_pair: bool) -> Self {
        Self { is_a_pair, narrow: Vec::new() }
    }

    /// The order of a chat's turns makes no difference, but a pair with its sides swapped says the opposite.
    fn at_place(&self, hash: u128, place: usize) -> u128 {
        hash.rotate_left(if self.is_a_pair { place as u32 } else { 0 })
    }

    /// Ids that fit in 16 bits are hashed so, which for most small vocabularies takes no copy.
    #[inline]
    fn of_document(&mut self, contents: &mut Contents, document: &Document, place: usize) -> Result<u128> {
        if let Some(bytes) = document.plain_16_bit_ids()? {
            return Ok(self.at_place(XxHash3_128::oneshot(&bytes), place));
        }
        contents.load(document)?;
        self.of_contents(contents, place)
    }

    /// The hash of a document that has this place in its group.
    #[inline]
    pub fn of_contents(&mut self, contents: &Contents, place: usize) -> Result<u128> {
        let ids = &contents.ids;
        let seed = seed_of_mask(contents.mask());
        self.narrow.resize(ids.len(), 0);
        let bits = simd::vectorized(
            #[inline(always)]
            || {
                self.narrow.iter_mut().zip(ids).fold(0, |bits, (narrow, &id)| {
                    *narrow = id as u16;
                    bits | id
                })
            },
        );
        if bits > i32::MAX as u32 {
            let text = "a document has an id outside 0 to 2^31 - 1, and cannot be compared. Check the dtype";
            return Err(Error::store(Reason::Unsupported, text));
        }
        if bits > u16::MAX.into() {
            // With another seed, since these bytes could also be read as 16-bit ids.
            return Ok(self.at_place(XxHash3_128::oneshot_with_seed(!seed, bytemuck::cast_slice(ids)), place));
        }
        Ok(self.at_place(XxHash3_128::oneshot_with_seed(seed, bytemuck::cast_slice(&self.narrow)), place))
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
    let hash_ids = |_: &mut ExactHasher, contents: &mut Contents, document: &Document, _| {
        contents.load(document).map(|()| hash_document(&contents.ids, None))
    };
    hash_items(&items, &mut hashes, hash_ids, |hash, _| hash as u64)?;
    Ok(items.for_each_document(hashes))
}

/// Marks each document that, with its whole group, has the ids and loss masks of an earlier one.
pub fn duplicates(documents: &Documents, max_in_memory: usize) -> Result<Vec<bool>> {
    let items = Items::of(documents)?;
    let mut is_duplicate = memory::zeroed(items.count())?;
    let mut entries = ScratchArray::new(items.count(), items.count() > max_in_memory)?;
    hash_items(&items, &mut entries, ExactHasher::of_document, entry_of)?;
    for_each_copy(&mut entries, |copy, _| is_duplicate[copy] = true)?;
    Ok(items.for_each_document(is_duplicate))
}

/// The top 88 bits of an item's hash, above its index.
pub(super) fn entry_of(hash: u128, item: usize) -> u128 {
    hash & !INDEX_MASK | item as u128
}

/// Sorts the entries, and shows `visit` each item that has the hash of an earlier one, and the latest such one.
pub(super) fn for_each_copy(entries: &mut [u128], mut visit: impl FnMut(usize, usize)) -> Result<()> {
    sort_hashes(entries)?;
    for pair in entries.windows(2).filter(|pair| pair[0] >> INDEX_BITS == pair[1] >> INDEX_BITS) {
        visit((pair[1] & INDEX_MASK) as usize, (pair[0] & INDEX_MASK) as usize);
    }
    Ok(())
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
