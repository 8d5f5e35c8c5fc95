//! Object storage, as blocking calls on paths that are URLs.

mod cache;
mod client;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::{GetOptions, ObjectMeta, ObjectStoreExt, PutMode, WriteMultipart};
use parking_lot::Mutex;

pub use self::cache::BlockCache;
use self::client::Location;

/// Requests that one process has open at once, where it has many small ones to make.
pub const CONCURRENCY: usize = 32;
const PART_BYTES: u64 = 16 << 20;
const PARTS_AT_ONCE: usize = 3;

/// What the last listing of inputs found, so that planning needs no request for each object.
static LISTED: LazyLock<Mutex<HashMap<PathBuf, Object>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    pub size: u64,
    /// A hash of the ETag or, with none, the time of the last change.
    pub version: i64,
    pub modified: std::time::SystemTime,
}

impl From<&ObjectMeta> for Object {
    fn from(meta: &ObjectMeta) -> Self {
        let tag = meta.e_tag.as_ref().map(|tag| xxhash_rust::xxh3::xxh3_64(tag.trim_matches('"').as_bytes()) as i64);
        Self {
            size: meta.size,
            version: tag.unwrap_or(meta.last_modified.timestamp()),
            modified: meta.last_modified.into(),
        }
    }
}

pub fn is_url(path: &Path) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    ["s3://", "gs://", "https://", "http://"].iter().any(|scheme| bytes.starts_with(scheme.as_bytes()))
}

pub fn head(url: &Path) -> io::Result<Object> {
    let at = Location::of(url)?;
    at.run(at.store.head(&at.key)).map(|meta| Object::from(&meta))
}

/// Like [`head`], but takes the object from the last listing if it is there, once.
pub fn stat_input(url: &Path) -> io::Result<Object> {
    let listed = LISTED.lock().remove(url);
    listed.map_or_else(|| head(url), Ok)
}

pub fn read(url: &Path) -> io::Result<Bytes> {
    let at = Location::of(url)?;
    at.run(async { at.store.get(&at.key).await?.bytes().await })
}

/// Fails unless the object still has that size and, if given, that version.
pub fn read_range(url: &Path, range: Range<u64>, size: u64, version: Option<i64>) -> io::Result<Vec<Bytes>> {
    let at = Location::of(url)?;
    let (found, chunks): (_, Vec<Bytes>) = at.run(async {
        let reply =
            at.store.get_opts(&at.key, GetOptions { range: Some(range.clone().into()), ..Default::default() }).await?;
        Ok((Object::from(&reply.meta), reply.into_stream().try_collect().await?))
    })?;
    if found.size != size || version.is_some_and(|version| version != found.version) {
        return Err(io::Error::new(io::ErrorKind::StaleNetworkFileHandle, "the object was replaced. Run again"));
    }
    if chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>() != range.end - range.start {
        return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the server sent too few bytes. Run again"));
    }
    Ok(chunks)
}

/// With `must_be_new`, an object that is already there gives `AlreadyExists`.
pub fn upload(mut file: &File, url: &Path, must_be_new: bool) -> io::Result<()> {
    let at = Location::of(url)?;
    let mut next_part = |most: u64| {
        let mut part = Vec::with_capacity(most.min(PART_BYTES) as usize);
        file.by_ref().take(most).read_to_end(&mut part).map(|_| part)
    };
    let mut part = next_part(if must_be_new { u64::MAX } else { PART_BYTES })?;
    if must_be_new || (part.len() as u64) < PART_BYTES {
        let mode = if must_be_new { PutMode::Create } else { PutMode::Overwrite };
        return at.run(at.store.put_opts(&at.key, part.into(), mode.into())).map(drop);
    }
    let mut writer = WriteMultipart::new_with_chunk_size(at.run(at.store.put_multipart(&at.key))?, PART_BYTES as usize);
    while !part.is_empty() {
        let sent = at.run(async { writer.wait_for_capacity(PARTS_AT_ONCE).await.map(|()| writer.put(part.into())) });
        match sent.and_then(|()| next_part(PART_BYTES)) {
            Ok(next) => part = next,
            Err(error) => return at.run(writer.abort()).and(Err(error)),
        }
    }
    at.run(writer.finish()).map(drop)
}

pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let (from, to) = (Location::of(from)?, Location::of(to)?);
    from.run(from.store.copy(&from.key, &to.key))
}

/// The objects and prefixes directly under `url`.
pub fn list(url: &Path) -> io::Result<Vec<PathBuf>> {
    let at = Location::of(url)?;
    let found = at.run_listing(|| at.store.list_with_delimiter(Some(&at.key)))?;
    Ok(found
        .common_prefixes
        .iter()
        .chain(found.objects.iter().map(|meta| &meta.location).filter(|key| **key != at.key))
        .map(|key| at.url_of(key))
        .collect())
}

/// The objects at any depth under `url`.
pub fn list_inputs(url: &Path) -> io::Result<Vec<PathBuf>> {
    let at = Location::of(url)?;
    let found: Vec<ObjectMeta> = at.run_listing(|| at.store.list(Some(&at.key)).try_collect())?;
    *LISTED.lock() = found.iter().map(|meta| (at.url_of(&meta.location), meta.into())).collect();
    Ok(found.iter().map(|meta| at.url_of(&meta.location)).collect())
}

/// Removes the object at `url`, and all under it.
pub fn remove(url: &Path) -> io::Result<()> {
    let at = Location::of(url)?;
    let mut keys: Vec<_> =
        at.run_listing(|| at.store.list(Some(&at.key)).map_ok(|meta| meta.location).try_collect())?;
    keys.extend(keys.is_empty().then(|| at.key.clone()));
    at.run(at.store.delete_stream(futures_util::stream::iter(keys).map(Ok).boxed()).try_collect::<Vec<_>>()).map(drop)
}
