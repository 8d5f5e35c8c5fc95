//! Object storage, as blocking calls on paths that are URLs.

mod cache;
mod client;
mod fetch;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStoreExt, PutMode, WriteMultipart};
use parking_lot::Mutex;

pub use self::cache::BlockCache;
use self::client::Location;
use self::fetch::read_range;
pub use self::fetch::{ObjectReader, SPARE_BYTES};

/// Requests that one process has open at once, where it has many small ones to make.
pub const CONCURRENCY: usize = 32;
const PART_BYTES: usize = 16 << 20;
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

/// With `must_be_new`, an object that is already there gives `AlreadyExists`. The file must be a draft that is complete.
pub fn upload(file: &File, url: &Path, must_be_new: bool) -> io::Result<()> {
    let (at, size) = (Location::of(url)?, file.metadata()?.len() as usize);
    if must_be_new || size <= PART_BYTES {
        let mode = if must_be_new { PutMode::Create } else { PutMode::Overwrite };
        return at.run(at.store.put_opts(&at.key, mapped(file, 0..size)?.into(), mode.into())).map(drop);
    }
    let mut writer = WriteMultipart::new_with_chunk_size(at.run(at.store.put_multipart(&at.key))?, PART_BYTES);
    for range in crate::parallel::ranges(size, PART_BYTES) {
        let send = |part| at.run(async { writer.wait_for_capacity(PARTS_AT_ONCE).await.map(|()| writer.put(part)) });
        if let Err(error) = mapped(file, range).and_then(send) {
            return at.run(writer.abort()).and(Err(error));
        }
    }
    at.run(writer.finish()).map(drop)
}

/// Reading a part into fresh memory would cost about as much as sending it.
#[allow(unsafe_code)]
fn mapped(draft: &File, range: Range<usize>) -> io::Result<Bytes> {
    // SAFETY: a draft has a random name that only this process knows, and is not written to once it is published.
    unsafe { memmap2::MmapOptions::new().offset(range.start as u64).len(range.len()).populate().map(draft) }
        .map(Bytes::from_owner)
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
