//! Writes one unit's files. Batches get their slots in order, and are then written side by side.

use std::sync::Arc;

use tokpack_io::checksums::BlockSums;
use tokpack_io::{AtomicFile, Digest, Location, Result};

use super::manifest::{FileKind, SideFile};
use super::origins::{Run, Runs};
use super::{Dtype, Folder, Receipt, TokenColumn, index, write_columns};
use crate::columns::{Scalar, Table, Values};

/// Smaller batches, such as that of one text file, are gathered until they have this many bytes of tokens.
const GATHERED_BYTES: usize = 64 << 10;

/// What some consecutive tokens have in each of a shard's large files.
#[derive(Default)]
struct TokenBytes {
    ids: Vec<u8>,
    masks: Vec<u8>,
    values: Vec<u8>,
}

impl TokenBytes {
    fn size(&self) -> usize {
        self.ids.len() + self.values.len()
    }

    fn append(&mut self, other: &Self) {
        self.ids.extend_from_slice(&other.ids);
        self.masks.extend_from_slice(&other.masks);
        self.values.extend_from_slice(&other.values);
    }
}

/// Consecutive documents, in the form in which they are written.
#[derive(Default)]
pub struct DocumentBatch {
    tokens: TokenBytes,
    lengths: Vec<i32>,
    origins: Runs,
    content: Digest,
    /// The kept values, one document's after another's.
    values: Values,
    /// As [`Groups::Stored`](super::Groups::Stored) has them.
    groups: Vec<u64>,
}

impl DocumentBatch {
    /// Megatron's index holds lengths in 31 bits.
    pub const LONGEST_DOCUMENT: usize = i32::MAX as usize;

    pub fn clear(&mut self) {
        if self.tokens.ids.capacity().max(self.tokens.values.capacity()) > 16 << 20 {
            *self = Self::default();
        }
        self.tokens.ids.clear();
        self.tokens.masks.clear();
        self.tokens.values.clear();
        self.lengths.clear();
        self.origins.0.clear();
        self.values.clear();
        self.groups.clear();
        self.content = Digest::default();
    }

    /// `origin` is a part of the unit and a line, counted from the batch's first.
    #[inline]
    pub fn push(&mut self, dtype: Dtype, ids: &[u32], mask: Option<&[u8]>, (part, line): (u64, u64)) {
        self.origins.push(Run { document: self.lengths.len() as u64, part, line });
        self.content.push_document(ids, mask);
        self.lengths.push(ids.len() as i32);
        self.tokens.masks.extend_from_slice(mask.unwrap_or_default());
        dtype.narrow(ids, &mut self.tokens.ids);
    }

    /// Gives the last document its kept values and its tokens theirs, and says how many documents earlier its group began.
    #[inline]
    pub fn describe<'a>(
        &mut self,
        values: impl Iterator<Item = Scalar<'a>>,
        token_values: &[u8],
        distance_to_group_start: u64,
    ) {
        self.tokens.values.extend_from_slice(token_values);
        values.for_each(|value| self.values.push(value));
        self.groups.push(distance_to_group_start);
    }

    /// The part that a document is from, and its line, counted from the batch's first.
    pub fn origin_of(&self, document: usize) -> (u64, u64) {
        let run = self.origins.0.iter().rfind(|run| run.document <= document as u64);
        run.map_or((0, 0), |run| (run.part, run.line + (document as u64 - run.document)))
    }

    pub fn bytes(&self) -> usize {
        self.tokens.size() + 4 * self.lengths.len()
    }
}

struct Drafts {
    tokens: AtomicFile,
    masks: Option<AtomicFile>,
    token_values: Option<AtomicFile>,
    id_bytes: u64,
    /// The bytes that each token has in its columns.
    value_bytes: u64,
}

impl Drafts {
    /// Writes tokens that end where token `end` of the shard begins.
    fn write_before(&self, end: u64, bytes: &TokenBytes) -> Result<()> {
        let first = end - bytes.ids.len() as u64 / self.id_bytes;
        if first == end {
            return Ok(());
        }
        self.tokens.write_at(&bytes.ids, first * self.id_bytes)?;
        if let Some(values) = &self.token_values {
            values.write_at(&bytes.values, first * self.value_bytes)?;
        }
        self.masks.as_ref().map_or(Ok(()), |masks| masks.write_at(&bytes.masks, first))
    }
}

pub struct ShardWriter {
    dtype: Dtype,
    drafts: Arc<Drafts>,
    token_count: u64,
    /// The last of those tokens, which no slot has been given yet.
    gathered: TokenBytes,
    token_sums: BlockSums,
    mask_sums: BlockSums,
    value_sums: BlockSums,
    lengths: Vec<i32>,
    origins: Runs,
    content: Digest,
    skipped: Vec<u8>,
    table: Table,
    groups: Option<Vec<u64>>,
}

/// What each shard of a store has beside its tokens.
pub struct ShardLayout<'a> {
    pub dtype: Dtype,
    pub has_masks: bool,
    pub has_groups: bool,
    pub columns: &'a [String],
    pub token_columns: &'a [TokenColumn],
}

/// What is to be written for a batch, with the token before which each part ends.
pub struct Slot {
    drafts: Arc<Drafts>,
    gathered: Option<(u64, TokenBytes)>,
    /// None if the batch has been gathered.
    batch_end: Option<u64>,
}

impl Slot {
    pub fn write(self, batch: &DocumentBatch) -> Result<()> {
        if let Some((end, gathered)) = &self.gathered {
            self.drafts.write_before(*end, gathered)?;
        }
        self.batch_end.map_or(Ok(()), |end| self.drafts.write_before(end, &batch.tokens))
    }
}

impl ShardWriter {
    pub fn new(folder: &Folder, layout: &ShardLayout) -> Result<Self> {
        let &ShardLayout { dtype, has_masks, has_groups, columns, token_columns } = layout;
        let draft = || AtomicFile::new(&folder.job);
        Ok(Self {
            dtype,
            drafts: Arc::new(Drafts {
                tokens: draft()?,
                masks: has_masks.then(draft).transpose()?,
                token_values: (!token_columns.is_empty()).then(draft).transpose()?,
                id_bytes: dtype.width(),
                value_bytes: TokenColumn::width_of_all(token_columns) as u64,
            }),
            token_count: 0,
            gathered: TokenBytes::default(),
            token_sums: BlockSums::default(),
            mask_sums: BlockSums::default(),
            value_sums: BlockSums::default(),
            lengths: Vec::new(),
            origins: Runs::default(),
            content: Digest::default(),
            skipped: Vec::new(),
            table: Table::new(columns),
            groups: has_groups.then(Vec::new),
        })
    }

    /// Accounts for the next batch, and returns where its bytes go.
    /// An error has the batch's first document with a value whose type does not fit its column, and says why.
    pub fn reserve_slot(
        &mut self,
        batch: &DocumentBatch,
        first_line: u64,
    ) -> std::result::Result<Slot, (usize, String)> {
        self.table.extend(batch.values.iter())?;
        if let Some(groups) = &mut self.groups {
            groups.extend_from_slice(&batch.groups);
        }
        let first_document = self.lengths.len() as u64;
        for run in &batch.origins.0 {
            self.origins.push(Run {
                document: first_document + run.document,
                part: run.part,
                line: first_line + run.line,
            });
        }
        self.lengths.extend_from_slice(&batch.lengths);
        self.content.append(batch.content);
        self.token_sums.add(&batch.tokens.ids);
        self.mask_sums.add(&batch.tokens.masks);
        self.value_sums.add(&batch.tokens.values);

        let is_small = batch.tokens.size() < GATHERED_BYTES;
        let is_due = !is_small || self.gathered.size() >= GATHERED_BYTES;
        let gathered = is_due.then(|| (self.token_count, std::mem::take(&mut self.gathered)));
        self.token_count += batch.tokens.ids.len() as u64 / self.dtype.width();
        if is_small {
            self.gathered.append(&batch.tokens);
        }
        Ok(Slot { drafts: self.drafts.clone(), gathered, batch_end: (!is_small).then_some(self.token_count) })
    }

    pub fn list_skipped(&mut self, part: usize, line: u64, reason: &str) {
        self.skipped.extend(format!("[{part},{line},\"{reason}\"]\n").bytes());
    }

    /// Gives the files their names and completes the receipt. Every [`Slot`] must have been written.
    pub fn publish(self, folder: &Folder, index: usize, mut receipt: Receipt) -> Result<Receipt> {
        let drafts = Arc::into_inner(self.drafts).expect("a slot outlived its unit");
        drafts.write_before(self.token_count, &self.gathered)?;
        let origins: &[u8] = bytemuck::cast_slice(&self.origins.0);
        (receipt.counts.documents, receipt.counts.tokens) = (self.lengths.len() as u64, self.token_count);
        receipt.content = self.content;
        receipt.has_masks = drafts.masks.is_some();
        receipt.origins = SideFile::of(origins);
        receipt.skipped = SideFile::of(&self.skipped);
        let groups: &[u8] = bytemuck::cast_slice(self.groups.as_deref().unwrap_or_default());
        receipt.groups = self.groups.is_some().then(|| SideFile::of(groups));
        let columns = (self.table.rows() > 0).then(|| write_columns(&self.table, &self.table.types)).transpose()?;
        let (columns, columns_receipt) = columns.unzip();
        let columns = columns.unwrap_or_default();
        receipt.columns = columns_receipt;
        receipt.token_value_bytes = drafts.token_values.is_some().then_some(drafts.value_bytes);
        let mut index_bytes = Vec::new();
        index::write(&mut index_bytes, self.dtype, &self.lengths, None).expect("a store's types are Megatron's");
        let mut sums = self.token_sums.finish();
        sums.extend(BlockSums::of(&index_bytes));
        if receipt.has_masks {
            sums.extend(self.mask_sums.finish());
        }
        if drafts.token_values.is_some() {
            sums.extend(self.value_sums.finish());
        }
        receipt.checksums = (receipt.counts.documents > 0).then(|| SideFile::of(&sums));
        receipt.name = receipt.name_for(index, self.dtype);

        let job = &folder.job;
        let has = |kind| receipt.size(kind, self.dtype).is_some();
        let side =
            |kind, bytes: &[u8]| has(kind).then(|| AtomicFile::with(job, |out| out.write_all(bytes))).transpose();
        let written = [
            (FileKind::Origins, side(FileKind::Origins, origins)?),
            (FileKind::Skipped, side(FileKind::Skipped, &self.skipped)?),
            (FileKind::Columns, side(FileKind::Columns, &columns.values)?),
            (FileKind::Groups, side(FileKind::Groups, groups)?),
            (FileKind::Checksums, side(FileKind::Checksums, &sums)?),
            (FileKind::ColumnChecksums, side(FileKind::ColumnChecksums, &columns.checksums)?),
            (FileKind::Masks, drafts.masks),
            (FileKind::TokenValues, drafts.token_values),
            (FileKind::Tokens, Some(drafts.tokens)),
            (FileKind::Index, side(FileKind::Index, &index_bytes)?),
        ];
        let mut folders = Vec::new();
        for (kind, draft) in written {
            if let Some(draft) = draft.filter(|_| has(kind)) {
                let path = receipt.path(folder.root(), kind);
                let parent = path.parent();
                parent.make_folder()?;
                draft.publish(&path)?;
                folders.push(parent);
            }
        }
        folders.dedup();
        folders.iter().try_for_each(Location::sync_folder)?;
        folder.publish_receipt(index, &receipt)?;
        Ok(receipt)
    }
}
