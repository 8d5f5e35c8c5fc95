//! Reads one consumer's share of some files as windows of documents, from a position that can be saved.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokpack_ingest::input::{ReadOptions, Record};
use tokpack_ingest::tokenize::{EncodedDocument, RecordEncoder, Scratch};
use tokpack_io::{Error, Reason, Result};
use tokpack_pack::{Member, Overflow, Pair, Terminator};
use tokpack_store::{Counts, Documents, Dtype, Feedback, Grouping, SkippedRecord, Vocabulary, common_length};

use super::lane::{Lane, LanePosition, OpenShare, Share};

const BLOCK_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    lanes: Vec<LanePosition>,
    /// The lane whose next record has been begun, if there is one.
    lane: Option<usize>,
    /// How many of that record's documents have been given, and how many tokens of the next.
    turn: usize,
    token: usize,
}

#[derive(Clone, Copy, Deserialize)]
pub struct WindowOptions {
    pub documents: usize,
    pub seq_len: usize,
    pub align: usize,
    pub overflow: Overflow,
    /// End each window where its tokens fill whole rows, so that `concat` leaves nothing over.
    pub whole_rows: bool,
    pub share_prefix: bool,
}

#[derive(Default)]
pub struct Window {
    pub documents: Documents,
    pub counts: Counts,
    pub skipped: Vec<SkippedRecord>,
}

/// A document that has not been given whole.
struct Pending {
    /// Its number among those of its record.
    turn: usize,
    /// How many of its tokens have been given.
    token: usize,
    ids: Vec<u32>,
    mask: Vec<u8>,
}

pub struct Cursor {
    encoder: Encoder,
    vocabulary: Vocabulary,
    reading: Arc<ReadOptions>,
    lanes: Vec<Lane>,
    /// The lane, turn and token of a saved position, until that record has been read again.
    resumed: Option<(usize, usize, usize)>,
    /// The lane of the last record, and where that record starts.
    last: (usize, LanePosition),
    /// What is left of that record.
    pending: VecDeque<Pending>,
}

/// Turns records into documents that fit.
struct Encoder {
    records: Arc<RecordEncoder>,
    terminator: Option<Terminator>,
    options: WindowOptions,
    scratch: Scratch,
}

impl Cursor {
    /// Each of `lanes` is read in order, and all at the same pace, so that they end together.
    pub fn new(
        records: Arc<RecordEncoder>,
        vocabulary: Vocabulary,
        lanes: Vec<Vec<Share>>,
        options: WindowOptions,
        start: Position,
    ) -> Result<Self> {
        if start.lane.is_some_and(|lane| lane >= lanes.len()) || ![0, lanes.len()].contains(&start.lanes.len()) {
            return Err(Error::mismatch(Reason::Damaged, "the state does not fit the files. Load an earlier one"));
        }
        let terminator = options.overflow.terminator(vocabulary.eos_id)?;
        let reading = records.options.reading(std::slice::from_ref(&records.shape), BLOCK_BYTES).into();
        let has_company = lanes.len() > 1;
        let positions = start.lanes.into_iter().chain(std::iter::repeat(LanePosition::default()));
        Ok(Self {
            encoder: Encoder { records, terminator, options, scratch: Scratch::default() },
            vocabulary,
            reading,
            lanes: lanes
                .into_iter()
                .zip(positions)
                .map(|(shares, next)| Lane::new(shares, next, has_company))
                .collect(),
            resumed: start.lane.map(|lane| (lane, start.turn, start.token)),
            last: Default::default(),
            pending: VecDeque::new(),
        })
    }

    /// Where the next window starts.
    pub fn position(&self) -> Position {
        let mut lanes: Vec<_> = self.lanes.iter().map(|lane| lane.next).collect();
        let Some(&Pending { turn, token, .. }) = self.pending.front() else {
            return Position { lanes, ..Position::default() };
        };
        let (lane, start) = self.last;
        lanes[lane] = start;
        Position { lanes, lane: Some(lane), turn, token }
    }

    /// It has no documents at the end.
    pub fn next_window(&mut self) -> Result<Window> {
        let WindowOptions { documents: min_documents, seq_len, align, whole_rows, share_prefix, .. } =
            self.encoder.options;
        let has_pairs = self.encoder.has_pairs();
        let whole_records = has_pairs || share_prefix;
        let mut window = Window::default();
        let mut ids = Vec::<u32>::new();
        let mut masks = Vec::new();
        let mut offsets = vec![0];
        let mut room = 0;
        let mut record_offsets = vec![0];
        while offsets.len() <= min_documents
            || whole_rows && room % seq_len != 0
            || whole_records && !self.pending.is_empty()
        {
            if self.pending.is_empty() && !self.read_record(&mut window)? {
                break;
            }
            let Some(document) = self.pending.front_mut() else { continue };
            let rest = document.token..document.ids.len();
            let is_taken_whole = offsets.len() <= min_documents || whole_records;
            let taken = if is_taken_whole { rest.len() } else { rest.len().min(seq_len - room % seq_len) };
            let taken = rest.start..rest.start + taken;
            ids.extend_from_slice(&document.ids[taken.clone()]);
            masks.extend_from_slice(document.mask.get(taken.clone()).unwrap_or_default());
            offsets.push(ids.len() as u64);
            room += taken.len().next_multiple_of(align);
            document.token = taken.end;
            if taken.end == rest.end {
                self.pending.pop_front();
            }
            if self.pending.is_empty() {
                record_offsets.push(offsets.len() as u64 - 1);
            }
        }
        let grouping = match (has_pairs, share_prefix) {
            (true, _) => Grouping::Pairs,
            (false, true) => Grouping::Offsets(record_offsets),
            (false, false) => Grouping::None,
        };
        let masks = self.encoder.records.shape.has_masks().then_some(masks);
        let bytes = bytemuck::cast_slice(&ids).to_vec();
        window.documents =
            Documents::in_memory(bytes, Dtype::Uint32, offsets, masks, grouping, self.vocabulary.clone())?;
        Ok(window)
    }

    /// Encodes records until one gives documents. Returns false at the end.
    fn read_record(&mut self, window: &mut Window) -> Result<bool> {
        let records = self.encoder.records.clone();
        while self.pending.is_empty() {
            let next = self.resumed.take().or_else(|| Some((self.hindmost_lane()?, 0, 0)));
            let Some((lane, turn, token)) = next else { return Ok(false) };
            let encode = |record: Record, open: &OpenShare, at: LanePosition| {
                Ok((self.encoder.documents(record, open, at.line, (turn, token), window)?, at))
            };
            if let Some((documents, at)) = self.lanes[lane].with_next(&records, &self.reading, encode)? {
                self.pending.extend(documents);
                self.last = (lane, at);
            }
        }
        Ok(true)
    }

    fn hindmost_lane(&self) -> Option<usize> {
        let open = self.lanes.iter().enumerate().filter_map(|(number, lane)| Some((number, lane.progress()?)));
        open.min_by(|(_, one), (_, other)| one.total_cmp(other)).map(|(number, _)| number)
    }
}

impl Encoder {
    fn has_pairs(&self) -> bool {
        self.records.shape.feedback() == Feedback::Pairs
    }

    /// The documents of the record after that many `lines`, from the turn and token that are `given` already.
    fn documents(
        &mut self,
        record: Record,
        open: &OpenShare,
        lines: u64,
        given: (usize, usize),
        window: &mut Window,
    ) -> Result<Vec<Pending>> {
        let placed = |error: Error| open.position_of(lines).map_or_else(|other| other, |place| error.at_record(place));
        let mut counts = Counts::default();
        let mut made = Vec::new();
        let keep = |EncodedDocument { ids, mask, .. }: EncodedDocument| {
            made.push((ids.to_vec(), mask.unwrap_or_default().to_vec()))
        };
        match self.records.session(&open.shape, &mut self.scratch).encode_record(record, &mut counts, keep) {
            Ok(()) => {}
            Err(fault) if let Err(error) = self.records.check_file(&open.part, &fault) => return Err(error),
            Err(fault) if self.records.options.skips(&fault) => {
                window.skipped.push((open.part.path.clone(), open.line_after(lines)?, fault.reason().into()));
            }
            Err(fault) => return Err(placed(fault.error(record, open.shape.field()))),
        }
        let has_pairs = self.has_pairs();
        for [chosen, rejected] in made.as_chunks().0.iter().filter(|_| has_pairs) {
            refuse_a_long_pair([chosen, rejected], &self.options).map_err(placed)?;
        }
        let mut documents = Vec::new();
        for (turn, (ids, mask)) in made.into_iter().enumerate().skip(given.0) {
            let mut document = Pending { turn, token: if turn == given.0 { given.1 } else { 0 }, ids, mask };
            // A pair is cut to fit as a whole, when it is packed.
            if !has_pairs {
                document.fit(&self.options, self.terminator, &mut counts).map_err(placed)?;
            }
            if document.token < document.ids.len() {
                documents.push(document);
            }
        }
        // A record that an earlier window began was counted there.
        if given == (0, 0) {
            window.counts.add(&counts);
        }
        Ok(documents)
    }
}

/// Fails here if `overflow` says so, since the packer does not know a record's line. Each side has ids and a mask.
fn refuse_a_long_pair(sides: [&(Vec<u32>, Vec<u8>); 2], options: &WindowOptions) -> Result<()> {
    let &WindowOptions { seq_len, align, overflow, share_prefix, .. } = options;
    let common = common_length(&sides[0].0, &sides[1].0);
    let sides = sides.map(|(ids, mask)| Member::new(ids.len(), Some(mask)));
    let size = Pair { sides, common, share_prefix, align }.size();
    match overflow.kept(size, seq_len) {
        Some(_) => Ok(()),
        None => Err(Error::input(Reason::TooLong, Overflow::refusal("the pair", size, seq_len))),
    }
}

impl Pending {
    /// Applies the overflow policy here, since a window may end inside a document.
    fn fit(&mut self, options: &WindowOptions, terminator: Option<Terminator>, counts: &mut Counts) -> Result<()> {
        let length = self.ids.len();
        let Some(kept) = options.overflow.kept(length, options.seq_len) else {
            return Err(Error::input(Reason::TooLong, Overflow::refusal("it", length, options.seq_len)));
        };
        if kept == length {
            return Ok(());
        }
        self.ids.truncate(kept);
        self.mask.truncate(kept);
        if let Some(terminator) = terminator {
            terminator.end(&mut self.ids, &self.mask);
        }
        counts.notes.add(if kept == 0 { "documents_dropped" } else { "documents_truncated" }, 1);
        counts.notes.add("tokens_dropped", (length - kept) as u64);
        Ok(())
    }
}
