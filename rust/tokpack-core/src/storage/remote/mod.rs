//! Object storage, as blocking calls on URLs.

mod cache;
mod client;
mod fetch;
mod url;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStoreExt, PutMode, UpdateVersion, WriteMultipart};
use parking_lot::Mutex;

pub use self::cache::BlockCache;
use self::client::Connection;
use self::fetch::read_range;
pub use self::fetch::{ObjectReader, SPARE_BYTES};
pub use self::url::Url;

/// Requests that one process has open at once, where it has many small ones to make.
pub const CONCURRENCY: usize = 32;
const PART_BYTES: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 3;

/// What the last listing of inputs found, so that planning needs no request for each object.
static LISTED: LazyLock<Mutex<HashMap<Url, Object>>> = LazyLock::new(Mutex::default);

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

pub fn head(url: &Url) -> io::Result<Object> {
    let connection = Connection::of(url)?;
    connection.run(connection.store.head(&connection.key)).map(|meta| Object::from(&meta))
}

/// Like [`head`], but takes the object from the last listing if it is there, once.
pub fn stat_input(url: &Url) -> io::Result<Object> {
    let listed = LISTED.lock().remove(url);
    listed.map_or_else(|| head(url), Ok)
}

pub fn read(url: &Url) -> io::Result<Bytes> {
    let connection = Connection::of(url)?;
    connection.run(async { connection.store.get(&connection.key).await?.bytes().await })
}

/// An object's bytes, and the version that an upload must name to replace just those.
pub fn read_with_version(url: &Url) -> io::Result<(Bytes, UpdateVersion)> {
    let connection = Connection::of(url)?;
    connection.run(async {
        let reply = connection.store.get(&connection.key).await?;
        let version = UpdateVersion { e_tag: reply.meta.e_tag.clone(), version: reply.meta.version.clone() };
        Ok((reply.bytes().await?, version))
    })
}

/// Uploads a draft that is complete. Gives `AlreadyExists` if the condition in `mode` does not hold.
pub fn upload(file: &File, url: &Url, mode: PutMode) -> io::Result<()> {
    let connection = Connection::of(url)?;
    let size = file.metadata()?.len() as usize;
    // An upload in parts takes no condition.
    if mode != PutMode::Overwrite || size <= PART_BYTES {
        return connection
            .run(connection.store.put_opts(&connection.key, mapped(file, 0..size)?.into(), mode.into()))
            .map(drop);
    }
    let mut writer = WriteMultipart::new_with_chunk_size(
        connection.run(connection.store.put_multipart(&connection.key))?,
        PART_BYTES,
    );
    for range in crate::parallel::ranges(size, PART_BYTES) {
        let send =
            |part| connection.run(async { writer.wait_for_capacity(PARTS_AT_ONCE).await.map(|()| writer.put(part)) });
        if let Err(error) = mapped(file, range).and_then(send) {
            return connection.run(writer.abort()).and(Err(error));
        }
    }
    connection.run(writer.finish()).map(drop)
}

/// Reading a part into fresh memory would cost about as much as sending it.
#[allow(unsafe_code)]
fn mapped(draft: &File, range: Range<usize>) -> io::Result<Bytes> {
    // SAFETY: a draft has a random name that only this process knows, and is not written to once it is published.
    unsafe { memmap2::MmapOptions::new().offset(range.start as u64).len(range.len()).populate().map(draft) }
        .map(Bytes::from_owner)
}

pub fn copy(from: &Url, to: &Url) -> io::Result<()> {
    let from = Connection::of(from)?;
    let to = Connection::of(to)?;
    from.run(from.store.copy(&from.key, &to.key))
}

/// The names of the objects and prefixes directly under `url`.
pub fn list_names(url: &Url) -> io::Result<Vec<String>> {
    let connection = Connection::of(url)?;
    let found = connection.run_listing(|| connection.store.list_with_delimiter(Some(&connection.key)))?;
    let objects = found.objects.iter().map(|meta| &meta.location).filter(|key| **key != connection.key);
    let keys = found.common_prefixes.iter().chain(objects);
    Ok(keys.filter_map(|key| key.filename()).map(String::from).collect())
}

/// The objects at any depth under `url`.
pub fn list_inputs(url: &Url) -> io::Result<Vec<Url>> {
    let connection = Connection::of(url)?;
    let found: Vec<ObjectMeta> =
        connection.run_listing(|| connection.store.list(Some(&connection.key)).try_collect())?;
    *LISTED.lock() = found.iter().map(|meta| (url.with_key(meta.location.as_ref()), meta.into())).collect();
    Ok(found.iter().map(|meta| url.with_key(meta.location.as_ref())).collect())
}

/// Removes the object at `url`, and all under it.
pub fn remove(url: &Url) -> io::Result<()> {
    let connection = Connection::of(url)?;
    let mut keys: Vec<_> = connection
        .run_listing(|| connection.store.list(Some(&connection.key)).map_ok(|meta| meta.location).try_collect())?;
    if keys.is_empty() {
        keys.push(connection.key.clone());
    }
    connection
        .run(connection.store.delete_stream(futures_util::stream::iter(keys).map(Ok).boxed()).try_collect::<Vec<_>>())
        .map(drop)
}
