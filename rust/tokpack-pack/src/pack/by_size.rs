//! Sorts a window's pieces by size, on several threads if they are many. Pieces of one size stay in order.

use std::ops::Range;

use tokpack_encode::prefetch;
use tokpack_io::{Result, memory, parallel};

use super::histogram::{Histogram, SizeCounter};
use super::pieces::{Cutter, WindowPiece};

/// Fewer documents or pieces would not pay for a thread.
const MIN_ITEMS_PER_THREAD: usize = 1 << 18;
/// Memory is the limit, which more threads do not raise.
const MAX_THREADS: usize = 8;

/// How many threads so many documents or pieces are worth.
pub(super) fn threads_for(items: usize) -> usize {
    match items / MIN_ITEMS_PER_THREAD {
        0 | 1 => 1,
        most => most.min(MAX_THREADS).min(parallel::available_threads()),
    }
}

/// A counting sort, with a bucket for each entry of the histogram.
pub(super) struct BySize {
    pub histogram: Histogram,
    pub pieces: Vec<WindowPiece>,
    /// Where each bucket begins.
    pub starts: Vec<usize>,
    /// The bucket of each size. It is empty if it would be far longer than the pieces.
    bucket_by_size: Vec<u32>,
}

impl BySize {
    pub fn new(cutter: &Cutter, window: Range<usize>) -> Result<Self> {
        let options = cutter.options;
        let largest = options.size_of(cutter.longest);
        let share_len = window.len().div_ceil(threads_for(window.len()));
        let shares: Vec<_> = parallel::ranges(window.len(), share_len.max(1)).collect();
        let histograms = parallel::try_map(shares.iter(), shares.len(), |share| {
            let mut tally = SizeCounter::new(largest, share.len());
            cutter.for_each_in(window.start, share.clone(), |_, length| tally.add(options.size_of(length)))?;
            Result::Ok(tally.histogram())
        })?;
        let mut sorted = Self::with_room_for(&histograms, SizeCounter::is_table_for(largest, window.len()))?;

        // Each share fills its own stretch of each bucket.
        let mut pieces = std::mem::take(&mut sorted.pieces);
        let mut unassigned = &mut pieces[..];
        let mut stretches: Vec<Vec<_>> = shares.iter().map(|_| Vec::with_capacity(sorted.starts.len())).collect();
        let mut entries: Vec<_> = histograms.iter().map(|histogram| histogram.iter().peekable()).collect();
        for &(size, _) in &sorted.histogram {
            for (stretches, entries) in stretches.iter_mut().zip(&mut entries) {
                let count = entries.next_if(|entry| entry.0 == size).map_or(0, |entry| entry.1);
                stretches.push(unassigned.split_off_mut(..count as usize).expect("they were counted").iter_mut());
            }
        }
        parallel::try_map(shares.iter().zip(stretches), shares.len(), |(share, mut stretches)| {
            let mut writes = DelayedWrites::default();
            cutter.for_each_in(window.start, share.clone(), |piece, length| {
                let stretch = &mut stretches[sorted.bucket_of(options.size_of(length))];
                writes.add(stretch.next().expect("it was counted"), piece);
            })?;
            writes.finish();
            Result::Ok(())
        })?;
        Ok(Self { pieces, ..sorted })
    }

    fn with_room_for(histograms: &[Histogram], has_table: bool) -> Result<Self> {
        let mut entries = histograms.concat();
        entries.sort_by_key(|&(size, _)| std::cmp::Reverse(size));
        let sum = |same: &[(u32, u64)]| (same[0].0, same.iter().map(|entry| entry.1).sum());
        let histogram: Histogram = entries.chunk_by(|left, right| left.0 == right.0).map(sum).collect();

        let mut starts = Vec::with_capacity(histogram.len());
        let mut total = 0;
        for &(_, count) in &histogram {
            starts.push(total);
            total += count as usize;
        }
        let mut bucket_by_size = Vec::new();
        if let Some(&(largest, _)) = histogram.first().filter(|_| has_table) {
            bucket_by_size.resize(largest as usize + 1, 0);
            for (&(size, _), bucket) in histogram.iter().zip(0..) {
                bucket_by_size[size as usize] = bucket;
            }
        }
        Ok(Self { histogram, pieces: memory::zeroed(total)?, starts, bucket_by_size })
    }

    /// Some piece must have this size.
    #[inline]
    pub fn bucket_of(&self, size: u32) -> usize {
        match self.bucket_by_size.get(size as usize) {
            Some(&bucket) => bucket as usize,
            None => self.histogram.partition_point(|entry| entry.0 > size),
        }
    }
}

/// Asks for a piece's place well before it writes there. With many buckets, each write would else wait for memory.
#[derive(Default)]
struct DelayedWrites<'a> {
    waiting: [Option<(&'a mut WindowPiece, WindowPiece)>; 32],
    count: usize,
}

impl<'a> DelayedWrites<'a> {
    #[inline]
    fn add(&mut self, place: &'a mut WindowPiece, piece: WindowPiece) {
        prefetch(place);
        let oldest = self.count % self.waiting.len();
        if let Some((place, piece)) = self.waiting[oldest].replace((place, piece)) {
            *place = piece;
        }
        self.count += 1;
    }

    fn finish(self) {
        for (place, piece) in self.waiting.into_iter().flatten() {
            *place = piece;
        }
    }
}
