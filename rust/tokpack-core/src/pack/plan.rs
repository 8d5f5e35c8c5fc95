//! Which piece of which document goes where.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::histogram::{Tally, lower_bound};
use super::{ALGORITHM, Binding, Options};
use crate::digest::fingerprint;
use crate::{Result, memory};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub documents: u64,
    pub packs: u64,
    pub tokens_in: u64,
    pub tokens_packed: u64,
    pub tokens_dropped: u64,
    /// Those of the dropped that are in pieces with nothing to learn.
    pub tokens_untrained: u64,
    /// Only packs made elsewhere can hold a token twice.
    pub tokens_repeated: u64,
    pub padding: u64,
    pub documents_split: u64,
    pub documents_truncated: u64,
    /// Those of which no token is packed: empty, too long, or with nothing to learn.
    pub documents_dropped: u64,
    pub documents_untrained: u64,
    pub lower_bound: u64,
    pub efficiency: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub algorithm: u64,
    pub options: Options,
    pub binding: Binding,
    pub stats: Stats,
    pub pieces: u64,
    pub fingerprint: String,
}

/// Pack `p` holds pieces `offsets[p]..offsets[p + 1]`.
#[derive(Clone, Copy)]
pub struct Arrays<'a> {
    pub offsets: &'a [i64],
    pub documents: &'a [i64],
    pub starts: &'a [i32],
    pub lengths: &'a [i32],
}

impl<'a> Arrays<'a> {
    pub fn packs(self) -> usize {
        self.offsets.len() - 1
    }

    /// Each piece's document and tokens.
    #[inline]
    pub fn pack(self, pack: usize) -> impl Iterator<Item = (usize, Range<usize>)> + 'a {
        (self.offsets[pack] as usize..self.offsets[pack + 1] as usize).map(move |piece| {
            let start = self.starts[piece] as usize;
            (self.documents[piece] as usize, start..start + self.lengths[piece] as usize)
        })
    }

    pub(super) fn bytes(self) -> [&'a [u8]; 4] {
        use bytemuck::cast_slice;
        [cast_slice(self.offsets), cast_slice(self.documents), cast_slice(self.starts), cast_slice(self.lengths)]
    }
}

pub(super) enum Storage {
    Built(Builder),
    /// A plan file, whose arrays begin at this byte.
    Mapped(memmap2::Mmap, usize),
}

pub struct Plan {
    pub header: Header,
    pub(super) storage: Storage,
}

impl Plan {
    pub fn arrays(&self) -> Arrays<'_> {
        match &self.storage {
            Storage::Built(builder) => builder.arrays(),
            Storage::Mapped(map, start) => {
                super::file::arrays(&self.header, &map[*start..]).expect("checked on loading")
            }
        }
    }
}

pub(super) struct Builder {
    offsets: Vec<i64>,
    documents: Vec<i64>,
    starts: Vec<i32>,
    lengths: Vec<i32>,
    pieces: usize,
}

impl Builder {
    pub fn with_room(pieces: u64) -> Result<Self> {
        let room = pieces as usize;
        Ok(Self {
            offsets: vec![0],
            documents: memory::zeroed(room)?,
            starts: memory::zeroed(room)?,
            lengths: memory::zeroed(room)?,
            pieces: 0,
        })
    }

    pub fn reserve_packs(&mut self, packs: usize) -> Result<()> {
        if self.pieces == 0 {
            self.offsets = memory::zeroed(packs + 1)?;
            self.offsets.truncate(1);
        }
        Ok(())
    }

    #[inline]
    pub fn push(&mut self, document: usize, start: u32, length: u32) {
        (self.documents[self.pieces], self.lengths[self.pieces]) = (document as i64, length as i32);
        // Pages that are never written cost neither time nor memory.
        if start > 0 {
            self.starts[self.pieces] = start as i32;
        }
        self.pieces += 1;
    }

    /// Does nothing if the pack is empty.
    #[inline]
    pub fn end_pack(&mut self) {
        if self.offsets.last() != Some(&(self.pieces as i64)) {
            self.offsets.push(self.pieces as i64);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pieces == 0
    }

    pub fn arrays(&self) -> Arrays<'_> {
        let Self { offsets, documents, starts, lengths, pieces } = self;
        Arrays { offsets, documents: &documents[..*pieces], starts: &starts[..*pieces], lengths: &lengths[..*pieces] }
    }

    /// `stats` has what is known of the documents. What is known of the packs is counted here, from the packs.
    pub fn finish(self, options: Options, binding: Binding, mut stats: Stats) -> Plan {
        let arrays = self.arrays();
        let mut tally = Tally::new(options.bin().room, self.pieces);
        for &length in arrays.lengths {
            tally.add(options.size_of(length as u32));
            stats.tokens_packed += length as u64;
        }
        stats.packs = arrays.packs() as u64;
        let room = stats.packs * u64::from(options.seq_len);
        stats.tokens_dropped = stats.tokens_in + stats.tokens_repeated - stats.tokens_packed;
        stats.padding = room - stats.tokens_packed;
        stats.efficiency = if room == 0 { 1.0 } else { stats.tokens_packed as f64 / room as f64 };
        stats.lower_bound = lower_bound(&tally.histogram(), options.bin());
        let imported = (options.strategy == super::Strategy::Imported).then(|| arrays.bytes().map(fingerprint));
        let fingerprint =
            fingerprint(serde_json::json!([ALGORITHM, options, binding.identity(), imported]).to_string().as_bytes());
        let header = Header { algorithm: ALGORITHM, options, binding, stats, pieces: self.pieces as u64, fingerprint };
        Plan { header, storage: Storage::Built(self) }
    }
}
