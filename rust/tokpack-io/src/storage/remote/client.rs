//! One client for each bucket, with credentials and endpoints from the usual variables.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::client::{HttpClient, HttpConnector};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use parking_lot::Mutex;

use super::Url;
use super::network::Network;
use super::profile::with_profile;
use super::refusal::{Refusal, failure};
use super::retry::{Connector, RetryPolicy};

/// The library is left only what it alone can retry, such as a reply that is cut off, from where it was cut.
const LIBRARY_RETRIES: usize = 3;

#[derive(Clone)]
enum Client {
    Bucket(Arc<dyn ObjectStore>, Arc<dyn MultipartStore>),
    Web(HttpClient),
}

struct Clients {
    network: &'static Network,
    /// The variables that the clients were made from.
    variables: Vec<(OsString, OsString)>,
    by_origin: HashMap<String, Client>,
}

static CLIENTS: Mutex<Option<Clients>> = Mutex::new(None);

/// The client for a URL's bucket, and the URL's key there.
pub(super) struct Connection {
    pub store: Arc<dyn ObjectStore>,
    /// A web server takes no uploads.
    pub parts: Option<Arc<dyn MultipartStore>>,
    pub key: Key,
    pub network: &'static Network,
    origin: String,
    retry: RetryPolicy,
}

impl Connection {
    pub fn of(url: &Url) -> io::Result<Self> {
        let (scheme, host, key) = url.parts();
        let origin = format!("{scheme}://{host}");
        let (client, network) = client_for(scheme, &origin)?;
        let (store, parts, key) = match client {
            Client::Bucket(store, parts) => {
                (store, Some(parts), Key::parse(key).map_err(|error| failure(error.into()))?)
            }
            // As a key, the path would be decoded and encoded again, which turns `%2F` into `/`.
            Client::Web(client) => {
                let address = format!("{origin}/{}", key.replace('#', "%23"));
                let builder = HttpBuilder::new().with_url(address).with_retry(library_retries());
                let store = builder.with_http_connector(Existing(client)).build().map_err(failure)?;
                (Arc::new(store) as _, None, Key::default())
            }
        };
        Ok(Self { store, parts, key, network, origin, retry: RetryPolicy::from_environment()? })
    }

    /// Makes a request, and again after each failure that may pass.
    pub async fn send<T, F>(&self, request: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let _turn = self.network.turn_to_send().await;
        self.retry.with_backoff(&self.origin, request).await?.map_err(failure)
    }

    /// Like [`Self::send`], and waits for the result.
    pub fn run<T, F>(&self, request: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        self.network.wait_for(self.send(request))?
    }

    /// Like [`Self::run`], with the server's refusal inside, and outside the failure to get any answer.
    pub fn run_to_permanent_error<T, F>(&self, request: impl Fn() -> F) -> io::Result<io::Result<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        Ok(self.network.wait_for(self.retry.with_backoff(&self.origin, request))??.map_err(failure))
    }
}

fn client_for(scheme: &str, origin: &str) -> io::Result<(Client, &'static Network)> {
    let mut guard = CLIENTS.lock();
    // A forked process has none of the network's threads, and must not touch its parent's connections.
    std::mem::forget(guard.take_if(|clients| !clients.network.is_of_this_process()));
    let clients = match &mut *guard {
        Some(clients) => clients,
        none => none.insert(Clients { network: Network::start()?, variables: Vec::new(), by_origin: HashMap::new() }),
    };
    let is_setting =
        |name: &OsString| ["AWS_", "GOOGLE_"].iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()));
    let variables: Vec<_> = std::env::vars_os().filter(|(name, _)| is_setting(name)).collect();
    if variables != clients.variables {
        clients.variables = variables;
        clients.by_origin.clear();
    }
    if !clients.by_origin.contains_key(origin) {
        clients.by_origin.insert(origin.into(), connect(scheme, origin).map_err(failure)?);
    }
    Ok((clients.by_origin[origin].clone(), clients.network))
}

fn library_retries() -> RetryConfig {
    RetryConfig { max_retries: LIBRARY_RETRIES, ..RetryConfig::default() }
}

fn connect(scheme: &str, origin: &str) -> object_store::Result<Client> {
    fn bucket(store: impl ObjectStore + MultipartStore) -> Client {
        let store = Arc::new(store);
        Client::Bucket(store.clone(), store)
    }
    let host = origin.split_once("://").map_or(origin, |(_, host)| host);
    match scheme {
        "s3" => {
            // Plain HTTP is only ever used where the endpoint variable asks for it.
            let builder = with_profile(AmazonS3Builder::from_env())?.with_allow_http(true).with_url(origin);
            // Not every server, and not every role, can delete many objects in one request.
            let builder = with_endpoint(builder, host)?.with_disable_bulk_delete(true);
            builder.with_retry(library_retries()).with_http_connector(Connector).build().map(bucket)
        }
        "gs" => {
            let builder = GoogleCloudStorageBuilder::from_env().with_url(origin);
            builder.with_retry(library_retries()).with_http_connector(Connector).build().map(bucket)
        }
        _ => Connector.connect(&ClientOptions::new().with_allow_http(scheme == "http")).map(Client::Web),
    }
}

/// Checks a custom endpoint. In the virtual-hosted style, the library expects the bucket's name to be in it already.
fn with_endpoint(builder: AmazonS3Builder, bucket: &str) -> object_store::Result<AmazonS3Builder> {
    let setting = |name| builder.get_config_value(&name);
    let Some(endpoint) = setting(Setting::S3Endpoint).or(setting(Setting::Endpoint)) else { return Ok(builder) };
    let is_address = endpoint.parse::<http::Uri>().is_ok_and(|uri| uri.host().is_some_and(|host| !host.is_empty()));
    let Some((scheme @ ("http" | "https"), host)) = endpoint.split_once("://").filter(|_| is_address) else {
        let text = "the endpoint is no URL. Set AWS_ENDPOINT_URL to one that begins with https:// or http://";
        return Err(object_store::Error::Generic { store: "S3", source: Refusal::new(text).into() });
    };
    let is_true = |value: String| matches!(&*value.to_lowercase(), "1" | "true" | "on" | "yes" | "y");
    if setting(Setting::VirtualHostedStyleRequest).is_some_and(is_true) && !host.starts_with(&format!("{bucket}.")) {
        let address = format!("{scheme}://{bucket}.{}", host.trim_end_matches('/'));
        return Ok(builder.with_config(Setting::S3Endpoint, address));
    }
    Ok(builder)
}

/// Gives the library a client that is connected already.
#[derive(Debug)]
struct Existing(HttpClient);

impl HttpConnector for Existing {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}
