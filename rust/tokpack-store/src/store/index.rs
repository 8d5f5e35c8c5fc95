//! Megatron's `.idx` file. Its arrays are not aligned, so every entry is read as bytes.

use std::io::{self, Write};
use std::ops::Range;

use tokpack_io::remote::RangeRequests;
use tokpack_io::{Error, Result};

use super::Dtype;
use super::blob::Blob;

const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
const HEADER_BYTES: u64 = 34;
const CODES: [(u8, Dtype); 6] =
    [(1, Dtype::Uint8), (2, Dtype::Int8), (3, Dtype::Int16), (4, Dtype::Int32), (5, Dtype::Int64), (8, Dtype::Uint16)];

/// The size of an index with one sequence for each document.
pub fn size(documents: u64) -> u64 {
    documents.saturating_mul(20).saturating_add(HEADER_BYTES + 8)
}

/// `marks` has the first sequence of each document, and then their number. Without it, each is a document.
pub fn write(out: &mut dyn Write, dtype: Dtype, lengths: &[i32], marks: Option<&[u64]>) -> io::Result<()> {
    let code = CODES.iter().find(|(_, known)| *known == dtype).ok_or(io::ErrorKind::InvalidInput)?.0;
    let count = lengths.len() as u64;
    let mark_count = marks.map_or(count + 1, |marks| marks.len() as u64);
    let header = [MAGIC, &1u64.to_le_bytes()[..], &[code], &count.to_le_bytes(), &mark_count.to_le_bytes()];
    out.write_all(&header.concat())?;
    out.write_all(bytemuck::cast_slice(lengths))?;
    let mut end = 0;
    let starts = lengths.iter().map(|&length| {
        let start = end;
        end += length as u64 * dtype.width();
        start
    });
    write_words(out, starts)?;
    match marks {
        Some(marks) => out.write_all(bytemuck::cast_slice(marks)),
        None => write_words(out, 0..=count),
    }
}

fn write_words(out: &mut dyn Write, mut words: impl Iterator<Item = u64>) -> io::Result<()> {
    let mut chunk = Vec::new();
    loop {
        chunk.clear();
        chunk.extend(words.by_ref().take(8192));
        if chunk.is_empty() {
            return Ok(());
        }
        out.write_all(bytemuck::cast_slice(&chunk))?;
    }
}

/// What a whole, consistent index says.
#[derive(Debug)]
pub struct Summary {
    pub dtype: Dtype,
    pub documents: u64,
    pub tokens: u64,
    /// The documents' token offsets, unless each is one sequence.
    pub offsets: Option<Vec<u64>>,
}

/// Checks a Megatron `.idx` file, and returns what it holds, or what is wrong with it.
pub fn parse(bytes: &[u8]) -> std::result::Result<Summary, String> {
    let Some((header, body)) =
        bytes.split_first_chunk::<{ HEADER_BYTES as usize }>().filter(|_| bytes.starts_with(MAGIC))
    else {
        return Err("it does not begin with the header of a Megatron index".into());
    };
    let word = |at: usize| bytemuck::pod_read_unaligned::<u64>(&header[at..at + 8]);
    let version = word(9);
    let code = header[17];
    let sequences = word(18);
    let marks = word(26);
    if version != 1 {
        return Err(format!("it has version {version}, and Megatron writes only version 1"));
    }
    let dtype = CODES
        .iter()
        .find(|(known, _)| *known == code)
        .ok_or(format!("its type code {code} is not that of an integer"))?
        .1;
    let needed = u128::from(sequences) * 12 + u128::from(marks) * 8;
    if needed > body.len() as u128 || marks == 0 {
        return Err(format!(
            "it has {} bytes, which cannot hold {sequences} sequences and {marks} document marks",
            bytes.len()
        ));
    }
    let (lengths, rest) = body[..needed as usize].split_at(4 * sequences as usize);
    let (starts, marks) = rest.split_at(8 * sequences as usize);
    let starts = starts.as_chunks().0;
    let marks = marks.as_chunks().0;
    let mut end = 0u64;
    for (sequence, (length, start)) in lengths.as_chunks().0.iter().zip(starts).enumerate() {
        let length = i32::from_le_bytes(*length);
        let start = u64::from_le_bytes(*start);
        if length < 0 || start != end {
            return Err(format!(
                "sequence {sequence} has length {length} at byte {start}, but the one before ends at {end}"
            ));
        }
        end = end.saturating_add(length as u64 * dtype.width());
    }
    let mark_values = || marks.iter().map(|mark| u64::from_le_bytes(*mark));
    if mark_values().next() != Some(0) || mark_values().next_back() != Some(sequences) || !mark_values().is_sorted() {
        return Err(format!("its document marks do not rise from 0 to its {sequences} sequences"));
    }
    let offset = |mark: u64| starts.get(mark as usize).map_or(end, |start| u64::from_le_bytes(*start)) / dtype.width();
    let offsets = (!mark_values().eq(0..=sequences)).then(|| mark_values().map(offset).collect());
    Ok(Summary { dtype, documents: marks.len() as u64 - 1, tokens: end / dtype.width(), offsets })
}

/// An index with one sequence for each document, read entry by entry.
pub(super) struct Index {
    pub blob: Blob,
    pub dtype: Dtype,
    pub documents: u64,
    pub tokens: u64,
}

impl Index {
    /// The tokens of a document. Its length must agree with both neighbouring starts.
    #[inline]
    pub fn span(&self, document: u64) -> Result<Range<u64>> {
        let shift = self.dtype.width().trailing_zeros();
        let in_tokens = |start: [u8; 8]| u64::from_le_bytes(start) >> shift;
        let place = self.place_of_start(document);
        // Both starts are one read, which in a bucket is one request.
        let (start, end) = if document + 1 == self.documents {
            (in_tokens(self.blob.array(place)?), self.tokens)
        } else {
            let [own, next] = bytemuck::cast::<[u8; 16], [[u8; 8]; 2]>(self.blob.array(place)?);
            (in_tokens(own), in_tokens(next))
        };
        let length = u32::from_le_bytes(self.blob.array(self.place_of_length(document))?);
        if end > self.tokens || end.checked_sub(start) != Some(length.into()) {
            return Err(Error::damaged(
                self.blob.path(),
                format!("the start and length of document {document} disagree"),
            ));
        }
        Ok(start..end)
    }

    /// Lists what [`Self::span`] reads.
    pub fn want(&self, document: u64, wanted: &mut RangeRequests) {
        self.blob.want(self.place_of_length(document)..self.place_of_length(document + 1), wanted);
        self.blob.want(self.place_of_start(document)..self.place_of_start(document + 2), wanted);
    }

    #[inline]
    fn place_of_length(&self, document: u64) -> u64 {
        HEADER_BYTES + 4 * document
    }

    #[inline]
    fn place_of_start(&self, document: u64) -> u64 {
        HEADER_BYTES + 4 * self.documents + 8 * document
    }

    /// Returns where a document's length is, if it is mapped and known to be sound.
    #[inline]
    pub fn length_at_hand(&self, document: u64) -> Option<&[u8; 4]> {
        self.blob.at_hand(self.place_of_length(document)..self.place_of_length(document + 1))?.first_chunk()
    }

    pub fn lengths(&self, lengths: &mut [i64]) -> Result<()> {
        Dtype::Int32.widen(&self.blob.read(HEADER_BYTES..HEADER_BYTES + 4 * self.documents)?, lengths);
        if lengths.iter().any(|&length| length < 0) || lengths.iter().sum::<i64>() as u64 != self.tokens {
            return Err(Error::damaged(
                self.blob.path(),
                format!("its lengths do not add up to {} tokens", self.tokens),
            ));
        }
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        let found =
            parse(&self.blob.read(0..self.blob.size())?).map_err(|fault| Error::damaged(self.blob.path(), fault))?;
        if (found.dtype, found.documents, found.tokens, found.offsets)
            != (self.dtype, self.documents, self.tokens, None)
        {
            return Err(Error::damaged(self.blob.path(), "its header disagrees with the manifest"));
        }
        Ok(())
    }
}
