//! The address of an object or a prefix.

use std::ffi::OsStr;

const SCHEMES: [&str; 4] = ["s3", "gs", "https", "http"];

/// As the user wrote it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Url(String);

impl Url {
    /// None unless the text begins with one of the schemes that are read.
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, _) = text.split_once("://")?;
        SCHEMES.contains(&scheme).then(|| Self(text.into()))
    }

    /// The scheme, the bucket or host, and the key.
    pub(super) fn parts(&self) -> (&str, &str, &str) {
        let (scheme, rest) = self.0.split_once("://").unwrap_or_default();
        let (host, key) = rest.split_once('/').unwrap_or((rest, ""));
        (scheme, host, key)
    }

    pub(super) fn is_on_the_web(&self) -> bool {
        self.0.starts_with("http")
    }

    /// Another key in the same bucket.
    pub(super) fn with_key(&self, key: &str) -> Self {
        let (scheme, host, _) = self.parts();
        Self(format!("{scheme}://{host}/{key}"))
    }

    pub fn join(&self, name: &str) -> Self {
        Self(format!("{}/{name}", self.0.trim_end_matches('/')))
    }

    pub fn parent(&self) -> Self {
        let (_, _, key) = self.parts();
        self.with_key(key.rsplit_once('/').map_or("", |(folder, _)| folder))
    }
}

impl AsRef<OsStr> for Url {
    fn as_ref(&self) -> &OsStr {
        self.0.as_ref()
    }
}
