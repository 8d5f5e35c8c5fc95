//! The documents of some shards, or a selection from them.

use std::ffi::OsString;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokpack_io::{Error, Location, Result, cancel, memory, parallel};

use super::added::Added;
use super::blob::Blob;
use super::origins::Origins;
use super::read_ahead::{self, Need};
use super::shard::{Array, Bounds, Contents, Document, Shard};
use super::{Dtype, Grouping, Provenance, Vocabulary};

const LENGTHS_AT_ONCE: usize = 512;

#[derive(Clone, Default)]
pub struct Documents {
    pub(super) shards: Arc<[Arc<Shard>]>,
    /// How many documents the shards hold up to and including each one.
    ends: Arc<[u64]>,
    pub(super) selection: Option<Arc<Vec<u64>>>,
    /// Whether it comes from a join of views that had shards in common.
    pub(super) has_merged_shards: bool,
    pub(super) added: Added,
    /// Each shard's EOS, if they differ.
    eos_ids: Option<Arc<[Option<u32>]>>,
    has_masks: bool,
    is_remote: bool,
    pub(super) fingerprint: OnceLock<String>,
    pub(super) lengths_summary: OnceLock<(u64, String)>,
    /// For the accounts: how many documents beyond one for each record there have been. A selection counts them
    /// when it is asked.
    pub(super) further_turns: Option<u64>,
    pub provenance: Arc<Provenance>,
    pub vocabulary: Vocabulary,
}

impl Documents {
    pub(super) fn new(shards: Vec<Arc<Shard>>, vocabulary: Vocabulary) -> Self {
        let mut total = 0;
        let ends = shards.iter().map(|shard| {
            total += shard.documents();
            total
        });
        let has_masks = shards.iter().any(|shard| shard.masks.is_some());
        let is_remote = shards.iter().any(|shard| shard.tokens.blob.is_remote());
        Self { ends: ends.collect(), has_masks, is_remote, shards: shards.into(), vocabulary, ..Self::default() }
    }

    /// Takes shards that each have the EOS of their own store.
    pub(super) fn with_eos_ids(shards: Vec<(Arc<Shard>, Option<u32>)>, vocabulary: Vocabulary) -> Self {
        let (shards, eos_ids): (Vec<_>, Vec<_>) = shards.into_iter().unzip();
        let do_differ = eos_ids.iter().flatten().any(|&eos_id| Some(eos_id) != vocabulary.eos_id);
        Self { eos_ids: do_differ.then(|| eos_ids.into()), ..Self::new(shards, vocabulary) }
    }

    pub(super) fn shards_with_eos_ids(&self) -> impl Iterator<Item = (Arc<Shard>, Option<u32>)> {
        self.shards.iter().enumerate().map(|(number, shard)| (shard.clone(), self.eos_of_shard(number)))
    }

    /// Takes ids that lie back to back in `bytes`.
    pub fn in_memory(
        bytes: impl Into<Bytes>,
        dtype: Dtype,
        offsets: Vec<u64>,
        masks: Option<Vec<u8>>,
        grouping: Grouping,
        vocabulary: Vocabulary,
    ) -> Result<Self> {
        let tokens = Array::bare(Blob::memory(bytes.into()), dtype);
        let count = tokens.count();
        if offsets.first() != Some(&0) || offsets.last() != Some(&count) || !offsets.is_sorted() {
            return Err(Error::argument(format!("offsets must rise from 0 to the number of tokens, {count}")));
        }
        if let Some(masks) = masks.as_ref().filter(|masks| masks.len() as u64 != count) {
            return Err(Error::argument(format!("loss_masks has {} entries for {count} tokens", masks.len())));
        }
        let masks = masks.map(|masks| Array::bare(Blob::memory(masks.into()), Dtype::Uint8));
        let metadata = grouping.metadata(offsets.len() as u64 - 1)?;
        let bounds = Bounds::Offsets(offsets);
        let shard = Shard { metadata, ..Shard::new(tokens, bounds, masks, Origins::Unknown) };
        Ok(Self::new(vec![shard.into()], vocabulary))
    }

    pub fn count(&self) -> usize {
        self.selection.as_ref().map_or(self.stored() as usize, |selection| selection.len())
    }

    fn stored(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn stored_index(&self, index: usize) -> u64 {
        self.selection.as_ref().map_or(index as u64, |selection| selection[index])
    }

    #[inline]
    pub fn get(&self, index: usize) -> Result<Document<'_>> {
        if index >= self.count() {
            return Err(Error::argument(format!("there is no document {index} among {}", self.count())));
        }
        let (shard, number) = self.locate(index);
        self.shards[shard].document(number)
    }

    /// Returns the file and the line that a document came from, without reading its bounds.
    pub fn origin(&self, index: usize) -> Result<Option<(&Location, u64)>> {
        let (shard, number) = self.locate(index);
        Document { shard: &self.shards[shard], number, span: 0..0 }.origin()
    }

    /// The lengths of scattered documents, whose indices must be in range.
    pub fn lengths_at(&self, indices: &[usize]) -> Result<Vec<usize>> {
        let _held = read_ahead::fetch(self.excerpts(indices.iter().copied()), Need::Length)?;
        let stored_at = |&index: &usize| {
            let (shard, number) = self.locate(index);
            self.shards[shard].length_at_hand(number)
        };
        let mut lengths = Vec::with_capacity(indices.len());
        let mut places = Vec::new();
        // Nothing of a file is at hand while it is due a look, and only the slow way takes that. So lots are short.
        for lot in indices.chunks(LENGTHS_AT_ONCE) {
            // Most reads miss the processor's cache. In a loop that does little else, many are under way at once.
            places.extend(lot.iter().map(stored_at));
            for (place, &index) in places.drain(..).zip(lot) {
                lengths.push(match place {
                    Some(&bytes) => u32::from_le_bytes(bytes) as usize,
                    None => self.get(index)?.length(),
                });
            }
        }
        Ok(lengths)
    }

    /// A document's shard, and its number there.
    #[inline]
    pub(super) fn locate(&self, index: usize) -> (usize, u64) {
        let index = self.stored_index(index);
        let shard = self.ends.partition_point(|&end| end <= index);
        (shard, index - shard.checked_sub(1).map_or(0, |before| self.ends[before]))
    }

    /// All the documents of the shards that a view draws on.
    pub fn without_selection(&self) -> Self {
        Self {
            selection: None,
            added: Added::default(),
            further_turns: None,
            fingerprint: OnceLock::new(),
            lengths_summary: OnceLock::new(),
            ..self.clone()
        }
    }

    pub fn without_added_columns(&self) -> Self {
        Self { added: Added::default(), ..self.clone() }
    }

    /// The EOS of the store that a document is from.
    pub fn eos_of(&self, index: usize) -> Option<u32> {
        self.eos_of_shard(self.locate(index).0)
    }

    fn eos_of_shard(&self, number: usize) -> Option<u32> {
        self.eos_ids.as_ref().and_then(|ids| ids[number]).or(self.vocabulary.eos_id)
    }

    pub fn has_several_eos(&self) -> bool {
        self.eos_ids.is_some()
    }

    pub fn has_masks(&self) -> bool {
        self.has_masks
    }

    /// Whether some are in object storage.
    #[inline]
    pub fn is_remote(&self) -> bool {
        self.is_remote
    }

    /// Whether some were opened with `mmap=False`.
    pub fn avoids_mapping(&self) -> bool {
        self.shards.iter().any(|shard| shard.tokens.blob.avoids_mapping())
    }

    pub fn is_view(&self) -> bool {
        self.selection.is_some()
    }

    /// The prefixes at which Megatron finds exactly these documents, if there are such, each with its numbers of
    /// documents and of tokens. Megatron cannot map an empty file, so those are left out.
    pub fn megatron_prefixes(&self) -> Option<Vec<(OsString, u64, u64)>> {
        let describe = |shard: &Arc<Shard>| {
            let prefix = Path::new(shard.tokens.blob.path()).with_extension("");
            shard.is_megatron.then(|| (prefix.into(), shard.documents(), shard.tokens.count()))
        };
        let with_tokens = self.shards.iter().filter(|shard| shard.tokens.count() > 0);
        with_tokens.map(describe).collect::<Option<_>>().filter(|_| !self.is_view())
    }

    pub fn lengths(&self) -> Result<Vec<i64>> {
        let mut lengths = memory::zeroed(self.count())?;
        if self.is_view() {
            const TASK: usize = 1 << 16;
            let tasks = parallel::ranges(self.count(), TASK).zip(lengths.chunks_mut(TASK));
            parallel::try_map(tasks, parallel::available_threads(), |(indices, lengths)| {
                let mut scan = self.scan(indices.clone(), Need::Length);
                let mut lengths = lengths.iter_mut().zip(indices);
                lengths.try_for_each(|(length, index)| scan.get(index).map(|found| *length = found.length() as i64))
            })?;
        } else {
            let mut rest = &mut lengths[..];
            let parts = self.shards.iter().map(|shard| (shard, rest.split_off_mut(..shard.documents() as usize)));
            let threads = if self.is_remote { tokpack_io::remote::CONCURRENCY } else { 1 };
            parallel::try_map(parts, threads, |(shard, lengths)| {
                cancel::check()?;
                shard.lengths(lengths.unwrap_or_default())
            })?;
        }
        Ok(lengths)
    }

    /// Shows the lengths to `take` a shard's at a time. A view holds as much already, so its lengths come at once.
    pub fn lengths_in_parts(&self, mut take: impl FnMut(&[i64]) -> Result<()>) -> Result<()> {
        if self.is_view() {
            return take(&self.lengths()?);
        }
        self.shards.iter().try_for_each(|shard| {
            cancel::check()?;
            let mut lengths = memory::zeroed(shard.documents() as usize)?;
            shard.lengths(&mut lengths)?;
            take(&lengths)
        })
    }

    /// A view of the documents at `indices`, which count from the end if negative.
    pub fn select(&self, indices: &[i64]) -> Result<Self> {
        let count = self.count() as i64;
        let selection = indices.iter().map(|&index| match index {
            _ if (-count..count).contains(&index) => Ok(self.stored_index(index.rem_euclid(count) as usize)),
            _ => Err(Error::argument(format!("there is no document {index} among {count}"))),
        });
        let mut selection = selection.collect::<Result<Vec<_>>>()?;
        selection.shrink_to_fit();
        let added = self.added.select(indices.iter().map(|index| index.rem_euclid(count) as usize));
        Ok(Self { selection: Some(selection.into()), added, ..self.without_selection() })
    }

    /// Shows every document, with its index, to `visit` on all cores. Returns a state for each stretch, in order.
    pub(super) fn visit<S: Default + Send>(
        &self,
        visit: impl Fn(&mut S, usize, &Document, &Contents) + Sync,
    ) -> Result<Vec<S>> {
        let threads = parallel::available_threads();
        parallel::try_map(parallel::ranges(self.count(), self.count() / (16 * threads) + 256), threads, |range| {
            let mut state = S::default();
            let mut contents = Contents::default();
            let mut scan = self.scan(range.clone(), Need::IdsAndMask);
            for index in range {
                let document = scan.get(index)?;
                contents.load(&document)?;
                visit(&mut state, index, &document, &contents);
            }
            Ok(state)
        })
    }
}
