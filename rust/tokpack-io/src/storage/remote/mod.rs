//! Object storage, as blocking calls on URLs.
//!
//! A `client` sends requests over the process's `network`. `retry` backs off after failures, and `refusal` explains those
//! that stay. Inputs are read through `reader` and `chunks`.
//! A store's files are `cached` objects, and `prefetch` fetches many of their ranges at once.

mod cache;
mod cached;
mod chunks;
mod client;
mod network;
mod prefetch;
mod profile;
mod ranges;
mod reader;
mod refusal;
mod retry;
mod upload;
mod url;

use std::collections::HashMap;
use std::io;
use std::sync::LazyLock;

use futures_util::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStoreExt, UpdateVersion};
use parking_lot::Mutex;

pub use self::cache::BlockCache;
pub use self::cached::CachedObject;
pub use self::chunks::ChunkedObject;
use self::client::Connection;
pub use self::prefetch::{FetchedRanges, PendingRanges, PinnedRanges, RangeRequests};
pub use self::profile::set_profile_command;
pub use self::ranges::Expected;
pub use self::reader::{ObjectReader, SPARE_BYTES};
use self::refusal::Refusal;
pub use self::retry::take_notice;
pub use self::upload::{upload, upload_if_absent};
pub use self::url::Url;

/// Requests that one process has open at once, where it has many small ones to make.
pub const CONCURRENCY: usize = 32;

/// The version of an object for which its server gives neither an ETag nor a date.
pub const NO_VERSION: i64 = 0;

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
        let tag =
            meta.e_tag.as_ref().map(|tag| twox_hash::XxHash3_64::oneshot(tag.trim_matches('"').as_bytes()) as i64);
        Self {
            size: meta.size,
            version: tag.unwrap_or(meta.last_modified.timestamp()),
            modified: meta.last_modified.into(),
        }
    }
}

pub fn head(url: &Url) -> io::Result<Object> {
    let connection = Connection::of(url)?;
    connection.run(|| connection.store.head(&connection.key)).map(|meta| Object::from(&meta))
}

/// Looks whether there is such an object. To a role that may not list the bucket, a missing one is forbidden.
pub fn probe(url: &Url) -> io::Result<Option<Object>> {
    let is_denied = |error: &io::Error| {
        error.get_ref().and_then(|cause| Refusal::behind(cause)).is_some_and(|refusal| refusal.is_denied)
    };
    match head(url) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        // The reply to a HEAD has no body, so only a listing tells a missing right from a wrong key.
        Err(error) if is_denied(&error) && !url.is_on_the_web() => match list_names(url) {
            Err(of_listing) if is_denied(&of_listing) => Ok(None),
            listed => listed.and(Err(error)),
        },
        found => found.map(Some),
    }
}

/// Like [`head`], but takes the object from the last listing if it is there, once.
pub fn stat_input(url: &Url) -> io::Result<Object> {
    let listed = LISTED.lock().remove(url);
    listed.map_or_else(|| head(url), Ok)
}

/// An object's bytes, and the version that an upload must name to replace just those.
pub fn read_with_version(url: &Url) -> io::Result<(Vec<u8>, UpdateVersion)> {
    let connection = Connection::of(url)?;
    connection.run(|| async {
        let reply = connection.store.get(&connection.key).await?;
        let version = UpdateVersion { e_tag: reply.meta.e_tag.clone(), version: reply.meta.version.clone() };
        Ok((ranges::body_of(reply).await?, version))
    })
}

pub fn copy(from: &Url, to: &Url) -> io::Result<()> {
    let from = Connection::of(from)?;
    let to = Connection::of(to)?;
    from.run(|| from.store.copy(&from.key, &to.key))
}

/// The names of the objects and prefixes directly under `url`.
pub fn list_names(url: &Url) -> io::Result<Vec<String>> {
    let connection = Connection::of(url)?;
    let found = connection.run(|| connection.store.list_with_delimiter(Some(&connection.key)))?;
    let objects = found.objects.iter().map(|meta| &meta.location).filter(|key| **key != connection.key);
    let keys = found.common_prefixes.iter().chain(objects);
    Ok(keys.filter_map(|key| key.filename()).map(String::from).collect())
}

/// The objects at any depth under `url`. There are none if it names one object.
pub fn list_inputs(url: &Url) -> io::Result<Vec<Url>> {
    let connection = Connection::of(url)?;
    let found: Vec<ObjectMeta> =
        match connection.run_to_permanent_error(|| connection.store.list(Some(&connection.key)).try_collect())? {
            Ok(found) => found,
            // An object may be readable in a bucket that cannot be listed.
            Err(permanent_error) => head(url).map(|_| Vec::new()).map_err(|_| permanent_error)?,
        };
    *LISTED.lock() = found.iter().map(|meta| (url.with_key(meta.location.as_ref()), meta.into())).collect();
    Ok(found.iter().map(|meta| url.with_key(meta.location.as_ref())).collect())
}

/// Removes the object at `url`, and all under it.
pub fn remove(url: &Url) -> io::Result<()> {
    let connection = &Connection::of(url)?;
    let Connection { store, key, .. } = connection;
    let mut keys: Vec<_> = connection.run(|| store.list(Some(key)).map_ok(|meta| meta.location).try_collect())?;
    if keys.is_empty() {
        keys.push(key.clone());
    }
    let delete = |key| async move { connection.send(|| store.delete(key)).await };
    let deleted = futures_util::stream::iter(&keys).map(delete).buffer_unordered(CONCURRENCY);
    connection.network.wait_for(deleted.try_collect())?
}
