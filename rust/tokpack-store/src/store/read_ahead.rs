//! Fetches the documents that are about to be read, if they are in a bucket. On a disk it does nothing.
//!
//! That takes two rounds: first the documents' bounds, which say where their tokens are, and then those.

use std::ops::Range;

use tokpack_io::remote::{FetchedRanges, PendingRanges, PinnedRanges, RangeRequests};
use tokpack_io::{Result, cancel};

use super::Documents;
use super::replaced::diagnose_replacement;
use super::shard::{Bounds, Document};

/// A scan fetches the bounds of this many documents at a time, and of those as many as have this many tokens.
const SCAN_DOCUMENTS: usize = 8192;
const SCAN_TOKENS: usize = 4 << 20;
/// Progress is shared in steps of this many tokens, since every thread writes to one counter.
const REPORT_TOKENS: usize = 1 << 18;
/// To a scan's pace, reaching a document costs about as much as this many tokens.
const DOCUMENT_COST: usize = 16;

/// What is going to be read of a document.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Length,
    Mask,
    Ids,
    IdsAndMask,
}

/// Some tokens of a document.
#[derive(Clone)]
pub struct Excerpt<'a> {
    pub documents: &'a Documents,
    pub index: usize,
    /// They may reach past its end.
    pub tokens: Range<usize>,
}

impl Excerpt<'_> {
    /// An index that is out of range is left for the read to refuse.
    fn is_to_be_fetched(&self) -> bool {
        self.documents.is_remote() && self.index < self.documents.count()
    }
}

/// Starts the first round.
pub fn ask_for_bounds<'a>(excerpts: impl Iterator<Item = Excerpt<'a>>) -> PendingRanges {
    let mut wanted = RangeRequests::default();
    for Excerpt { documents, index, .. } in excerpts.filter(Excerpt::is_to_be_fetched) {
        let (shard, number) = documents.locate(index);
        if let Bounds::Index(bounds) = &documents.shards[shard].bounds {
            bounds.want(number, &mut wanted);
        }
    }
    wanted.start()
}

/// Starts the second round. This thread must hold the bounds.
pub fn ask_for_contents<'a>(excerpts: impl Iterator<Item = Excerpt<'a>>, need: Need) -> Result<PendingRanges> {
    let mut wanted = RangeRequests::default();
    for Excerpt { documents, index, tokens } in excerpts.filter(Excerpt::is_to_be_fetched) {
        let Document { shard, span, .. } = documents.get(index)?;
        let within = |token: usize| span.end.min(span.start.saturating_add(token as u64));
        let ids = Some(&shard.tokens).filter(|_| matches!(need, Need::Ids | Need::IdsAndMask));
        let masks = shard.masks.as_ref().filter(|_| matches!(need, Need::Mask | Need::IdsAndMask));
        for array in ids.into_iter().chain(masks) {
            array.want(within(tokens.start)..within(tokens.end), &mut wanted);
        }
    }
    Ok(wanted.start())
}

/// Waits for a round.
pub fn arrived(coming: PendingRanges) -> Result<FetchedRanges> {
    coming.wait().map_err(diagnose_replacement)
}

/// Does both rounds. This thread reads from what was fetched for as long as it keeps the result.
pub fn fetch<'a>(excerpts: impl Iterator<Item = Excerpt<'a>>, need: Need) -> Result<[PinnedRanges; 2]> {
    let excerpts: Vec<_> = excerpts.filter(Excerpt::is_to_be_fetched).collect();
    let bounds = arrived(ask_for_bounds(excerpts.iter().cloned()))?.hold();
    Ok([bounds, arrived(ask_for_contents(excerpts.into_iter(), need)?)?.hold()])
}

impl Documents {
    /// Goes through these documents in order.
    pub fn scan(&self, indices: Range<usize>, need: Need) -> Scan<'_> {
        let fetched_to = if self.is_remote() { indices.start } else { usize::MAX };
        Scan {
            documents: self,
            need,
            end: indices.end,
            fetched_to,
            held: None,
            counts_progress: true,
            counted: 0,
            tokens: 0,
        }
    }

    /// The whole of each of these documents.
    pub fn excerpts(&self, indices: impl Iterator<Item = usize>) -> impl Iterator<Item = Excerpt<'_>> {
        indices.map(|index| Excerpt { documents: self, index, tokens: 0..usize::MAX })
    }
}

/// One thread's way through some documents. It fetches ahead, counts its progress, and can be stopped.
pub struct Scan<'a> {
    documents: &'a Documents,
    need: Need,
    end: usize,
    fetched_to: usize,
    held: Option<[PinnedRanges; 2]>,
    counts_progress: bool,
    /// The documents and the tokens since the last report.
    counted: usize,
    tokens: usize,
}

impl<'a> Scan<'a> {
    /// For a pass whose progress is not in the documents that it reads.
    pub fn without_progress(mut self) -> Self {
        self.counts_progress = false;
        self
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> Result<Document<'a>> {
        if index >= self.fetched_to {
            self.fetch_from(index)?;
        }
        let document = self.documents.get(index)?;
        self.counted += usize::from(self.counts_progress);
        self.tokens += document.length() + DOCUMENT_COST;
        if self.tokens >= REPORT_TOKENS {
            self.tokens = 0;
            cancel::advance(std::mem::take(&mut self.counted));
            cancel::check()?;
        }
        Ok(document)
    }

    #[cold]
    fn fetch_from(&mut self, first: usize) -> Result<()> {
        let documents = self.documents;
        self.held = None;
        let last = self.end.min(first + SCAN_DOCUMENTS).max(first + 1);
        let bounds = arrived(ask_for_bounds(documents.excerpts(first..last)))?.hold();
        let mut end = first;
        let mut tokens = 0;
        while end < last && (tokens < SCAN_TOKENS || self.need == Need::Length) {
            tokens += documents.get(end)?.length();
            end += 1;
        }
        let contents = arrived(ask_for_contents(documents.excerpts(first..end), self.need)?)?.hold();
        self.held = Some([bounds, contents]);
        self.fetched_to = end;
        Ok(())
    }
}

impl Drop for Scan<'_> {
    fn drop(&mut self) {
        cancel::advance(self.counted);
    }
}
