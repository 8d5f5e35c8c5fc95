//! The one pass over all tokens, which gives each item its signature and the hash of its exact contents.
//!
//! Many machines can share that pass. Each writes the results for some stretches of items to a folder.

use std::ops::Range;

use tokpack_io::{AtomicFile, Location, Result, cancel, fingerprint, parallel};
use twox_hash::XxHash3_128;

use super::minhash::Signature;
use super::reading::Reading;
use crate::compare::duplicates::{ExactHasher, entry_of};
use crate::compare::items::Items;
use crate::compare::task_size;

/// It rises when the same documents come to have other signatures, and older files are then passed over.
const VERSION: u64 = 1;
/// A file has this many items, in 21 MB.
const ITEMS_IN_A_FILE: usize = 1 << 18;
/// One connection to a bucket does not fill a network link.
const FILES_AT_ONCE: usize = 16;
/// This many documents are read to tell one view from another.
const SAMPLED_DOCUMENTS: usize = 128;

/// Fills `entries`, as [`entry_of`] makes them, and `signatures`, for the items from `first` on.
pub(super) fn sign(items: &Items, first: usize, entries: &mut [u128], signatures: &mut [Signature]) -> Result<()> {
    let size = task_size(entries.len());
    let is_a_pair = items.documents.has_pairs();
    let tasks = entries.chunks_mut(size).zip(signatures.chunks_mut(size)).enumerate();
    let signed = parallel::try_map(tasks, parallel::available_threads(), |(task, (entries, signatures))| {
        cancel::check()?;
        let own = first + task * size..first + task * size + entries.len();
        let mut scan = items.scan(own.clone());
        let mut reading = Reading::default();
        let mut hasher = ExactHasher::new(is_a_pair);
        for (item, (entry, signature)) in own.zip(entries.iter_mut().zip(signatures)) {
            let mut sum = 0u128;
            reading.read(&mut scan, items.documents_of(item), is_a_pair, |contents, place| {
                sum = sum.wrapping_add(hasher.of_contents(contents, place)?);
                Ok(false)
            })?;
            *entry = entry_of(sum, item);
            *signature = reading.signature()?;
        }
        Ok(())
    });
    signed.map(drop)
}

/// A folder with the signatures of some items. Its files are named for those, so it may have others' too.
pub(super) struct SignatureFiles<'a> {
    items: &'a Items,
    folder: &'a Location,
    name: String,
}

impl<'a> SignatureFiles<'a> {
    pub fn new(items: &'a Items, folder: &'a Location) -> Result<Self> {
        let documents = &items.documents;
        let identity = documents.identity(SAMPLED_DOCUMENTS, documents.has_groups() && !documents.has_pairs())?;
        let name = fingerprint(serde_json::json!([VERSION, identity, documents.has_pairs()]).to_string().as_bytes());
        Ok(Self { items, folder, name })
    }

    fn stretches(&self) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
        parallel::ranges(self.items.count(), ITEMS_IN_A_FILE)
    }

    fn path_of(&self, stretch: &Range<usize>) -> Location {
        self.folder.join(&format!("{}-{:06}.minhash", self.name, stretch.start / ITEMS_IN_A_FILE))
    }

    /// Writes the files of share `task` of `tasks`, unless they are there.
    pub fn write_share(&self, task: usize, tasks: usize) -> Result<()> {
        let own: Vec<_> = self.stretches().skip(task).step_by(tasks).collect();
        cancel::begin_pass(own.iter().map(|stretch| self.items.documents_in(stretch.clone()).len()).sum());
        own.into_iter().try_for_each(|stretch| {
            self.read_or_write(stretch.clone(), &mut vec![0; stretch.len()], &mut vec![[0; _]; stretch.len()])
        })
    }

    /// Does what [`sign`] does for all items, from the files where they are there.
    pub fn read_all(&self, entries: &mut [u128], signatures: &mut [Signature]) -> Result<()> {
        let parts = entries.chunks_mut(ITEMS_IN_A_FILE).zip(signatures.chunks_mut(ITEMS_IN_A_FILE));
        let threads = self.folder.concurrency().min(FILES_AT_ONCE);
        parallel::try_map(self.stretches().zip(parts), threads, |(stretch, (entries, signatures))| {
            self.read_or_write(stretch, entries, signatures)
        })
        .map(drop)
    }

    /// Fills both from a stretch's file. One that is missing or damaged is made first.
    fn read_or_write(&self, stretch: Range<usize>, entries: &mut [u128], signatures: &mut [Signature]) -> Result<()> {
        cancel::check()?;
        let path = self.path_of(&stretch);
        // With the name in it, a file that was renamed does not pass.
        let checksum = |bytes: &[u8]| {
            let seed = XxHash3_128::oneshot(path.name().as_bytes()) as u64;
            XxHash3_128::oneshot_with_seed(seed, bytes).to_le_bytes()
        };
        let found = path.read_if_present()?.unwrap_or_default();
        if let Some((body, sum)) = found.split_last_chunk()
            && body.len() == size_of_val(entries) + size_of_val(signatures)
            && checksum(body) == *sum
        {
            let (of_entries, of_signatures) = body.split_at(size_of_val(entries));
            bytemuck::cast_slice_mut(entries).copy_from_slice(of_entries);
            signatures.as_flattened_mut().copy_from_slice(of_signatures);
            cancel::advance(self.items.documents_in(stretch).len());
            return Ok(());
        }
        sign(self.items, stretch.start, entries, signatures)?;
        let body = [bytemuck::cast_slice(entries), signatures.as_flattened()].concat();
        self.folder.make_folder()?;
        AtomicFile::with(self.folder, |out| out.write_all(&body).and_then(|()| out.write_all(&checksum(&body))))?
            .publish(&path)
    }
}
