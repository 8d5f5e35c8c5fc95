//! Tries a request again, with growing waits, for as long as its failure may pass.

use std::collections::BTreeSet;
use std::error::Error;
use std::io;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use parking_lot::Mutex;

use super::refusal::{ADVICE, Asked, Refusal, element};

const VARIABLE: &str = "TOKPACK_PATIENCE_SECONDS";
const DEFAULT: Duration = Duration::from_secs(600);
/// For a server that has never answered, whose address is more likely wrong than down.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(8);

/// A server that says nothing for this long has stalled.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest wait for a server that is at work. A reply that keeps coming may take any time.
const TIMEOUT: Duration = Duration::from_secs(120);
/// An upload is answered only at its end, so it gets a second more for this many bytes.
const SLOWEST_UPLOAD: usize = 150_000;

const NOTICE_AFTER: Duration = Duration::from_secs(2);
const NOTICE_EVERY: Duration = Duration::from_secs(30);

/// The hosts that have answered this process, or the one that it was forked from.
static ANSWERED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// When the last notice was written, and its text until it is taken.
static NOTICE: Mutex<Option<(Instant, Option<String>)>> = Mutex::new(None);

/// What the user should be told of a wait that is going on, if that is new.
pub fn take_notice() -> Option<String> {
    NOTICE.try_lock()?.as_mut()?.1.take()
}

fn post_notice(text: impl FnOnce() -> String) {
    if let Some(mut notice) = NOTICE.try_lock()
        && notice.as_ref().is_none_or(|(written, _)| written.elapsed() >= NOTICE_EVERY)
    {
        *notice = Some((Instant::now(), Some(text())));
    }
}

/// How long one request is tried.
#[derive(Clone, Copy)]
pub(super) struct RetryPolicy(Duration);

impl RetryPolicy {
    pub fn from_environment() -> io::Result<Self> {
        let Ok(text) = std::env::var(VARIABLE) else { return Ok(Self(DEFAULT)) };
        let limit = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        limit.map(Self).ok_or_else(|| permanent_error(format!("{VARIABLE} must be a number of seconds, not {text:?}")))
    }

    /// Returns the first result that is no setback. `origin` names the bucket or the host in messages.
    pub async fn with_backoff<T, F>(self, origin: &str, request: impl Fn() -> F) -> io::Result<object_store::Result<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let start = Instant::now();
        let mut wait = FIRST_WAIT;
        loop {
            let result = request().await;
            let Some(setback) = result.as_ref().err().and_then(TransientError::behind) else { return Ok(result) };
            let limit = if setback.has_answered { self.0 } else { self.0.min(FIRST_CONTACT_TIMEOUT) };
            let left = limit.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Err(setback.final_error(start.elapsed()));
            }
            // The waits differ at random, so that ranks do not all come back at once.
            let pause = wait.mul_f64(0.5 + fastrand::f64() / 2.0).max(setback.retry_after).min(left);
            if setback.has_answered && start.elapsed() + pause > NOTICE_AFTER {
                let seconds = left.as_secs_f64();
                post_notice(|| format!("{origin} fails: {setback}. Trying again for up to {seconds:.0} s"));
            }
            tokio::time::sleep(pause).await;
            wait = LONGEST_WAIT.min(2 * wait);
        }
    }
}

/// An error whose text is complete. Its kind tells it from damage to the data.
pub(super) fn permanent_error(text: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, text.into())
}

/// A failure that may pass.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub(super) struct TransientError {
    cause: String,
    host: String,
    has_answered: bool,
    retry_after: Duration,
}

impl TransientError {
    /// For a reply that has begun.
    pub fn in_a_reply(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), host: String::new(), has_answered: true, retry_after: Duration::ZERO }
    }

    fn behind(error: &object_store::Error) -> Option<Self> {
        if Refusal::behind(error).is_some() {
            return None;
        }
        let own = causes(error).find_map(|cause| cause.downcast_ref::<Self>());
        // Any other failure of the transport has come while a reply was being read.
        let cut_reply = || causes(error).find(|cause| cause.is::<HttpError>());
        own.cloned().or_else(|| cut_reply().map(|cause| Self::in_a_reply(root_cause(cause))))
    }

    fn final_error(&self, waited: Duration) -> io::Error {
        let seconds = waited.as_secs_f64();
        permanent_error(match self.has_answered {
            true => format!("it has failed for {seconds:.0} s: {self}. Run again, or raise {VARIABLE}"),
            false => format!("{} does not answer: {self}. {ADVICE}", self.host),
        })
    }
}

impl From<TransientError> for object_store::Error {
    fn from(setback: TransientError) -> Self {
        Self::Generic { store: "remote", source: setback.into() }
    }
}

pub(super) fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

/// Makes clients that report each [`Refusal`], and each [`TransientError`], which the library would retry only briefly
/// and without `Retry-After`.
#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let options = options.clone().with_timeout_disabled();
        Ok(HttpClient::new(Reporting(ReqwestConnector::default().connect(&options)?)))
    }
}

#[derive(Debug)]
struct Reporting(HttpClient);

#[async_trait::async_trait]
impl HttpService for Reporting {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let host = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let limit = time_to_answer(&request);
        let asked = Asked::of(&request);
        let is_download = request.method() == "GET" && !asked.is_listing;
        let (cause, retry_after) = match tokio::time::timeout(limit, self.0.execute(request)).await {
            Ok(Ok(reply)) => {
                ANSWERED.lock().insert(host.clone());
                let status = reply.status();
                if status.is_success() && is_download {
                    return Ok(reply);
                }
                let (reply, body) = with_body(reply).await?;
                if !may_pass(status.as_u16(), &body) {
                    let refusal = match status.is_success() {
                        true => Refusal::of_listing(&body),
                        false => Refusal::of(&asked, &reply, &body),
                    };
                    return refusal.map_or(Ok(reply), |refusal| Err(HttpError::new(HttpErrorKind::Unknown, refusal)));
                }
                let code = element(&body, "Code").unwrap_or_default();
                (format!("{status} {code}").trim_end().into(), retry_after(&reply).unwrap_or_default())
            }
            Ok(Err(error)) => (root_cause(&error), Duration::ZERO),
            Err(_) => (format!("no reply within {} s", limit.as_secs()), Duration::ZERO),
        };
        let has_answered = ANSWERED.lock().contains(&host);
        // The library does not retry errors of this kind.
        Err(HttpError::new(HttpErrorKind::Unknown, TransientError { cause, host, has_answered, retry_after }))
    }
}

/// Whether a request that got this reply can succeed later.
fn may_pass(status: u16, body: &str) -> bool {
    match status {
        // S3 gives a 409 while another write to the key is under way, and a 400 if an upload stood still.
        408 | 409 | 429 => true,
        400 => matches!(element(body, "Code"), Some("RequestTimeout" | "IncompleteBody")),
        // A copy, and the joining of parts, can fail after the status has been sent.
        200 => body.contains("<Error>") && matches!(element(body, "Code"), Some("InternalError" | "SlowDown")),
        501 | 505 | 507 => false,
        _ => status >= 500,
    }
}

/// Reads a reply that holds no object, and returns it with its text.
async fn with_body(reply: HttpResponse) -> Result<(HttpResponse, String), HttpError> {
    let (head, body) = reply.into_parts();
    let mut chunks = body.bytes_stream();
    let mut bytes = Vec::new();
    let stalled = |elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed);
    while let Some(chunk) = tokio::time::timeout(TIMEOUT, chunks.try_next()).await.map_err(stalled)?? {
        bytes.extend_from_slice(&chunk);
    }
    let text = String::from_utf8_lossy(&bytes).into_owned();
    Ok((HttpResponse::from_parts(head, bytes.into()), text))
}

fn time_to_answer(request: &HttpRequest) -> Duration {
    // A server may copy an object, or join its parts, before it answers.
    let is_a_copy = request.headers().keys().any(|name| name.as_str().ends_with("-copy-source"));
    let joins_parts = request.method() == "POST" && !request.body().is_empty();
    if is_a_copy || joins_parts {
        return TIMEOUT;
    }
    STALL_TIMEOUT + Duration::from_secs((request.body().content_length() / SLOWEST_UPLOAD) as u64)
}

/// The header has a number of seconds, or a date.
fn retry_after(reply: &HttpResponse) -> Option<Duration> {
    let text = reply.headers().get("retry-after")?.to_str().ok()?;
    let until_date = || {
        let date = u64::try_from(chrono::DateTime::parse_from_rfc2822(text).ok()?.timestamp()).ok()?;
        Duration::from_secs(date).checked_sub(std::time::UNIX_EPOCH.elapsed().ok()?)
    };
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}
