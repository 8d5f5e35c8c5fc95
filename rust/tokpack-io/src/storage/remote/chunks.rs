//! Reads the column chunks of a Parquet object in few large requests, where its reader asks page by page.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ObjectReader;
use super::network::PendingBytes;
use super::ranges::{cut_at, joined};

const PIECE_BYTES: u64 = 4 << 20;
/// Beyond the piece that is being read, up to this many are fetched, until they have that many bytes.
const MAX_PIECES_AHEAD: usize = 16;
const BYTES_AHEAD: u64 = PIECE_BYTES;

pub struct ChunkedObject {
    object: Arc<ObjectReader>,
    /// What is fetched with one request, in order.
    pieces: Vec<Range<u64>>,
    /// The columns are read side by side, so each needs its own pieces at hand.
    max_bytes: u64,
    /// By their numbers, with the one that was wanted longest ago first.
    at_hand: Mutex<VecDeque<(usize, PendingBytes)>>,
}

impl ChunkedObject {
    /// `chunks` are the byte ranges that will be read, of that many `columns`.
    pub fn new(object: Arc<ObjectReader>, mut chunks: Vec<Range<u64>>, columns: usize) -> Self {
        chunks.sort_unstable_by_key(|chunk| chunk.start);
        let pieces = joined(chunks).into_iter().flat_map(|stretch| cut_at(stretch, PIECE_BYTES)).collect();
        let max_bytes = columns.max(1) as u64 * (2 * PIECE_BYTES + BYTES_AHEAD);
        Self { object, pieces, max_bytes, at_hand: Mutex::default() }
    }

    /// Reads at least one byte, unless `out` is empty.
    pub fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let number = self.pieces.partition_point(|piece| piece.end <= offset);
        let Some(range) = self.pieces.get(number).filter(|piece| piece.contains(&offset)) else {
            return self.object.read_exact_at(out, offset).map(|()| out.len());
        };
        let mut at_hand = self.at_hand.lock();
        let piece = self.take(&mut at_hand, number)?;
        // A job looks at its first records before it begins, and then needs no more than the first piece.
        if number > 0 {
            self.fetch_ahead(&mut at_hand, number)?;
        }
        let bytes = piece.wait()?;
        let count = io::Read::read(&mut &bytes[(offset - range.start) as usize..], out);
        at_hand.push_back((number, PendingBytes::Ready(bytes)));
        while at_hand.iter().map(|&(number, _)| self.size_of(number)).sum::<u64>() > self.max_bytes {
            at_hand.pop_front();
        }
        count
    }

    fn size_of(&self, number: usize) -> u64 {
        self.pieces[number].end - self.pieces[number].start
    }

    /// Removes a piece from those at hand, or else starts to fetch it.
    fn take(&self, at_hand: &mut VecDeque<(usize, PendingBytes)>, number: usize) -> io::Result<PendingBytes> {
        match at_hand.iter().rposition(|(own, _)| *own == number).and_then(|index| at_hand.remove(index)) {
            Some((_, PendingBytes::InFlight(download))) if download.is_alive() => Ok(PendingBytes::InFlight(download)),
            Some((_, PendingBytes::Ready(bytes))) => Ok(PendingBytes::Ready(bytes)),
            _ => self.object.download(self.pieces[number].clone()).map(PendingBytes::InFlight),
        }
    }

    fn fetch_ahead(&self, at_hand: &mut VecDeque<(usize, PendingBytes)>, current: usize) -> io::Result<()> {
        let mut bytes = 0;
        for number in (current + 1..self.pieces.len()).take(MAX_PIECES_AHEAD) {
            if bytes >= BYTES_AHEAD {
                break;
            }
            bytes += self.size_of(number);
            let piece = self.take(at_hand, number)?;
            at_hand.push_back((number, piece));
        }
        Ok(())
    }
}
