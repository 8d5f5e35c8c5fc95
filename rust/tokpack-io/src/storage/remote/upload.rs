//! Uploads a finished file, in parts if it is large.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind::AlreadyExists, ErrorKind::NotFound};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::PutMode;

use super::Url;
use super::client::Connection;
use crate::parallel;

const PART_BYTES: usize = 16 << 20;
/// S3 and Google Cloud Storage take no more.
const MAX_PARTS: usize = 10_000;
const PARTS_AT_ONCE: usize = 3;
const MAX_RESTARTS: usize = 3;
/// An upload that has failed, or was stopped, gets this long to have its parts removed.
const TIME_TO_ABORT: Duration = Duration::from_millis(300);

/// Uploads a draft that is complete. Gives `AlreadyExists` if the condition in `mode` does not hold.
pub fn upload(file: &File, url: &Url, mode: PutMode) -> io::Result<()> {
    let connection = Connection::of(url)?;
    let size = file.metadata()?.len() as usize;
    // An upload in parts takes no condition.
    if mode == PutMode::Overwrite && size > PART_BYTES {
        return in_parts(&connection, file, size, || Ok(()));
    }
    let bytes = mapped(file, 0..size)?;
    let attempts = Cell::new(0);
    let put = || {
        attempts.set(attempts.get() + 1);
        connection.store.put_opts(&connection.key, bytes.clone().into(), mode.clone().into())
    };
    match connection.run(put) {
        // If a reply was lost, the next attempt fails because the first succeeded.
        Err(error) if error.kind() == AlreadyExists && attempts.get() > 1 => {
            if super::read_with_version(url)?.0 == bytes { Ok(()) } else { Err(error) }
        }
        uploaded => uploaded.map(drop),
    }
}

/// Uploads a draft of any size, or gives `AlreadyExists`. For a large one, a rival can slip in at the last moment.
pub fn upload_if_absent(file: &File, url: &Url) -> io::Result<()> {
    let size = file.metadata()?.len() as usize;
    if size <= PART_BYTES {
        return upload(file, url, PutMode::Create);
    }
    in_parts(&Connection::of(url)?, file, size, || super::probe(url)?.map_or(Ok(()), |_| Err(AlreadyExists.into())))
}

fn part_bytes(size: usize) -> usize {
    size.div_ceil(MAX_PARTS).next_multiple_of(PART_BYTES)
}

/// Uploads a file in parts, and joins them unless `may_complete` fails.
fn in_parts(
    connection: &Connection,
    file: &File,
    size: usize,
    may_complete: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    let Connection { key, network, .. } = connection;
    let store = connection.parts.as_ref().ok_or(io::ErrorKind::Unsupported)?;
    let attempt = |may_complete: &dyn Fn() -> io::Result<()>| {
        let id = &connection.run(|| store.create_multipart(key))?;
        let send_part = async |(number, range)| {
            let bytes = mapped(file, range)?;
            connection.send(|| store.put_part(key, id, number, bytes.clone().into())).await
        };
        let parts = stream::iter(parallel::ranges(size, part_bytes(size)).enumerate()).map(send_part);
        let sent = network.wait_for(parts.buffered(PARTS_AT_ONCE).try_collect::<Vec<_>>()).flatten();
        let complete = |parts: Vec<_>| connection.run(|| store.complete_multipart(key, id, parts.clone()));
        let completed = sent.and_then(|parts| may_complete().and_then(|()| complete(parts)));
        completed.map(drop).inspect_err(|_| network.try_briefly(TIME_TO_ABORT, store.abort_multipart(key, id)))
    };
    let mut outcome = attempt(&may_complete);
    // If the reply to a completion was lost, the server no longer knows the upload. An object of the right size could
    // be an older one, so only uploading again makes sure.
    for _ in 0..MAX_RESTARTS {
        if outcome.as_ref().is_err_and(|error| error.kind() == NotFound) {
            outcome = attempt(&|| Ok(()));
        }
    }
    outcome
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
