//! Other tools' token files, opened in place. The caller says which files belong together.

use std::io::Read;

use serde::Deserialize;
use tokpack_io::{Error, Location, Reason, Result, cancel, parallel};

use super::blob::Blob;
use super::index::{self, Index};
use super::origins::Origins;
use super::raw_file::{Access, FileRole};
use super::scan::scan_bytes;
use super::shard::{Array, Bounds, Shard};
use super::{Documents, Dtype, Vocabulary, raw_checks};

/// A file is searched for EOS this many tokens at a time, since one that is not mapped is read into memory.
const SCAN_TOKENS: usize = 1 << 25;

type Parsed<T> = std::result::Result<T, String>;

pub struct TokenFile {
    pub tokens: ArrayFile,
    /// Megatron's index gives it. For headerless files, stored boundaries can.
    pub dtype: Option<Dtype>,
    pub boundaries: Option<(BoundaryFormat, Location)>,
    pub masks: Option<ArrayFile>,
}

/// A path, and the size of the header before the array.
pub type ArrayFile = (Location, u64);

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BoundaryFormat {
    Megatron,
    /// Lines of `start,end` in gzip.
    Olmo,
    /// The end of each document as a u64.
    Datatrove,
}

/// Where documents end. With `Scan` or `File`, stored boundaries only tell the type of the ids.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Boundaries {
    Auto,
    Stored,
    Scan,
    /// Each file is one document.
    File,
}

pub fn open(files: &[TokenFile], vocabulary: Vocabulary, wanted: Boundaries, access: &Access) -> Result<Documents> {
    let shards = parallel::try_map(files.iter(), parallel::available_threads(), |file| {
        cancel::check()?;
        open_file(file, &vocabulary, wanted, access)
    })?;
    let is_scanned = |file: &TokenFile| wanted == Boundaries::Scan || file.boundaries.is_none();
    if let Some(eos_id) = vocabulary.eos_id.filter(|_| wanted != Boundaries::File) {
        let scanned = files.iter().zip(&shards).filter(|(file, _)| is_scanned(file));
        raw_checks::require_an_eos(scanned.map(|(_, shard)| shard), eos_id)?;
    }
    Ok(Documents::new(shards.into_iter().map(Into::into).collect(), vocabulary))
}

/// Opens another tool's token file as a shard, with boundaries from its index or from a scan for EOS.
fn open_file(file: &TokenFile, vocabulary: &Vocabulary, wanted: Boundaries, access: &Access) -> Result<Shard> {
    let scan = matches!(wanted, Boundaries::Scan | Boundaries::File);
    let path = &file.tokens.0;
    let start = file.tokens.1;
    let blob = Blob::found(path, FileRole::Bulk, access)?;
    let bytes = blob.size().saturating_sub(start);
    let boundaries = file
        .boundaries
        .as_ref()
        .filter(|(format, _)| !scan || file.dtype.is_none() || *format == BoundaryFormat::Megatron);
    let stored = boundaries.map(|(format, at)| read_boundaries(*format, at, bytes, access)).transpose()?;
    let dtype = match (&stored, file.dtype) {
        (Some((_, _, Some(recorded))), Some(given)) if *recorded != given => {
            return Err(Error::argument(format!("{path} holds {recorded:?}, not {given:?}. Leave dtype out")));
        }
        (Some((_, _, Some(dtype))), _) => *dtype,
        (_, Some(dtype)) => dtype,
        (stored, None) => [Dtype::Uint16, Dtype::Uint32, Dtype::Uint8, Dtype::Uint64]
            .into_iter()
            .find(|dtype| {
                stored.as_ref().is_some_and(|(_, tokens, _)| tokens.checked_mul(dtype.width()) == Some(bytes))
            })
            .ok_or_else(|| {
                let reason =
                    if stored.is_some() { "its boundaries end elsewhere than its bytes" } else { "it has no header" };
                Error::store(
                    Reason::NeedsOption,
                    format!("the type of the ids in {path} is unknown: {reason}. Pass dtype (--dtype)"),
                )
                .about(path)
            })?,
    };
    let tokens = Array { blob, start, dtype };
    if bytes % dtype.width() != 0 {
        let text = format!("its {bytes} bytes are not a whole number of {}-byte ids", dtype.width());
        return Err(Error::damaged(path, text));
    }
    if stored.is_none() && start == 0 {
        raw_checks::require_a_fitting_type(&tokens)?;
    }
    let bounds = match stored.zip(boundaries).filter(|_| !scan) {
        Some(((bounds, end, _), _)) if end == tokens.count() => bounds,
        Some(((_, end, _), (_, at))) => {
            let fault = format!("its documents end at token {end}, but {path} has {} tokens", tokens.count());
            return Err(Error::damaged(at, fault));
        }
        None if wanted == Boundaries::File => Bounds::Offsets(vec![0, tokens.count()]),
        None => Bounds::Offsets(scan_array(&tokens, vocabulary)?),
    };
    let masks = file.masks.as_ref().map(|(at, start)| {
        let masks = Array { blob: Blob::found(at, FileRole::Bulk, access)?, start: *start, dtype: Dtype::Uint8 };
        if masks.count() == tokens.count() {
            Ok(masks)
        } else {
            Err(Error::damaged(at, format!("it has {} entries for {} tokens", masks.count(), tokens.count())))
        }
    });
    let is_megatron = !scan && boundaries.is_some_and(|(format, _)| *format == BoundaryFormat::Megatron);
    let masks = masks.transpose()?;
    let origins = Origins::File(path.clone());
    Ok(Shard { is_megatron, ..Shard::new(tokens, bounds, masks, origins) })
}

/// The boundaries, the token at which they end, and the type of the ids if the file records it.
fn read_boundaries(
    format: BoundaryFormat,
    path: &Location,
    token_bytes: u64,
    access: &Access,
) -> Result<(Bounds, u64, Option<Dtype>)> {
    let blob = Blob::found(path, FileRole::Lookups, access)?;
    let bytes = blob.read(0..blob.size())?;
    let damaged = |fault| Error::damaged(path, fault);
    let offsets = match format {
        BoundaryFormat::Megatron => {
            let index::Summary { dtype, documents, tokens, offsets } = index::parse(&bytes).map_err(damaged)?;
            drop(bytes);
            let bounds = offsets.map_or(Bounds::Index(Index { blob, dtype, documents, tokens }), Bounds::Offsets);
            return Ok((bounds, tokens, Some(dtype)));
        }
        BoundaryFormat::Olmo => parse_olmo(flate2::read::MultiGzDecoder::new(&*bytes), token_bytes).map_err(damaged)?,
        BoundaryFormat::Datatrove => parse_datatrove(&bytes).map_err(damaged)?,
    };
    let end = offsets.last().copied().unwrap_or(0);
    Ok((Bounds::Offsets(offsets), end, None))
}

/// `max_tokens` bounds the work, in case the file expands without end.
pub fn parse_olmo(text: impl Read, max_tokens: u64) -> Parsed<Vec<u64>> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .from_reader(text.take(max_tokens.saturating_mul(256).saturating_add(1 << 20)));
    let mut offsets = vec![0];
    let mut end = 0;
    let mut record = csv::ByteRecord::new();
    while reader.read_byte_record(&mut record).map_err(|error| error.to_string())? {
        let line = record.position().map_or(0, csv::Position::line);
        let number = |column| std::str::from_utf8(record.get(column)?).ok()?.trim().parse::<u64>().ok();
        match number(0).zip(number(1)) {
            Some((start, next)) if start == end && next >= start => end = next,
            Some((start, next)) => {
                return Err(format!("line {line} is {start},{next}, but the document before ends at {end}"));
            }
            None => return Err(format!("line {line} does not begin with `start,end` in tokens")),
        }
        offsets.push(end);
    }
    if reader.get_ref().limit() == 0 {
        return Err("it is far too long for its token file".into());
    }
    Ok(offsets)
}

pub fn parse_datatrove(bytes: &[u8]) -> Parsed<Vec<u64>> {
    let (ends, []) = bytes.as_chunks() else {
        return Err(format!("its {} bytes are not a whole number of offsets", bytes.len()));
    };
    let offsets: Vec<u64> = std::iter::once(0).chain(ends.iter().map(|end| u64::from_le_bytes(*end))).collect();
    match offsets.windows(2).position(|pair| pair[0] > pair[1]) {
        Some(document) => Err(format!("document {document} ends before it starts")),
        None => Ok(offsets),
    }
}

/// The boundaries that a search for EOS finds.
pub(super) fn scan_array(tokens: &Array, vocabulary: &Vocabulary) -> Result<Vec<u64>> {
    let path = tokens.blob.path();
    let eos = vocabulary.eos_id.ok_or_else(|| {
        Error::store(Reason::NeedsOption, format!("{path} must be scanned for boundaries. Pass eos_id (--eos-id)"))
            .about(path)
    })?;
    let bos = vocabulary.bos_id.map(i128::from);
    let type_name = format!("the type of {path}");
    let mut offsets = vec![0];
    for range in parallel::ranges(tokens.count() as usize, SCAN_TOKENS) {
        cancel::check()?;
        // With the next token, which tells whether a BOS follows the last. The end of the part is then no boundary.
        let part = range.start as u64..tokens.count().min(range.end as u64 + 1);
        let found = scan_bytes(&tokens.bytes(part.clone())?, tokens.dtype, eos.into(), bos, &type_name)?;
        offsets.extend(found[1..].iter().map(|end| part.start + end).filter(|&end| end < part.end));
    }
    offsets.extend(Some(tokens.count()).filter(|&end| end > 0));
    Ok(offsets)
}
