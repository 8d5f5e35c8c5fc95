//! One file of tokens, with its boundaries, loss masks and origins.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokpack_io::remote::RangeRequests;
use tokpack_io::{Digest, Error, Location, Reason, Result, simd};

use super::blob::Blob;
use super::index::Index;
use super::origins::Origins;
use super::{ColumnFile, Dtype, Feedback, Groups, TokenColumn};

pub(super) enum Bounds {
    Index(Index),
    /// Token offsets that rise from 0 to the last token.
    Offsets(Vec<u64>),
}

/// An array in a file, after a header of `start` bytes.
pub struct Array {
    pub blob: Blob,
    pub start: u64,
    pub dtype: Dtype,
}

impl Array {
    pub fn bare(blob: Blob, dtype: Dtype) -> Self {
        Self { blob, start: 0, dtype }
    }

    pub fn count(&self) -> u64 {
        self.blob.size().saturating_sub(self.start) / self.dtype.width()
    }

    #[inline]
    pub fn bytes(&self, items: Range<u64>) -> Result<Cow<'_, [u8]>> {
        self.blob.read(self.bytes_of(items))
    }

    pub(super) fn want(&self, items: Range<u64>, wanted: &mut RangeRequests) {
        self.blob.want(self.bytes_of(items), wanted);
    }

    #[inline]
    fn bytes_of(&self, items: Range<u64>) -> Range<u64> {
        let byte = |item: u64| item.saturating_mul(self.dtype.width()).saturating_add(self.start);
        byte(items.start)..byte(items.end)
    }
}

/// What a shard may have beside its tokens.
#[derive(Default)]
pub struct Metadata {
    pub columns: Option<ColumnFile>,
    pub token_columns: Arc<[TokenColumn]>,
    pub groups: Groups,
    pub feedback: Feedback,
    /// Where the lines of its input came from, if that was made from other files.
    pub sources: Origins,
}

pub struct Shard {
    pub(super) tokens: Array,
    pub(super) bounds: Bounds,
    pub(super) masks: Option<Array>,
    /// A record for each token, with its values in the metadata's `token_columns`.
    pub(super) token_values: Option<Blob>,
    pub(super) origins: Origins,
    pub(super) metadata: Metadata,
    /// The checksum in the shard's receipt. Other tools' files have none.
    pub(super) content: Option<Digest>,
    /// Whether a pass over all of it has found that checksum.
    pub(super) has_its_content: AtomicBool,
    /// Whether Megatron can read the shard as it is.
    pub(super) is_megatron: bool,
}

impl Shard {
    /// A shard with no checksums and no metadata, which Megatron cannot read.
    pub(super) fn new(tokens: Array, bounds: Bounds, masks: Option<Array>, origins: Origins) -> Self {
        let (metadata, has_its_content) = Default::default();
        Self {
            tokens,
            bounds,
            masks,
            token_values: None,
            origins,
            metadata,
            content: None,
            has_its_content,
            is_megatron: false,
        }
    }

    /// Returns its tokens, bounds, masks and token values as they are stored now, and not as a mapping or a cache has them.
    pub(super) fn as_stored(&self) -> Result<Self> {
        let array = |array: &Array| Ok::<_, Error>(Array { blob: array.blob.downloaded()?, ..*array });
        let bounds = match &self.bounds {
            Bounds::Index(index) => Bounds::Index(Index { blob: index.blob.downloaded()?, ..*index }),
            Bounds::Offsets(offsets) => Bounds::Offsets(offsets.clone()),
        };
        let masks = self.masks.as_ref().map(array).transpose()?;
        let token_values = self.token_values.as_ref().map(Blob::downloaded).transpose()?;
        Ok(Self {
            content: self.content,
            token_values,
            ..Self::new(array(&self.tokens)?, bounds, masks, Origins::Unknown)
        })
    }

    /// Its tokens, index, masks and token values, in the order of their checksums.
    pub(super) fn blobs(&self) -> impl Iterator<Item = &Blob> {
        let index = if let Bounds::Index(index) = &self.bounds { Some(&index.blob) } else { None };
        [Some(&self.tokens.blob), index, self.masks.as_ref().map(|masks| &masks.blob), self.token_values.as_ref()]
            .into_iter()
            .flatten()
    }

    /// Whether it is of a store from before blocks had checksums.
    pub(super) fn has_only_a_digest(&self) -> bool {
        self.content.is_some() && !self.tokens.blob.has_checksums()
    }

    pub(super) fn documents(&self) -> u64 {
        match &self.bounds {
            Bounds::Index(index) => index.documents,
            Bounds::Offsets(offsets) => offsets.len() as u64 - 1,
        }
    }

    pub(super) fn lengths(&self, lengths: &mut [i64]) -> Result<()> {
        match &self.bounds {
            Bounds::Index(index) => return index.lengths(lengths),
            Bounds::Offsets(offsets) => {
                for (length, pair) in lengths.iter_mut().zip(offsets.windows(2)) {
                    *length = (pair[1] - pair[0]) as i64;
                }
            }
        }
        Ok(())
    }

    /// Where a document's length is stored, if that is in memory.
    #[inline]
    pub(super) fn length_at_hand(&self, number: u64) -> Option<&[u8; 4]> {
        match &self.bounds {
            Bounds::Index(index) => index.length_at_hand(number),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn document(&self, number: u64) -> Result<Document<'_>> {
        let span = match &self.bounds {
            Bounds::Index(index) => index.span(number)?,
            Bounds::Offsets(offsets) => offsets[number as usize]..offsets[number as usize + 1],
        };
        Ok(Document { shard: self, number, span })
    }
}

pub struct Document<'a> {
    pub(super) shard: &'a Shard,
    /// Its index in the shard.
    pub(super) number: u64,
    pub(super) span: Range<u64>,
}

impl<'a> Document<'a> {
    pub fn length(&self) -> usize {
        (self.span.end - self.span.start) as usize
    }

    #[inline]
    pub(super) fn within(&self, range: Range<usize>) -> Result<Range<u64>> {
        if range.end > self.length() {
            let fault =
                format!("tokens {range:?} are asked of a document of {}. Pack these documents again", self.length());
            return Err(Error::mismatch(Reason::OtherData, fault));
        }
        Ok(self.span.start + range.start as u64..self.span.start + range.end as u64)
    }

    /// Fills `ids` with the tokens from `start` on.
    #[inline(always)]
    pub fn read(&self, start: usize, ids: &mut [i64]) -> Result<()> {
        let tokens = &self.shard.tokens;
        let range = tokens.bytes_of(self.within(start..start + ids.len())?);
        // Inlined, it gets the vector instructions that its caller was compiled for.
        tokens.blob.read_with(
            range,
            #[inline(always)]
            |bytes| tokens.dtype.widen(bytes, ids),
        )
    }

    /// A byte for each token, which is not zero where the token is trained. None means that all are.
    #[inline]
    pub fn mask(&self, range: Range<usize>) -> Result<Option<Cow<'a, [u8]>>> {
        self.shard.masks.as_ref().map(|masks| masks.bytes(self.within(range)?)).transpose()
    }

    /// Its ids as they are stored, if that is in 16 bits and with no mask.
    #[inline]
    pub fn plain_16_bit_ids(&self) -> Result<Option<Cow<'a, [u8]>>> {
        let is_plain = self.shard.tokens.dtype == Dtype::Uint16 && self.shard.masks.is_none();
        is_plain.then(|| self.shard.tokens.bytes(self.span.clone())).transpose()
    }

    /// The file and the line, counted from 1.
    pub fn origin(&self) -> Result<Option<(&'a Location, u64)>> {
        self.line_of_input()?.map(|line| self.shard.metadata.sources.behind(line)).transpose()
    }

    /// The same in what was tokenized, which may be the result of a filter or a function.
    pub fn line_of_input(&self) -> Result<Option<(&'a Location, u64)>> {
        self.shard.origins.of(self.number)
    }
}

/// Buffers that hold one whole document in the form in which stores hash and write it.
#[derive(Default)]
pub struct Contents {
    wide: Vec<i64>,
    pub ids: Vec<u32>,
    mask: Vec<u8>,
    has_mask: bool,
}

/// Sets `ids` to what `to_id` makes of each of `stored`.
fn convert<T: Copy>(stored: &[T], ids: &mut Vec<u32>, to_id: impl Fn(T) -> u32) {
    ids.resize(stored.len(), 0);
    simd::vectorized(
        #[inline(always)]
        || ids.iter_mut().zip(stored).for_each(|(id, &own)| *id = to_id(own)),
    );
}

impl Contents {
    /// Reads a document's ids and mask. Ids outside 0 to 2^31 - 1 all become `u32::MAX`.
    pub fn load(&mut self, document: &Document) -> Result<()> {
        let tokens = &document.shard.tokens;
        // The two types of a store need no detour through 64 bits.
        match tokens.dtype {
            Dtype::Uint16 => {
                let bytes = tokens.bytes(document.span.clone())?;
                convert(bytes.as_chunks().0, &mut self.ids, |id| u16::from_le_bytes(id).into());
            }
            Dtype::Int32 => {
                let bytes = tokens.bytes(document.span.clone())?;
                convert(bytes.as_chunks().0, &mut self.ids, |id| i32::from_le_bytes(id).max(-1) as u32);
            }
            _ => {
                self.wide.resize(document.length(), 0);
                document.read(0, &mut self.wide)?;
                let narrow = |id: i64| if id as u64 > i32::MAX as u64 { u32::MAX } else { id as u32 };
                convert(&self.wide, &mut self.ids, narrow);
            }
        }
        let mask = document.mask(0..document.length())?;
        self.has_mask = mask.is_some();
        self.mask.clear();
        self.mask.extend(mask.as_deref().unwrap_or_default().iter().map(|&trained| u8::from(trained != 0)));
        Ok(())
    }

    pub fn mask(&self) -> Option<&[u8]> {
        self.has_mask.then_some(&self.mask)
    }

    pub fn trains_all(&self) -> bool {
        !self.mask.contains(&0)
    }

    /// Gives a document without a mask one that trains everything.
    pub fn require_mask(&mut self) {
        self.mask.resize(self.ids.len(), 1);
        self.has_mask = true;
    }
}
