//! Collects a plan's pieces, in memory or on disk.

use tokpack_io::{Error, Result, memory};

use super::plan::{Columns, PlanData};
use super::spool::{SpillDir, Spool};

/// How many pieces are held in memory on their way to disk.
const SPILL_PIECES: u64 = 1 << 20;

/// Takes the pieces of one pack after another.
pub(super) trait Sink {
    fn push(&mut self, document: usize, start: u32, length: u32);
    fn end_pack(&mut self);
}

pub(super) struct Builder<'a> {
    held: Columns,
    /// One for each of the plan's arrays, or none.
    spools: Vec<Spool<'a>>,
    spilled: usize,
    pack_start: usize,
    /// Kept for [`Self::status`], so that adding a piece cannot fail.
    failure: Option<Error>,
}

impl<'a> Builder<'a> {
    pub fn new(max_pieces: u64, scratch: Option<SpillDir<'a>>) -> Result<Self> {
        let room = if scratch.is_some() { max_pieces.min(SPILL_PIECES) } else { max_pieces } as usize;
        let held = Columns {
            offsets: vec![0],
            documents: memory::zeroed(room)?,
            starts: memory::zeroed(room)?,
            lengths: memory::zeroed(room)?,
            pieces: 0,
        };
        let spools = scratch.into_iter().flat_map(|scratch| [scratch; 4]).map(Spool::new).collect::<Result<_>>()?;
        Ok(Self { held, spools, spilled: 0, pack_start: 0, failure: None })
    }

    pub fn is_in_memory(&self) -> bool {
        self.spools.is_empty()
    }

    /// Adds so many packs and pieces to a plan in memory, and returns their places to be filled.
    pub fn extend(&mut self, packs: usize, pieces: usize) -> Result<PlanSlice<'_>> {
        let held = &mut self.held;
        let first_end = held.offsets.len();
        if first_end == 1 {
            held.offsets = memory::zeroed(packs + 1)?;
        } else {
            held.offsets.resize(first_end + packs, 0);
        }
        let own = held.pieces..held.pieces + pieces;
        held.pieces = own.end;
        self.pack_start = own.end;
        Ok(PlanSlice {
            ends: &mut held.offsets[first_end..],
            documents: &mut held.documents[own.clone()],
            starts: &mut held.starts[own.clone()],
            lengths: &mut held.lengths[own.clone()],
            first_piece: own.start,
            packs_done: 0,
            pieces_done: 0,
        })
    }

    #[cold]
    fn spill(&mut self) {
        assert!(!self.is_in_memory(), "a plan in memory has room for all of its pieces");
        if self.failure.is_none() {
            let mut writes = self.spools.iter_mut().zip(self.held.arrays().bytes());
            self.failure = writes.try_for_each(|(spool, bytes)| spool.append(bytes)).err();
        }
        self.spilled += std::mem::take(&mut self.held.pieces);
        self.held.offsets.clear();
        self.held.starts.fill(0);
    }

    /// Fails if pieces could not be written.
    pub fn status(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn seal(mut self) -> Result<PlanData> {
        if self.is_in_memory() {
            return Ok(PlanData::Memory(self.held));
        }
        self.spill();
        self.status()?;
        self.spools.iter().map(Spool::map).collect::<Result<_>>().map(PlanData::Spooled)
    }
}

impl Sink for Builder<'_> {
    #[inline]
    fn push(&mut self, document: usize, start: u32, length: u32) {
        if self.held.pieces == self.held.documents.len() {
            self.spill();
        }
        let Columns { documents, starts, lengths, pieces, .. } = &mut self.held;
        documents[*pieces] = document as i64;
        lengths[*pieces] = length as i32;
        // Pages that are never written cost neither time nor memory.
        if start > 0 {
            starts[*pieces] = start as i32;
        }
        *pieces += 1;
    }

    /// Does nothing if the pack is empty.
    #[inline]
    fn end_pack(&mut self) {
        let end = self.spilled + self.held.pieces;
        if end != self.pack_start {
            self.held.offsets.push(end as i64);
            self.pack_start = end;
        }
    }
}

/// A stretch of a plan's arrays, which one thread fills. None of its packs may be empty.
pub(super) struct PlanSlice<'a> {
    ends: &'a mut [i64],
    documents: &'a mut [i64],
    starts: &'a mut [i32],
    lengths: &'a mut [i32],
    /// Its index in the plan.
    first_piece: usize,
    packs_done: usize,
    pieces_done: usize,
}

impl PlanSlice<'_> {
    pub fn pieces(&self) -> usize {
        self.documents.len()
    }

    /// Takes the first places away, before any is filled.
    pub fn split_off(&mut self, packs: usize, pieces: usize) -> Self {
        const COUNTED: &str = "the shares add up to the whole";
        self.first_piece += pieces;
        Self {
            ends: self.ends.split_off_mut(..packs).expect(COUNTED),
            documents: self.documents.split_off_mut(..pieces).expect(COUNTED),
            starts: self.starts.split_off_mut(..pieces).expect(COUNTED),
            lengths: self.lengths.split_off_mut(..pieces).expect(COUNTED),
            first_piece: self.first_piece - pieces,
            packs_done: 0,
            pieces_done: 0,
        }
    }
}

impl Sink for PlanSlice<'_> {
    #[inline]
    fn push(&mut self, document: usize, start: u32, length: u32) {
        self.documents[self.pieces_done] = document as i64;
        self.lengths[self.pieces_done] = length as i32;
        // As in the builder, a page of zeros is left untouched.
        if start > 0 {
            self.starts[self.pieces_done] = start as i32;
        }
        self.pieces_done += 1;
    }

    #[inline]
    fn end_pack(&mut self) {
        self.ends[self.packs_done] = (self.first_piece + self.pieces_done) as i64;
        self.packs_done += 1;
    }
}
