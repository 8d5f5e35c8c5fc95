//! A JSONL file as documents that are tokenized when they are read.
//!
//! The cache has their lengths, byte ranges and loss masks. It has tokens only for long records, since reading one
//! piece of those would otherwise cost the whole text.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::LineIndex;
use super::arrays::{ArrayWriter, HEADER_BYTES};
use super::file::IndexedFile;
use super::lines::for_each_block;
use crate::columns::{Table, Values};
use crate::counts::Counts;
use crate::digest::Digest;
use crate::error::RecordPosition;
use crate::input::{Block, Fault, Record};
use crate::storage::{Draft, Location};
use crate::store::{
    Access, Array, Blob, ChatSource, ColumnFile, ColumnsReceipt, Documents, Dtype, Groups, Holding, Metadata,
    SkippedRecord, Sources, TokenMaker, write_columns,
};
use crate::tokenize::{Encoding, Made, RecordEncoder, Scratch, types_in_files};
use crate::{Error, Result};

const LONG_RECORD_TOKENS: usize = 8192;
const NOT_CACHED: u64 = u64::MAX;
const COLUMNS: &str = "columns.parquet";
const SUMMARY: &str = "summary.json";

/// A document's row in `places.npy`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Entry {
    start: u64,
    end: u64,
    /// From 1.
    line: u64,
    /// Where its tokens start in `long_tokens.npy`.
    cached_at: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Summary {
    counts: Counts,
    content: Digest,
    skipped: Vec<(u64, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    columns: Option<ColumnsReceipt>,
}

#[derive(Default)]
struct Stretch {
    summary: Summary,
    lines: u64,
    entries: Vec<Entry>,
    ends: Vec<u64>,
    long_tokens: Vec<u32>,
    masks: Vec<u8>,
    values: Values,
    /// What is wrong with the last line.
    failure: Option<Error>,
}

/// The documents of `indices`' files, with their accounts and the records that were skipped.
/// `sources` are for one file that was made from others.
pub fn open_documents(
    indices: &[LineIndex],
    encoding: &Encoding,
    sources: Option<&Sources>,
) -> Result<(Documents, Counts, Vec<SkippedRecord>)> {
    let files: Vec<_> = indices.iter().map(|index| index.file.clone()).collect();
    let shape = encoding.shape_of_files(files.clone())?;
    encoding.try_on_files(&files, &shape, 0)?;
    let column_types = types_in_files(files, &encoding.settings.records, &shape);
    let recipe = encoding.recipe_with_types(&shape, &column_types);
    let key = format!("1-{}", recipe.key());
    let folders: Vec<_> = indices.iter().map(|index| index.folder.join(&key)).collect();
    for folder in &folders {
        Location::from(&**folder).make_folder()?;
    }
    let date = match folders.first() {
        Some(folder) if shape.is_chat() => agreed_date(&Location::from(&**folder), encoding.date())?,
        _ => 0,
    };
    let mut records = encoding.encoder(shape, date, crate::parallel::available_threads())?;
    records.column_types = column_types;
    let records = Arc::new(records);
    let mut parts = Vec::new();
    let mut counts = Counts::default();
    let mut skipped = Vec::new();
    for (index, folder) in indices.iter().zip(&folders) {
        let path = &index.file.path;
        let folder = folder.join(date.to_string());
        let summary = match Location::Disk(folder.join(SUMMARY)).read_if_present()? {
            Some(json) => serde_json::from_slice(&json).map_err(|error| Error::damaged(&folder, error))?,
            None => build(index, &folder, &records)?,
        };
        let mapped = Access::on_disk(true);
        let array = |name, dtype| {
            Ok::<_, Error>(Array {
                blob: Blob::found(&Location::Disk(folder.join(name)), Holding::Lookups, &mapped)?,
                start: HEADER_BYTES,
                dtype,
            })
        };
        let maker = Maker {
            file: IndexedFile::new(index),
            entries: array("places.npy", Dtype::Uint64)?,
            long_tokens: array("long_tokens.npy", Dtype::Uint32)?,
            records: records.clone(),
        };
        let masks = records.has_masks().then(|| array("masks.npy", Dtype::Uint8)).transpose()?;
        let columns = summary.columns.map(|columns| {
            let blob =
                Blob::expected(Location::Disk(folder.join(COLUMNS)), columns.file.size, Holding::Lookups, &mapped);
            ColumnFile::new(blob, records.columns.clone().into(), columns.types, summary.content.items())
        });
        let groups = if records.has_groups() { Groups::ByOrigin } else { Groups::None };
        let sources = sources.map(Sources::in_memory).unwrap_or_default();
        for (line, reason) in summary.skipped {
            let (file, line) = sources.behind((path, line))?;
            skipped.push((file.clone(), line, reason));
        }
        parts.push(Documents::made_on_demand(
            Box::new(maker),
            array("token_offsets.npy", Dtype::Uint64)?,
            masks,
            Metadata {
                columns,
                groups,
                feedback: records.shape.feedback(),
                is_appended: false,
                sources,
                chats: ChatSource::of(&recipe),
            },
            summary.content,
        )?);
        counts.add(&summary.counts);
    }
    if counts.documents == 0 {
        return Err(counts.no_documents());
    }
    let mut documents = Documents::concat(&parts.iter().collect::<Vec<_>>())?;
    documents.vocabulary = encoding.settings.vocabulary.clone();
    documents.check_column_types()?;
    Ok((documents, counts, skipped))
}

/// The date of the first process to come here, so that all ranks' templates see the same.
fn agreed_date(folder: &Location, own: i64) -> Result<i64> {
    let path = folder.join("date");
    if path.size()?.is_none() {
        Draft::with(folder, |out| write!(out, "{own}"))?.publish_new(&path)?;
    }
    serde_json::from_slice(&path.read_if_present()?.unwrap_or_default()).map_err(|error| Error::damaged(&path, error))
}

fn build(index: &LineIndex, folder: &Path, records: &RecordEncoder) -> Result<Summary> {
    let location = Location::from(folder);
    location.make_folder()?;
    let writer = |descriptor| ArrayWriter::new(folder, descriptor);
    let mut entries = writer("<i8")?;
    let mut offsets = writer("<i8")?;
    let mut long_tokens = writer("<u4")?;
    let mut masks = writer("|b1")?;
    let mut summary = Summary::default();
    let mut table = Table::new(&records.columns);
    let mut lines = 0;
    let spare = Mutex::new(Vec::new());
    offsets.extend(&[0u64])?;
    let encode = |block: &Block| {
        let mut scratch = spare.lock().pop().unwrap_or_default();
        let stretch = Stretch::of(block, records, &mut scratch);
        scratch.trim();
        spare.lock().push(scratch);
        Ok(stretch)
    };
    for_each_block(&index.file, records.options.max_record_bytes, encode, |mut stretch| {
        if let Err((document, cause)) = table.extend(stretch.values.iter()) {
            let position = RecordPosition::line(&index.file.path, lines + stretch.entries[document].line);
            return Err(Fault::late_change_of_type(&cause).at_record(position));
        }
        if let Some(error) = stretch.failure {
            return Err(error.at_record(RecordPosition::line(&index.file.path, lines + stretch.lines)));
        }
        for entry in &mut stretch.entries {
            entry.line += lines;
            entry.cached_at = entry.cached_at.saturating_add(long_tokens.count);
        }
        for end in stretch.ends.iter_mut() {
            *end += summary.counts.tokens;
        }
        summary.skipped.extend(stretch.summary.skipped.into_iter().map(|(line, reason)| (line + lines, reason)));
        summary.counts.add(&stretch.summary.counts);
        summary.content.append(stretch.summary.content);
        lines += stretch.lines;
        entries.extend::<u64>(bytemuck::cast_slice(&stretch.entries))?;
        offsets.extend(&stretch.ends)?;
        long_tokens.extend(&stretch.long_tokens)?;
        masks.extend(&stretch.masks)
    })?;
    let named = [
        (entries, "places.npy"),
        (offsets, "token_offsets.npy"),
        (long_tokens, "long_tokens.npy"),
        (masks, "masks.npy"),
    ];
    named.into_iter().try_for_each(|(array, name)| array.publish(&folder.join(name)))?;
    if table.rows() > 0 {
        let (bytes, receipt) = write_columns(&table, &table.types)?;
        Draft::with(&location, |out| out.write_all(&bytes))?.publish_new(&location.join(COLUMNS))?;
        summary.columns = Some(receipt);
    }
    location.sync_folder()?;
    Draft::with(&location, |out| Ok(serde_json::to_writer(out, &summary)?))?.publish_new(&location.join(SUMMARY))?;
    Ok(summary)
}

impl Stretch {
    fn of(block: &Block, records: &RecordEncoder, scratch: &mut Scratch) -> Self {
        let mut stretch = Self::default();
        let mut session = records.session(scratch);
        let mut start = block.first_byte.unwrap_or(0);
        for record in block.records() {
            let end = start + record.bytes().len() as u64;
            stretch.lines += 1;
            let keep = |Made { ids, mask, turn, values }: Made| {
                // Reading a later turn would cost all the turns of its record.
                let is_cached = ids.len() > LONG_RECORD_TOKENS || turn > 0;
                let cached_at = if is_cached { stretch.long_tokens.len() as u64 } else { NOT_CACHED };
                stretch.long_tokens.extend_from_slice(if is_cached { ids } else { &[] });
                stretch.entries.push(Entry { start, end, line: stretch.lines, cached_at });
                stretch.ends.push(stretch.ends.last().unwrap_or(&0) + ids.len() as u64);
                stretch.masks.extend_from_slice(mask.unwrap_or_default());
                stretch.summary.content.push_document(ids, mask);
                values.iter().for_each(|value| stretch.values.push(value));
            };
            match session.account_for(record, &mut stretch.summary.counts, keep) {
                Ok(()) => {}
                Err(fault) if records.options.skips(&fault) => {
                    stretch.summary.skipped.push((stretch.lines, fault.reason().into()))
                }
                Err(fault) => {
                    stretch.failure = Some(fault.error(record, records.shape.field()));
                    break;
                }
            }
            start = end + 1;
        }
        stretch
    }
}

struct Maker {
    file: IndexedFile,
    entries: Array,
    long_tokens: Array,
    records: Arc<RecordEncoder>,
}

impl Maker {
    fn entry(&self, document: u64) -> Result<Entry> {
        Ok(bytemuck::pod_read_unaligned(&self.entries.bytes(4 * document..4 * document + 4)?))
    }
}

impl TokenMaker for Maker {
    fn read(&self, document: u64, length: usize, start: usize, ids: &mut [i64]) -> Result<()> {
        let entry = self.entry(document)?;
        if entry.cached_at != NOT_CACHED {
            let first = entry.cached_at.saturating_add(start as u64);
            Dtype::Uint32.widen(&self.long_tokens.bytes(first..first.saturating_add(ids.len() as u64))?, ids);
            return Ok(());
        }
        let line = self.file.read(entry.start..entry.end)?;
        let mut found = None;
        let keep = |Made { ids: made, .. }: Made| {
            if found.is_none() {
                for (id, &made) in ids.iter_mut().zip(made.iter().skip(start)) {
                    *id = made.into();
                }
                found = Some(made.len());
            }
        };
        let made = self.records.session(&mut Scratch::default()).account_for(
            Record::Line(&line),
            &mut Counts::default(),
            keep,
        );
        if made.is_err() || found != Some(length) {
            return Err(IndexedFile::changed().at_record(RecordPosition::line(&self.file.path, entry.line)));
        }
        Ok(())
    }

    fn origin(&self, document: u64) -> Result<(&Location, u64)> {
        Ok((&self.file.path, self.entry(document)?.line))
    }
}
