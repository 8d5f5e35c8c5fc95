//! Reads every byte of some documents' files, and compares their boundaries with what a scan for EOS finds.

use serde::Serialize;
use tokpack_encode::Format;
use tokpack_io::{Digest, Error, Location, Result, cancel, fingerprint, parallel};

use super::folder::tokenizer_path;
use super::foreign::scan_array;
use super::manifest::FileKind;
use super::open::read_checked;
use super::shard::{Bounds, Shard};
use super::{Access, Documents, Dtype, Receipt, Store, Vocabulary};

#[derive(Default, Serialize)]
pub struct Verification {
    pub documents: u64,
    pub tokens: u64,
    pub highest_id: u32,
    /// How many shards had a checksum to compare with.
    pub checksums: u64,
    /// None if the EOS id is unknown.
    pub scan: Option<ScanCost>,
}

/// What a trainer would get wrong if it searched each file for EOS.
#[derive(Default, Serialize)]
pub struct ScanCost {
    /// Documents at whose end the scan finds no boundary.
    pub documents_unterminated: u64,
    /// Documents inside which it finds one.
    pub documents_cut: u64,
    /// Documents that it joins to the one before, and their tokens.
    pub documents_fused: u64,
    pub tokens_fused: u64,
    /// What follows a file's last boundary. With a `seq_len`, also what is lost when each document
    /// that the scan finds is cut to it, and would have been kept on the stored boundaries.
    pub documents_lost: u64,
    pub tokens_lost: u64,
    /// The first few unterminated documents.
    pub examples: Vec<u64>,
}

/// Checks every file of the stores and shards that these documents draw on, and counts what a scan for EOS would lose.
pub fn verify(documents: &Documents, seq_len: Option<u64>) -> Result<Verification> {
    let vocabulary = &documents.vocabulary;
    let mut report = Verification { scan: vocabulary.eos_id.map(|_| ScanCost::default()), ..Verification::default() };
    for store in &documents.provenance.stores {
        store.verify_side_files()?;
    }
    cancel::begin_pass(documents.without_selection().count());
    for shard in &documents.shards {
        cancel::check()?;
        if let Bounds::Index(index) = &shard.bounds {
            index.check()?;
        }
        let path = shard.tokens.blob.path();
        let alone = Documents::new(vec![shard.clone()], vocabulary.clone());
        let chunks = alone.visit(|(digest, highest): &mut (Digest, (u32, usize)), index, _, contents| {
            digest.push_document(&contents.ids, contents.mask());
            let id = contents.ids.iter().copied().max().unwrap_or(0);
            *highest = if id > highest.0 { (id, index) } else { *highest };
        })?;
        let (highest, at) = chunks.iter().map(|(_, highest)| *highest).max().unwrap_or_default();
        if shard.content.is_some_and(|expected| expected != chunks.iter().map(|(digest, _)| *digest).collect()) {
            let files = if shard.masks.is_some() { "its tokens, or their masks, do" } else { "its tokens do" };
            return Err(Error::damaged(path, format!("{files} not have the checksum in the manifest")));
        }
        match vocabulary.size {
            _ if highest == u32::MAX => {
                return Err(Error::damaged(path, format!("its document {at} has an id outside 0 to 2^31 - 1")));
            }
            Some(size) if highest >= size => {
                let text = format!("its document {at} has the id {highest}, beyond the vocabulary of {size}");
                return Err(Error::damaged(path, text));
            }
            _ => {}
        }
        let lengths = alone.lengths()?;
        if let Some(cost) = &mut report.scan {
            compare_with_scan(shard, &lengths, vocabulary, seq_len.unwrap_or(u64::MAX), report.documents, cost)?;
        }
        report.documents += shard.documents();
        report.tokens += lengths.iter().sum::<i64>() as u64;
        report.highest_id = report.highest_id.max(highest);
        report.checksums += u64::from(shard.content.is_some());
    }
    Ok(report)
}

/// The folder has one main file, of any of the formats.
fn verify_tokenizer(folder: &Location, expected: &str) -> Result<()> {
    for path in Format::ALL.map(|format| folder.join(format.file_name())) {
        match path.read_if_present()? {
            Some(file) if fingerprint(&file) == expected => return Ok(()),
            Some(_) => return Err(Error::damaged(&path, "its checksum is not the one in the manifest")),
            None => {}
        }
    }
    Err(Error::damaged(folder, "the tokenizer's main file is missing"))
}

impl Store {
    /// Checks the files that hold no tokens.
    fn verify_side_files(&self) -> Result<()> {
        let Self { root, manifest, .. } = self;
        let verify = |unit: &Receipt| cancel::check().and_then(|()| unit.verify_side_files(root));
        parallel::try_map(manifest.units.iter(), root.concurrency(), verify)?;
        match manifest.tokenizer_folder.as_ref().zip(manifest.vocabulary.tokenizer.as_ref()) {
            Some((name, expected)) => verify_tokenizer(&tokenizer_path(root, name), expected),
            None => Ok(()),
        }
    }
}

impl Receipt {
    fn verify_side_files(&self, root: &Location) -> Result<()> {
        let mut files = FileKind::ALL.into_iter().filter_map(|kind| Some((kind, self.side_file(kind)?)));
        files.try_for_each(|(kind, file)| read_checked(&self.path(root, kind), file).map(drop))
    }

    /// Whether all of the unit's files have their checksums. It reads every byte.
    pub fn is_intact(&self, root: &Location, dtype: Dtype) -> bool {
        let verify_tokens = || {
            let shard = super::open::shard(root, self, Vec::new(), dtype, &Access::on_disk(true));
            verify(&Documents::new(vec![shard.into()], Vocabulary::default()), None)
        };
        self.verify_side_files(root).is_ok() && (self.counts.documents == 0 || verify_tokens().is_ok())
    }
}

/// Adds to `cost` what a trainer would cut, fuse or lose if it found this shard's documents by their EOS.
fn compare_with_scan(
    shard: &Shard,
    lengths: &[i64],
    vocabulary: &Vocabulary,
    seq_len: u64,
    first: u64,
    cost: &mut ScanCost,
) -> Result<()> {
    const MAX_EXAMPLES: usize = 20;
    let tokens = &shard.tokens;
    let mut last = [-1];
    let mut found = scan_array(tokens, vocabulary)?;
    if let Some(at) = tokens.count().checked_sub(1) {
        tokens.dtype.widen(&tokens.bytes(at..at + 1)?, &mut last);
        // Trainers drop an unterminated tail.
        found.truncate(found.len() - usize::from(Some(last[0]) != vocabulary.eos_id.map(i64::from)));
    }
    // The scanned document that the current token is in.
    let mut current = 0;
    let mut span = 0..0;
    for (&length, number) in lengths.iter().zip(0..) {
        span = span.end..span.end + length as u64;
        if span.is_empty() {
            continue;
        }
        let is_fused = found[current] < span.start;
        let kept_end = span.end.min(span.start.saturating_add(seq_len));
        let mut kept = 0;
        let mut inner_ends = 0;
        while let Some(&end) = found.get(current + 1) {
            let survives =
                found[current].max(span.start)..end.min(found[current].saturating_add(seq_len)).min(kept_end);
            kept += survives.end.saturating_sub(survives.start);
            inner_ends += u64::from(end < span.end);
            current += usize::from(end <= span.end);
            if end >= span.end {
                break;
            }
        }
        if found[current] != span.end {
            cost.documents_unterminated += 1;
            if cost.examples.len() < MAX_EXAMPLES {
                cost.examples.push(first + number);
            }
        }
        cost.documents_cut += u64::from(inner_ends > 0);
        cost.documents_fused += u64::from(is_fused);
        cost.tokens_fused += if is_fused { span.end - span.start } else { 0 };
        cost.documents_lost += u64::from(kept == 0);
        cost.tokens_lost += kept_end - span.start - kept;
    }
    Ok(())
}
