//! Says why a server has refused a request, and what to do about it.

use std::error::Error;
use std::io;

use object_store::client::{HttpRequest, HttpResponse};

use super::retry::{causes, permanent_error};

pub(super) const ADVICE: &str = "Check the URL, the endpoint and the credentials. \
    For a public bucket, set AWS_SKIP_SIGNATURE=true or GOOGLE_SKIP_SIGNATURE=true";

/// A failure that will not pass, with a message that is complete.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub(super) struct Refusal {
    text: String,
    /// The credentials were accepted, and lack a right.
    pub is_denied: bool,
}

impl Refusal {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_denied: false }
    }

    /// Explains a reply with an error status. It returns None for those that callers take as an answer.
    ///
    /// A reply can quote the request, with its session token, so only its error code is kept.
    pub fn of(request: &Asked, reply: &HttpResponse, body: &str) -> Option<Self> {
        let status = reply.status();
        let code = element(body, "Code").unwrap_or_default();
        let header = reply.headers().get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
        let other_region = header.or(element(body, "Region")).filter(|region| !request.is_signed_for(region));
        let right = request.right;
        let cause = match (status.as_u16(), code) {
            (404, "NoSuchBucket") => "there is no such bucket. Check its name and the endpoint".into(),
            (304 | 404 | 412 | 416, _) => return None,
            (301 | 307 | 400, _) if let Some(region) = other_region => {
                format!("the bucket is in the region {region}. Set AWS_REGION={region}")
            }
            (301, _) => "the bucket is in another region. Set AWS_REGION to it".into(),
            (_, "RequestTimeTooSkewed") => "this machine's clock is wrong. Set it right".into(),
            (_, "ExpiredToken" | "TokenRefreshRequired") => "the credentials have expired. Renew them".into(),
            (_, "InvalidObjectState") => "the object is archived. Restore it".into(),
            (403, "AccessDenied" | "") if request.signature.is_some() => {
                format!("these credentials may not {right}. Grant that right, or use others")
            }
            (401 | 403, _) | (_, "InvalidToken") => format!("access is refused. {ADVICE}"),
            (400 | 501, "NotImplemented" | "") if request.is_conditional => {
                "the server has no conditional writes, which keep two runs apart. Write to a disk, and copy that".into()
            }
            _ => "the server does not take this request. Check the URL and the endpoint".into(),
        };
        let is_denied = status == 403 && matches!(code, "AccessDenied" | "");
        Some(Self { text: format!("{}: {cause}", format!("{status} {code}").trim_end()), is_denied })
    }

    /// Refuses a page of a listing that has more after it, and gives no way to ask for that.
    pub fn of_listing(body: &str) -> Option<Self> {
        let is_cut = element(body, "IsTruncated") == Some("true")
            && element(body, "NextContinuationToken").is_none_or(str::is_empty);
        let text = "the server cuts long listings short, as it has no ListObjectsV2. \
                    Name the files one by one, or copy them to a disk";
        is_cut.then(|| Self::new(text))
    }

    /// The refusal behind an error, if there is one.
    pub fn behind<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        causes(error).find_map(|cause| cause.downcast_ref())
    }
}

/// What is kept of a request, to explain its reply.
pub(super) struct Asked {
    pub is_listing: bool,
    is_conditional: bool,
    /// The right that it needs.
    right: &'static str,
    signature: Option<String>,
}

impl Asked {
    pub fn of(request: &HttpRequest) -> Self {
        let headers = request.headers();
        let is_listing = request.uri().query().is_some_and(|query| query.contains("list-type="));
        let right = match request.method().as_str() {
            _ if is_listing => "list the bucket",
            "GET" | "HEAD" => "read this object or, if it is missing, list the bucket",
            "DELETE" => "delete this object",
            _ => "write this object",
        };
        let signature = headers.get("authorization").map(|value| value.to_str().unwrap_or_default().into());
        let is_conditional = headers.contains_key("if-none-match") || headers.contains_key("if-match");
        Self { is_listing, is_conditional, right, signature }
    }

    fn is_signed_for(&self, region: &str) -> bool {
        self.signature.as_ref().is_some_and(|signature| signature.contains(&format!("/{region}/")))
    }
}

/// Returns the text of the first XML element of that name.
pub(super) fn element<'a>(body: &'a str, name: &str) -> Option<&'a str> {
    Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

/// Turns the library's error into one for the user.
pub(super) fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error::{AlreadyExists, InvalidPath, NotFound, Precondition};
    if let Some(refusal) = Refusal::behind(&error) {
        return io::Error::new(io::ErrorKind::ConnectionAborted, refusal.clone());
    }
    match error {
        NotFound { .. } => io::Error::new(io::ErrorKind::NotFound, "there is no such object"),
        AlreadyExists { .. } | Precondition { .. } => io::ErrorKind::AlreadyExists.into(),
        InvalidPath { source } => permanent_error(format!(
            "an object's key cannot be used: {source}. Rename that object, or name the other files one by one"
        )),
        other => {
            let text = other.to_string();
            permanent_error(format!("{}. {ADVICE}", text.split(['<', '{', '\n']).next().unwrap_or_default().trim_end()))
        }
    }
}
