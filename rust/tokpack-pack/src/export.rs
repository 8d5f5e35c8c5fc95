//! The bulk of other tools' formats: tokens and masks back to back, and Megatron's index.

use std::io::{BufWriter, Write};
use std::path::Path;

use tokpack_io::{Error, IoContext, Reason, Result, WritebackFile, cancel, parallel};
use tokpack_store::read_ahead::{self, Excerpt, Need};
use tokpack_store::{Documents, Dtype, index, with_integer};

use crate::pack::{Overflow, is_cut};

const CHUNK_TOKENS: usize = 1 << 14;

fn create(path: &Path) -> Result<BufWriter<WritebackFile>> {
    Ok(BufWriter::with_capacity(1 << 20, WritebackFile::create(path).io_context("write", path)?))
}

/// An id that `dtype` cannot hold is an error.
#[allow(clippy::unnecessary_cast)]
pub fn write_tokens(documents: &Documents, dtype: Dtype, path: &Path, masks: Option<&Path>) -> Result<()> {
    let mut out = create(path)?;
    let mut masks = masks.map(|path| create(path).map(|out| (out, path))).transpose()?;
    let mut buffer = vec![0; CHUNK_TOKENS];
    let mut bytes = Vec::new();
    cancel::begin_pass(documents.count());
    let mut scan = documents.scan(0..documents.count(), Need::IdsAndMask);
    for index in 0..documents.count() {
        let document = scan.get(index)?;
        for range in parallel::ranges(document.length(), CHUNK_TOKENS) {
            let ids = &mut buffer[..range.len()];
            document.read(range.start, ids)?;
            bytes.clear();
            with_integer!(dtype, Integer => {
                // The largest value is all ones, so the bits of all ids together tell whether they fit.
                if ids.iter().fold(0, |bits, &id| bits | id as u64) > Integer::MAX as u64 {
                    return Err(Error::store(Reason::NeedsOption, format!("document {index} has an id that does not fit in {dtype:?}. Pass a wider dtype")));
                }
                bytes.extend(ids.iter().flat_map(|&id| (id as Integer).to_le_bytes()));
            });
            out.write_all(&bytes).io_context("write", path)?;
            if let Some((out, path)) = &mut masks {
                bytes.clear();
                let mask = document.mask(range.clone())?.unwrap_or_default();
                bytes.extend(mask.iter().map(|&trained| u8::from(trained != 0)));
                bytes.resize(range.len(), 1);
                out.write_all(&bytes).io_context("write", path)?;
            }
        }
    }
    masks.iter_mut().try_for_each(|(out, path)| out.flush().io_context("write", path))?;
    out.flush().io_context("write", path)
}

pub fn write_index(path: &Path, dtype: Dtype, lengths: &[i64], marks: Option<&[u64]>) -> Result<()> {
    let narrow = |&length: &i64| {
        i32::try_from(length)
            .map_err(|_| Error::store(Reason::TooLong, format!("Megatron cannot hold a sequence of {length} tokens")))
    };
    let lengths = lengths.iter().map(narrow).collect::<Result<Vec<_>>>()?;
    let mut out = create(path)?;
    index::write(&mut out, dtype, &lengths, marks).and_then(|()| out.flush()).io_context("write", path)
}

/// The ids and masks of `pieces`, each a document, a start and a length, back to back.
/// `overflow` is the policy by which they were cut to `seq_len`.
pub fn gather(
    documents: &Documents,
    pieces: &[[i64; 3]],
    overflow: Overflow,
    seq_len: usize,
) -> Result<(Vec<i64>, Vec<bool>)> {
    let terminator = overflow.terminator(documents.vocabulary.eos_id)?;
    let excerpts = pieces.iter().map(|&[index, start, length]| Excerpt {
        documents,
        index: index as usize,
        tokens: start as usize..(start + length) as usize,
    });
    let _held = read_ahead::fetch(excerpts.clone(), Need::IdsAndMask)?;
    let tokens = pieces.iter().map(|&[_, _, length]| length as usize).sum();
    let mut ids = Vec::with_capacity(tokens);
    let mut trained = Vec::with_capacity(tokens);
    for Excerpt { index, tokens: piece, .. } in excerpts {
        let document = documents.get(index)?;
        let first = ids.len();
        ids.resize(first + piece.len(), 0);
        document.read(piece.start, &mut ids[first..])?;
        let mask = document.mask(piece.clone())?.unwrap_or_default();
        if let Some(terminator) = terminator
            && is_cut(piece.end, document.length(), seq_len)
        {
            terminator.of(documents, index).end(&mut ids[first..], &mask);
        }
        trained.extend(mask.iter().map(|&byte| byte != 0));
        trained.resize(ids.len(), true);
    }
    Ok((ids, trained))
}
