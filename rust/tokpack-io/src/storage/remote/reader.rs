//! Reads an input object, with requests that run ahead of the reader.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use parking_lot::Mutex;

use super::Url;
use super::client::Connection;
use super::network::Download;
use super::ranges::{Expected, fetch};

/// Each request fetches this much more than is asked for, as the next read is often just after it.
pub const SPARE_BYTES: u64 = 128 << 10;
const MAX_AHEAD: usize = 4;
/// Of spares, and of requests that no read has claimed.
const MAX_KEPT: usize = 16;

/// One version of an object, read at any offset by any thread.
pub struct ObjectReader {
    url: Url,
    expected: Expected,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Bytes that were fetched beyond a read, by their offset.
    spares: VecDeque<(u64, Vec<u8>)>,
    requests: VecDeque<(Range<u64>, Download)>,
    requested_to: u64,
    ahead: usize,
}

impl ObjectReader {
    pub fn new(url: &Url, size: u64, version: i64) -> Self {
        Self { url: url.clone(), expected: Expected { size, version: Some(version) }, state: Mutex::default() }
    }

    /// Starts on the first few of the reads that are to come: none on the first call, and one more with each.
    pub fn expect(&self, reads: impl Iterator<Item = Range<u64>>) {
        let mut state = self.state.lock();
        for range in reads.take(state.ahead) {
            // A failure is met again by the read itself.
            if range.end > state.requested_to
                && let Ok(download) = self.download(self.with_spare(&range))
            {
                state.requested_to = range.end;
                state.requests.truncate(MAX_KEPT);
                state.requests.push_front((range, download));
            }
        }
        state.ahead = MAX_AHEAD.min(state.ahead + 1);
    }

    pub(super) fn download(&self, range: Range<u64>) -> io::Result<Download> {
        let connection = Connection::of(&self.url)?;
        let expected = self.expected;
        Ok(connection.network.download(async move { fetch(&connection, range, expected).await }))
    }

    fn with_spare(&self, range: &Range<u64>) -> Range<u64> {
        range.start..self.expected.size.min(range.end + SPARE_BYTES)
    }

    /// Fills `out` from the object, using bytes that were prefetched or kept from earlier reads where it can.
    pub fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(out.len() as u64).filter(|&end| end <= self.expected.size);
        let range = offset..end.ok_or(io::ErrorKind::UnexpectedEof)?;
        if out.is_empty() {
            return Ok(());
        }
        let mut state = self.state.lock();
        let is_this = |(own, download): &(Range<u64>, Download)| *own == range && download.is_alive();
        let request = state.requests.iter().position(is_this).and_then(|index| state.requests.remove(index));
        for (start, spare) in state.spares.iter().filter(|(start, _)| *start <= offset) {
            if let Some(bytes) = spare.get((offset - start) as usize..(range.end - start) as usize) {
                out.copy_from_slice(bytes);
                return Ok(());
            }
        }
        drop(state);
        let download = request.map_or_else(|| self.download(self.with_spare(&range)), |(_, download)| Ok(download))?;
        let bytes = download.wait()?;
        out.copy_from_slice(&bytes[..out.len()]);
        // A small read is kept whole: the head of a file is read once to tell its format, and then again.
        let skipped = if out.len() as u64 <= SPARE_BYTES { 0 } else { out.len() };
        let mut state = self.state.lock();
        state.spares.truncate(MAX_KEPT);
        state.spares.push_front((offset + skipped as u64, bytes[skipped..].into()));
        Ok(())
    }
}
