//! One client for each bucket, with credentials and endpoints from the usual variables.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::HttpError;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::path::Path as Key;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::Url;

const MAX_RETRIES: usize = 10;
const TIMEOUT: &str = "120s";

struct Clients {
    process: u32,
    /// The variables that the clients were made from.
    variables: Vec<(std::ffi::OsString, std::ffi::OsString)>,
    runtime: &'static Runtime,
    stores: HashMap<String, Arc<dyn ObjectStore>>,
}

static CLIENTS: Mutex<Option<Clients>> = Mutex::new(None);

/// The client for a URL's bucket, and the URL's key there.
pub(super) struct Connection {
    pub store: Arc<dyn ObjectStore>,
    pub key: Key,
    pub runtime: &'static Runtime,
}

impl Connection {
    pub fn of(url: &Url) -> io::Result<Self> {
        let (scheme, host, key) = url.parts();
        let key = if scheme.starts_with("http") { Key::from_url_path(key) } else { Key::parse(key) };
        let origin = format!("{scheme}://{host}");
        let key = key.map_err(|error| failure(error.into()))?;

        let mut guard = CLIENTS.lock();
        // A forked process has none of the runtime's threads, and must not touch its parent's connections.
        std::mem::forget(guard.take_if(|clients| clients.process != std::process::id()));
        let clients = match &mut *guard {
            Some(clients) => clients,
            none => {
                let threads = crate::parallel::available_threads().div_ceil(4);
                let runtime = Box::leak(Box::new(
                    tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?,
                ));
                none.insert(Clients {
                    process: std::process::id(),
                    variables: Vec::new(),
                    runtime,
                    stores: HashMap::new(),
                })
            }
        };
        let is_setting = |name: &std::ffi::OsString| {
            ["AWS_", "GOOGLE_"].iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        let variables: Vec<_> = std::env::vars_os().filter(|(name, _)| is_setting(name)).collect();
        if variables != clients.variables {
            clients.variables = variables;
            clients.stores = HashMap::new();
        }
        let store = match clients.stores.get(&origin) {
            Some(store) => store.clone(),
            None => connect(scheme, &origin).map_err(failure)?,
        };
        clients.stores.insert(origin, store.clone());
        Ok(Self { store, key, runtime: clients.runtime })
    }

    pub fn run<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        self.runtime.block_on(request).map_err(failure)
    }

    /// The library resumes an object whose body is cut off, but not a listing.
    pub fn run_listing<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        request: impl Fn() -> F,
    ) -> io::Result<T> {
        let is_cut = |result: &object_store::Result<T>| result.as_ref().is_err_and(is_cut_reply);
        let mut attempts = std::iter::repeat_with(|| self.runtime.block_on(request())).take(MAX_RETRIES);
        attempts.find(|result| !is_cut(result)).map_or_else(|| self.run(request()), |result| result.map_err(failure))
    }
}

/// The library reports a failure while reading a reply's body as the direct cause of its backend's error.
/// A failure of the request itself, which it has already retried, lies deeper.
fn is_cut_reply(error: &object_store::Error) -> bool {
    error.source().and_then(Error::source).is_some_and(|cause| cause.is::<HttpError>())
}

fn connect(scheme: &str, origin: &str) -> object_store::Result<Arc<dyn ObjectStore>> {
    let retry = RetryConfig { max_retries: MAX_RETRIES, ..RetryConfig::default() };
    Ok(match scheme {
        "s3" => {
            // Plain HTTP is only ever used where the endpoint variable asks for it.
            let builder = AmazonS3Builder::from_env().with_allow_http(true).with_url(origin).with_retry(retry);
            Arc::new(builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), TIMEOUT).build()?)
        }
        "gs" => Arc::new(GoogleCloudStorageBuilder::from_env().with_url(origin).with_retry(retry).build()?),
        _ => {
            let builder =
                HttpBuilder::new().with_url(origin).with_retry(retry).with_config(ClientConfigKey::Timeout, TIMEOUT);
            Arc::new(builder.with_config(ClientConfigKey::AllowHttp, (scheme == "http").to_string()).build()?)
        }
    })
}

/// A server's reply can quote the request, with its session token, so only the reply's code is kept.
pub(super) fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error::*;
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map_or("", |(code, _)| code);
    let cause = format!("{} {code}", text.split(['<', '{', '\n']).next().unwrap_or_default().trim_end());
    match error {
        NotFound { .. } => io::Error::new(io::ErrorKind::NotFound, "there is no such object"),
        AlreadyExists { .. } | Precondition { .. } => io::ErrorKind::AlreadyExists.into(),
        _ => io::Error::new(
            io::ErrorKind::ConnectionAborted,
            format!(
                "{}. Check the URL, the endpoint and the credentials. \
                 For a public bucket, set AWS_SKIP_SIGNATURE=true or GOOGLE_SKIP_SIGNATURE=true",
                cause.trim_end()
            ),
        ),
    }
}
