//! Credentials from an AWS profile, which a command of the caller's resolves.
//!
//! Profiles can chain roles, run programs and use single sign-on, and AWS's own library knows all of that. It runs in a
//! process of its own, since the threads that need the credentials must never wait for Python's lock.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting, AwsCredential};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::refusal::Refusal;

/// The library renews temporary credentials that have under ten minutes left, so they outlast this.
const RENEW_AFTER: Duration = Duration::from_secs(5 * 60);
const RETRY_RENEWAL_AFTER: Duration = Duration::from_secs(20);

static COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Sets the command that prints the current profile as JSON, or fails with a message for the user.
pub fn set_profile_command(command: Vec<OsString>) {
    COMMAND.get_or_init(|| command);
}

#[derive(Default, Deserialize)]
struct Profile {
    region: Option<String>,
    endpoint: Option<String>,
    /// The key's id, its secret and a session token. Without them, the machine's role is used.
    keys: Option<(String, String, Option<String>)>,
}

impl Profile {
    fn resolve() -> object_store::Result<Self> {
        let Some([program, arguments @ ..]) = COMMAND.get().map(Vec::as_slice) else { return Ok(Self::default()) };
        let refuse = |cause: &str| {
            let source = Refusal::new(format!("the AWS profile cannot be used: {}", cause.trim())).into();
            object_store::Error::Generic { store: "S3", source }
        };
        let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
        let output = output.map_err(|error| refuse(&error.to_string()))?;
        serde_json::from_slice(&output.stdout).map_err(|_| refuse(&String::from_utf8_lossy(&output.stderr)))
    }

    fn credential(self) -> Option<Arc<AwsCredential>> {
        self.keys.map(|(key_id, secret_key, token)| AwsCredential { key_id, secret_key, token }.into())
    }
}

/// Gives a client the profile's credentials, and its region and endpoint where no variable names those.
pub(super) fn with_profile(mut builder: AmazonS3Builder) -> object_store::Result<AmazonS3Builder> {
    let is_unsigned = builder.get_config_value(&Setting::SkipSignature).is_some_and(|value| value != "false");
    if is_unsigned || builder.get_config_value(&Setting::AccessKeyId).is_some() || !may_have_profile() {
        return Ok(builder);
    }
    let mut profile = Profile::resolve()?;
    for (setting, value) in [(Setting::Region, profile.region.take()), (Setting::Endpoint, profile.endpoint.take())] {
        if let (None, Some(value)) = (builder.get_config_value(&setting), value) {
            builder = builder.with_config(setting, value);
        }
    }
    let Some(credential) = profile.credential() else { return Ok(builder) };
    Ok(builder.with_credentials(Arc::new(Renewing(Mutex::new((credential, Instant::now() + RENEW_AFTER))))))
}

fn may_have_profile() -> bool {
    let variables = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"];
    variables.iter().any(|name| std::env::var_os(name).is_some())
        || std::env::home_dir().is_some_and(|home| home.join(".aws").is_dir())
}

/// A profile's credentials, and when to ask for them again.
#[derive(Debug)]
struct Renewing(Mutex<(Arc<AwsCredential>, Instant)>);

#[async_trait::async_trait]
impl CredentialProvider for Renewing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (credential, due) = &mut *self.0.lock().await;
        if credential.token.is_some() && Instant::now() >= *due {
            // The old ones serve while a renewal fails. Once they expire, the bucket says so.
            *due = Instant::now() + RETRY_RENEWAL_AFTER;
            let profile = tokio::task::spawn_blocking(Profile::resolve).await.ok().and_then(Result::ok);
            if let Some(renewed) = profile.and_then(Profile::credential) {
                *credential = renewed;
                *due = Instant::now() + RENEW_AFTER;
            }
        }
        Ok(credential.clone())
    }
}
