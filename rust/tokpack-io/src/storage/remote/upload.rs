//! Uploads a finished file, in parts if it is large.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::PutMode;
use object_store::multipart::MultipartStore;

use super::Url;
use super::client::Connection;
use crate::parallel;

const PART_BYTES: usize = 16 << 20;
/// S3 and Google Cloud Storage take no more.
const MAX_PARTS: usize = 10_000;
const PARTS_AT_ONCE: usize = 3;
/// An upload that has failed, or was stopped, gets this long to have its parts removed.
const TIME_TO_ABORT: Duration = Duration::from_millis(300);

/// Uploads a draft that is complete. Gives `AlreadyExists` if the condition in `mode` does not hold.
pub fn upload(file: &File, url: &Url, mode: PutMode) -> io::Result<()> {
    let connection = Connection::of(url)?;
    let size = file.metadata()?.len() as usize;
    match &connection.parts {
        // An upload in parts takes no condition.
        Some(store) if mode == PutMode::Overwrite && size > PART_BYTES => in_parts(&connection, &**store, file, size),
        _ => {
            let bytes = mapped(file, 0..size)?;
            let put = || connection.store.put_opts(&connection.key, bytes.clone().into(), mode.clone().into());
            connection.run(put).map(drop)
        }
    }
}

fn part_bytes(size: usize) -> usize {
    size.div_ceil(MAX_PARTS).next_multiple_of(PART_BYTES)
}

fn in_parts(connection: &Connection, store: &dyn MultipartStore, file: &File, size: usize) -> io::Result<()> {
    let Connection { key, network, .. } = connection;
    let id = &connection.run(|| store.create_multipart(key))?;
    let send_part = async |(number, range)| {
        let bytes = mapped(file, range)?;
        connection.send(|| store.put_part(key, id, number, bytes.clone().into())).await
    };
    let parts = stream::iter(parallel::ranges(size, part_bytes(size)).enumerate()).map(send_part);
    let sent = network.wait_for(parts.buffered(PARTS_AT_ONCE).try_collect::<Vec<_>>()).flatten();
    match sent.and_then(|parts| connection.run(|| store.complete_multipart(key, id, parts.clone()))) {
        Ok(_) => Ok(()),
        Err(error) => {
            network.try_briefly(TIME_TO_ABORT, store.abort_multipart(key, id));
            Err(error)
        }
    }
}

/// Reading a part into fresh memory would cost about as much as sending it.
#[allow(unsafe_code)]
fn mapped(draft: &File, range: Range<usize>) -> io::Result<Bytes> {
    // SAFETY: a draft has a random name that only this process knows, and is not written to once it is published.
    unsafe { memmap2::MmapOptions::new().offset(range.start as u64).len(range.len()).populate().map(draft) }
        .map(Bytes::from_owner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_object_has_too_many_parts() {
        assert_eq!(part_bytes(PART_BYTES * MAX_PARTS), PART_BYTES);
        for size in [PART_BYTES * MAX_PARTS + 1, 270_000_000_000, 5 << 40] {
            assert!(size.div_ceil(part_bytes(size)) <= MAX_PARTS);
        }
    }
}
