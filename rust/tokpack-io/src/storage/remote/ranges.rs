//! Ranged requests.

use std::io;
use std::ops::Range;

use futures_util::TryStreamExt;
use object_store::{GetOptions, GetResult};

use super::Object;
use super::client::Connection;
use super::retry::{STALL_TIMEOUT, TransientError};

/// The headers of another request would take about this many bytes.
const FREE_GAP: u64 = 512;

/// What an object must still be when it is read.
#[derive(Clone, Copy)]
pub struct Expected {
    pub size: u64,
    /// None for a store's files, which are named by their contents.
    pub version: Option<i64>,
}

/// Fetches a range, which must not be empty.
pub(super) async fn fetch(connection: &Connection, range: Range<u64>, expected: Expected) -> io::Result<Vec<u8>> {
    let request = || async {
        let options = GetOptions { range: Some(range.clone().into()), ..Default::default() };
        let reply = connection.store.get_opts(&connection.key, options).await?;
        let found = Object::from(&reply.meta);
        if found.size != expected.size || expected.version.is_some_and(|version| version != found.version) {
            return Ok(None);
        }
        body_of(reply).await.map(Some)
    };
    let replaced = || io::Error::new(io::ErrorKind::StaleNetworkFileHandle, "the object was replaced. Run again");
    connection.send(request).await?.ok_or_else(replaced)
}

pub(super) async fn body_of(reply: GetResult) -> object_store::Result<Vec<u8>> {
    let len = (reply.range.end - reply.range.start) as usize;
    let mut bytes = Vec::with_capacity(len);
    let mut chunks = reply.into_stream();
    let stalled = |_| TransientError::in_a_reply(format!("a reply stood still for {} s", STALL_TIMEOUT.as_secs()));
    // Each chunk is dropped at once, so that the connection can use its memory again.
    while let Some(chunk) = tokio::time::timeout(STALL_TIMEOUT, chunks.try_next()).await.map_err(stalled)?? {
        bytes.extend_from_slice(&chunk);
    }
    if bytes.len() == len { Ok(bytes) } else { Err(TransientError::in_a_reply("a reply was cut short").into()) }
}

/// Joins ranges that are near, which must come in the order of their starts.
/// A gap is bridged if it is tiny, or no longer than half of the range after it.
pub(super) fn joined(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut stretches: Vec<Range<u64>> = Vec::new();
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        let longest_gap = FREE_GAP.max((range.end - range.start) / 2);
        match stretches.last_mut().filter(|last| range.start.saturating_sub(last.end) <= longest_gap) {
            Some(last) => last.end = last.end.max(range.end),
            None => stretches.push(range),
        }
    }
    stretches
}

/// Cuts a range at the multiples of `step`.
pub(super) fn cut_at(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let steps = range.start / step..range.end.div_ceil(step);
    steps.map(move |number| range.start.max(number * step)..range.end.min((number + 1) * step))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_ranges_cover_all_that_is_wanted_and_little_else() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let span = 1 << random.u32(10..24);
            let mut range = || {
                let start = random.u64(..span);
                start..start + random.u64(1..5000)
            };
            let mut wanted: Vec<_> = (0..50).map(|_| range()).collect();
            wanted.sort_by_key(|range| range.start);
            let stretches = joined(wanted.clone());
            let covers = |range: &Range<u64>| stretches.iter().any(|it| it.start <= range.start && range.end <= it.end);
            assert!(wanted.iter().all(covers));
            assert!(stretches.windows(2).all(|pair| pair[0].end < pair[1].start));
            let bytes = |ranges: &[Range<u64>]| ranges.iter().map(|range| range.end - range.start).sum::<u64>();
            assert!(bytes(&stretches) <= bytes(&wanted) * 3 / 2 + 50 * FREE_GAP);
        }
    }
}
