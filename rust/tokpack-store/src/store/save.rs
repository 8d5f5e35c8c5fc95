//! Writes any documents as a store.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::json;
use tokpack_io::{Digest, Error, Location, Part, Reason, Result, cancel, fingerprint, parallel};

use super::manifest::FileKind;
use super::migrate::is_earlier_save;
use super::open::side_file;
use super::origins::Origins;
use super::read_ahead::Need;
use super::shard::Contents;
use super::{
    Access, DocumentBatch, Documents, Dtype, Folder, History, Manifest, Receipt, Recipe, ShardLayout, ShardWriter,
    SkippedRecord, TokenColumn, TokenizerFiles, Vocabulary, first_lines, unify_types,
};
use crate::counts::Counts;

const BATCH_BYTES: usize = 4 << 20;
const GROUPS: &str = "groups";
const NO_PART: u64 = u64::MAX;

/// Writes `documents` to `root` in shards of about `unit_bytes`. If that store is there already, only
/// its damaged files are written again.
pub fn save(
    documents: &Documents,
    root: &Location,
    tokenizer: &TokenizerFiles,
    unit_bytes: u64,
    overwrite: bool,
) -> Result<()> {
    check_not_empty(documents, root)?;
    let finished = Folder::inspect(root, overwrite)?;
    let own_store =
        finished.as_ref().filter(|_| overwrite).map_or(Ok(None), |found| own_store(documents, root, found))?;
    documents.check_older_shards()?;
    let vocabulary = documents.vocabulary.clone();
    cancel::begin_pass(documents.count());
    let highest = documents.visit(|highest: &mut (u32, usize), index, _, contents| {
        *highest = (*highest).max((contents.ids.iter().copied().max().unwrap_or(0), index));
    })?;
    let (highest, at) = highest.into_iter().max().unwrap_or_default();
    if highest == u32::MAX {
        let text = format!("document {at} has an id outside 0 to 2^31 - 1, which a store cannot hold");
        return Err(Error::store(Reason::Unsupported, text));
    }
    let dtype = Dtype::for_vocabulary(vocabulary.size.unwrap_or(0).max(highest + 1));
    let names = documents.column_names();
    let token_columns = documents.token_columns();
    let must_store_groups = documents.has_groups() && !documents.has_pairs();
    let groups = must_store_groups.then(|| documents.distances_to_group_starts()).transpose()?;
    let recipe = recipe(documents, groups.as_deref(), unit_bytes)?;
    let counts = documents.counts()?;
    let is_same = |finished: &Manifest| finished.recipe == recipe || is_earlier_save(finished, &recipe, &counts);
    let units = cut(
        &documents.lengths()?,
        unit_bytes / (dtype.width() + TokenColumn::width_of_all(&token_columns) as u64),
        documents.has_pairs(),
    )?;
    let mut kept = Vec::new();
    if let Some(finished) = finished.as_ref().filter(|_| !overwrite) {
        kept = sound_units(documents, root, finished, is_same(finished))?;
        if kept.iter().all(Option::is_some) && finished.verify_tokenizer(root).is_ok() {
            return Ok(());
        }
        kept.retain(|_| finished.recipe == recipe);
    }
    let skipped = documents.skipped(usize::MAX)?;
    let folder = Folder::begin(root, &recipe, &[], overwrite || finished.is_some(), 0)?;
    let layout = ShardLayout {
        dtype,
        has_masks: documents.has_masks(),
        has_groups: groups.is_some(),
        columns: &names,
        token_columns: &token_columns,
    };
    cancel::begin_pass(documents.count());
    let mut receipts =
        parallel::try_map(units.into_iter().enumerate(), parallel::available_threads(), |(index, range)| {
            if let Some(Some(receipt)) = kept.get(index) {
                return kept_unit(receipt, dtype, &folder);
            }
            let indices: Vec<i64> = range.clone().map(|index| index as i64).collect();
            let groups = groups.as_ref().map_or(&[][..], |groups| &groups[range.clone()]);
            let skipped = if index == 0 { &skipped[..] } else { &[] };
            write_unit(&documents.select(&indices)?, range.start, groups, skipped, &layout, &folder, index)
        })?;
    carry_over(&counts, &mut receipts);
    let mut manifest = Manifest::new(recipe, dtype, vocabulary, receipts);
    unify_types(&mut manifest, 0, &folder)?;
    manifest.set_tokenizer((!tokenizer.is_empty()).then(|| folder.write_tokenizer(tokenizer)).transpose()?);
    cancel::check()?;
    match finished.as_ref().filter(|_| !overwrite).or(own_store) {
        Some(seen) => folder.finish_over(seen, &manifest),
        None => folder.finish(&manifest),
    }
}

pub(super) fn check_not_empty(documents: &Documents, root: &Location) -> Result<()> {
    if documents.count() == 0 {
        let text = format!("there are no documents to save, so {root} is left as it is. Check the filters");
        return Err(Error::store(Reason::NoDocuments, text).about(root));
    }
    Ok(())
}

/// Returns `found` if the documents are from that very store. It fails if that has changed since they were opened.
pub(super) fn own_store<'a>(
    documents: &Documents,
    root: &Location,
    found: &'a Manifest,
) -> Result<Option<&'a Manifest>> {
    let opened: Vec<_> = documents.provenance.stores.iter().filter(|store| store.root.is_same_place(root)).collect();
    if opened.iter().any(|store| store.is_pinned) {
        let text =
            format!("{root} holds the tokens of the saved view that these documents are from, which would be lost");
        return Err(Error::store(Reason::Exists, text).about(root).with_cure("Name another folder"));
    }
    if !opened.is_empty() && opened.iter().all(|store| store.opened_as != found.fingerprint) {
        let text =
            format!("{root} has changed since these documents were opened, and what it has gained would be lost");
        let cure = "Open it again and repeat the selection, or name another folder";
        return Err(Error::mismatch(Reason::Changed, text).about(root).with_cure(cure));
    }
    Ok((!opened.is_empty()).then_some(found))
}

/// Returns the receipts of a store that has these documents, with None for each that is damaged. It fails if they came
/// from elsewhere, or the store is another.
fn sound_units<'a>(
    documents: &Documents,
    root: &Location,
    finished: &'a Manifest,
    is_same: bool,
) -> Result<Vec<Option<&'a Receipt>>> {
    let refuse = |difference: &str| {
        Err(Folder::mismatch(root, finished, Reason::Exists, "already holds a store", &[difference.into()]))
    };
    if !is_same {
        return refuse("it was made in another way");
    }
    let mut units = Vec::new();
    let mut indices = 0..0;
    for (unit, parts) in finished.units.iter().zip(first_lines(finished)) {
        indices = indices.end..indices.end + unit.counts.documents as usize;
        let is_intact = unit.is_intact(root, finished.dtype)?;
        if is_intact {
            let runs = side_file(root, unit, FileKind::Origins, &Access::on_disk(true)).downloaded()?;
            let origins = Origins::Runs { runs, parts };
            for (index, number) in indices.clone().zip(0..) {
                if origins.of(number)? != documents.origin(index)? {
                    return refuse("its documents are equal, but came from other files or lines");
                }
            }
        }
        units.push(is_intact.then_some(unit));
    }
    Ok(units)
}

/// Returns the receipt of a unit that stays, as [`write_unit`] would give it.
fn kept_unit(receipt: &Receipt, dtype: Dtype, folder: &Folder) -> Result<Receipt> {
    let Counts { documents, tokens, .. } = receipt.counts;
    let counts = Counts { records: documents, documents, tokens, ..Counts::default() };
    let mut kept = Receipt { counts, ..receipt.clone() };
    folder.add_checksums(&mut kept, dtype).map(|()| kept)
}

/// Makes the units' counts add up to `accounts`. The first unit takes the records that were left out.
fn carry_over(accounts: &Counts, receipts: &mut [Receipt]) {
    let Some((first, others)) = receipts.split_first_mut() else { return };
    let mut records = accounts.records;
    for other in others {
        other.counts.records = other.counts.records.min(records);
        records -= other.counts.records;
    }
    first.counts =
        Counts { records, documents: first.counts.documents, tokens: first.counts.tokens, ..accounts.clone() };
}

/// Lists what decides a saved store, by the rules in `tokenize::recipe`.
fn recipe(documents: &Documents, groups: Option<&[u64]>, unit_bytes: u64) -> Result<Recipe> {
    let Vocabulary {
        size,
        eos_id,
        bos_id,
        pad_id,
        tokenizer,
        tokenizer_config,
        tokenizer_name: _,
        tokenizer_revision: _,
    } = &documents.vocabulary;
    let vocabulary =
        json!({"size": size, "eos_id": eos_id, "bos_id": bos_id, "pad_id": pad_id, "tokenizer": tokenizer});
    let mut recipe = Recipe::from([
        ("content", json!(documents.fingerprint()?)),
        ("vocabulary", vocabulary),
        ("unit_bytes", json!(unit_bytes)),
    ]);
    recipe.extend(tokenizer_config.as_ref().map(|changes| ("tokenizer_config", json!(changes))));
    let history = &documents.provenance.history;
    recipe.extend((*history != History::default()).then(|| (Recipe::HISTORY, json!(history))));
    recipe.extend(groups.map(|groups| (GROUPS, json!(fingerprint(bytemuck::cast_slice(groups))))));
    recipe.extend(documents.feedback().shape().map(|shape| (Recipe::SAVED_SHAPE, json!(shape))));
    let names = documents.column_names();
    if !names.is_empty() {
        let values = names.iter().map(|name| fingerprint_of_column(documents, name)).collect::<Result<Vec<_>>>()?;
        recipe.extend([(Recipe::KEEP, json!(names)), ("columns", json!(values))]);
    }
    let token_columns = documents.token_columns();
    if !token_columns.is_empty() {
        let values = fingerprint_of_token_columns(documents, &token_columns)?;
        recipe.extend([(Recipe::TOKEN_COLUMNS, json!(token_columns)), ("token_values", json!(values))]);
    }
    Ok(recipe)
}

pub(super) fn fingerprint_of_token_columns(documents: &Documents, columns: &[TokenColumn]) -> Result<String> {
    let digests =
        parallel::try_map(parallel::ranges(documents.count(), 256), parallel::available_threads(), |indices| {
            cancel::check()?;
            let (mut digest, mut records) = (Digest::default(), Vec::new());
            for index in indices {
                documents.read_token_records(columns, index, &mut records)?;
                digest.push_record(&records);
            }
            Ok::<_, Error>(digest)
        })?;
    Ok(Digest::from_iter(digests).fingerprint())
}

pub(super) fn fingerprint_of_column(documents: &Documents, name: &str) -> Result<String> {
    let mut digest = Digest::default();
    for value in documents.column(name)?.values.iter() {
        digest.push_record(&value.hash().to_le_bytes());
    }
    Ok(digest.fingerprint())
}

/// Cuts the documents into units of at least `unit_tokens`, and never between the two of a pair.
fn cut(lengths: &[i64], unit_tokens: u64, has_pairs: bool) -> Result<Vec<Range<usize>>> {
    let mut units = Vec::new();
    let mut start = 0;
    let mut tokens = 0;
    for (index, &length) in lengths.iter().enumerate() {
        if length as usize > DocumentBatch::LONGEST_DOCUMENT {
            let text = format!("document {index} has {length} tokens, and a store holds up to 2^31 - 1 in one");
            return Err(Error::store(Reason::TooLong, text));
        }
        tokens += length as u64;
        let is_within_a_pair = has_pairs && index % 2 == 0;
        if tokens >= unit_tokens && !is_within_a_pair || index + 1 == lengths.len() {
            units.push(start..index + 1);
            start = index + 1;
            tokens = 0;
        }
    }
    Ok(units)
}

/// Writes all of `documents`, of which the first is number `first` of the store.
fn write_unit(
    documents: &Documents,
    first: usize,
    groups: &[u64],
    skipped: &[SkippedRecord],
    layout: &ShardLayout,
    folder: &Folder,
    index: usize,
) -> Result<Receipt> {
    let &ShardLayout { dtype, has_masks, .. } = layout;
    let columns = layout.columns.iter().map(|name| documents.column(name)).collect::<Result<Vec<_>>>()?;
    let range = 0..documents.count();
    let mut writer = ShardWriter::new(folder, layout)?;
    let mut batch = DocumentBatch::default();
    let mut contents = Contents::default();
    let mut token_values = Vec::new();
    let mut receipt = Receipt::default();
    let mut parts = HashMap::new();
    receipt.counts.records = range.len() as u64;
    let mut count_line_of = |path| {
        let part = *parts.entry(path).or_insert_with(|| {
            receipt.parts.push(Part::named(Location::clone(path)));
            receipt.lines.push(0);
            receipt.parts.len() - 1
        });
        receipt.lines[part] += 1;
        part
    };
    let mut scan = documents.scan(range.clone(), Need::IdsAndMask);
    for number in range.clone() {
        let document = scan.get(number)?;
        contents.load(&document)?;
        if has_masks {
            contents.require_mask();
        }
        let origin = document
            .origin()?
            .map_or((NO_PART, (first + number) as u64), |(path, line)| (count_line_of(path) as u64, line - 1));
        batch.push(dtype, &contents.ids, contents.mask(), origin);
        let values = columns.iter().map(|column| column.values.get(number));
        documents.read_token_records(layout.token_columns, number, &mut token_values)?;
        batch.describe(values, &token_values, groups.get(number).copied().unwrap_or(0));
        if batch.bytes() >= BATCH_BYTES || number + 1 == range.end {
            writer.reserve_slot(&batch, 0).expect("a column has one type").write(&batch)?;
            batch.clear();
        }
    }
    for (path, line, reason) in skipped {
        writer.list_skipped(count_line_of(path), line - 1, reason);
    }
    writer.publish(folder, index, receipt)
}
