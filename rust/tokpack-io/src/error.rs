//! What can go wrong, for people and for code.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::io;

use serde::Serialize;

pub type Result<T> = std::result::Result<T, Error>;

/// Its message names the cause, the path and, where there is one, the fix.
/// It is boxed, so that a `Result` stays small in the loops over documents.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    reason: Reason,
    path: Option<OsString>,
    line: Option<u64>,
    errno: Option<i32>,
    /// The file and the line, as they stand before the text in the message.
    heading: Option<String>,
    text: String,
    /// What the user can do, where a caller may know better.
    cure: Option<String>,
}

/// Which exception Python raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The caller passed a value that can never work.
    Argument,
    /// An input is missing or damaged, or holds a bad record or nothing to tokenize.
    Input,
    /// The tokenizer or its chat template does not suit the job.
    Tokenizer,
    /// A store or token file is damaged, unfinished or of a newer format.
    Store,
    /// A plan is damaged, or the documents cannot be packed as asked.
    Plan,
    /// Something saved was made from other data or options than it is now used with.
    Mismatch,
    /// The operating system or a server refused a read or a write.
    Io,
    OutOfMemory,
    Interrupted,
}

/// The cause, under a name that programs can rely on. `tokpack.errors.Reason` says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NotFound,
    Unreadable,
    Damaged,
    Unsupported,
    Unfinished,
    NewerFormat,
    Exists,
    Changed,
    OtherData,
    OtherOptions,
    OtherTokenizer,
    NeedsOption,
    NoChatTemplate,
    NoDocuments,
    TooLong,
    NothingToLearn,
    OsError,
    Interrupted,
    /// A bad record, with the name under which `on_error="skip"` would count it.
    #[serde(untagged)]
    Record(&'static str),
}

/// A record's file and its number there, from 1.
pub struct RecordPosition {
    pub path: OsString,
    /// What the number counts: `line`, `record` or `row`.
    pub noun: &'static str,
    pub number: u64,
}

impl RecordPosition {
    pub fn line(path: impl AsRef<OsStr>, number: u64) -> Self {
        Self { path: path.as_ref().into(), noun: "line", number }
    }
}

impl Error {
    fn new(kind: ErrorKind, reason: Reason, text: impl Display) -> Self {
        let text = text.to_string();
        Self(Box::new(Details { kind, reason, path: None, line: None, errno: None, heading: None, text, cure: None }))
    }

    pub fn argument(text: impl Display) -> Self {
        Self::new(ErrorKind::Argument, Reason::Unsupported, text)
    }

    pub fn input(reason: Reason, text: impl Display) -> Self {
        Self::new(ErrorKind::Input, reason, text)
    }

    pub fn tokenizer(reason: Reason, text: impl Display) -> Self {
        Self::new(ErrorKind::Tokenizer, reason, text)
    }

    pub fn store(reason: Reason, text: impl Display) -> Self {
        Self::new(ErrorKind::Store, reason, text)
    }

    pub fn plan(reason: Reason, text: impl Display) -> Self {
        Self::new(ErrorKind::Plan, reason, text)
    }

    pub fn mismatch(reason: Reason, text: impl Display) -> Self {
        Self::new(ErrorKind::Mismatch, reason, text)
    }

    pub fn out_of_memory(bytes: usize) -> Self {
        let text = format!("there is no room in memory for an array of {bytes} bytes");
        Self::new(ErrorKind::OutOfMemory, Reason::OsError, text)
    }

    pub fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, Reason::Interrupted, "the work was stopped")
    }

    /// A file of a store that does not hold what it should.
    pub fn damaged(path: impl AsRef<OsStr>, fault: impl Display) -> Self {
        let text = format!("{} is damaged: {fault}", path.as_ref().display());
        let cure = "Copy it again. For a store, `tokpack verify` says how to make it again";
        Self::store(Reason::Damaged, text).about(path).with_cure(cure)
    }

    pub fn newer_format(kind: ErrorKind, path: impl AsRef<OsStr>, found: u64, known: u64) -> Self {
        let text = format!(
            "{} has format version {found}, and this tokpack reads up to version {known}. Upgrade tokpack",
            path.as_ref().display()
        );
        Self::new(kind, Reason::NewerFormat, text).about(path)
    }

    fn io(action: &str, path: &OsStr, cause: &io::Error) -> Self {
        use io::ErrorKind::{NotFound, PermissionDenied, QuotaExceeded, StaleNetworkFileHandle, StorageFull};
        let cure = match cause.kind() {
            StorageFull | QuotaExceeded => Some("Free some space and run the same command again"),
            NotFound => Some("Check the path"),
            PermissionDenied => Some("Check the permissions"),
            _ => None,
        };
        let reason = match cause.kind() {
            NotFound => Reason::NotFound,
            StaleNetworkFileHandle => Reason::Changed,
            _ => Reason::OsError,
        };
        let text = format!("cannot {action} {}: {cause}", path.display());
        let mut error = Self::new(ErrorKind::Io, reason, text).about(path);
        error.0.cure = cure.map(Into::into);
        // A missing object has no number from the operating system.
        error.0.errno = cause.raw_os_error().or((reason == Reason::NotFound).then_some(libc::ENOENT));
        error
    }

    /// Ends the message with what the user can do, in place of any such advice that it had.
    pub fn with_cure(mut self, cure: impl Display) -> Self {
        self.0.cure = Some(cure.to_string());
        self
    }

    /// What went wrong, without the cure.
    pub fn cause(&self) -> &str {
        &self.0.text
    }

    /// Whether a file of a store is missing, or does not hold what it should.
    pub fn is_damage(&self) -> bool {
        matches!((self.kind(), self.reason()), (ErrorKind::Store, Reason::Damaged) | (ErrorKind::Io, Reason::NotFound))
    }

    /// Records the path, which the text already names.
    pub fn about(mut self, path: impl AsRef<OsStr>) -> Self {
        self.0.path = Some(path.as_ref().into());
        self
    }

    /// Records the path, and begins the message with it.
    pub fn in_file(mut self, path: impl AsRef<OsStr>) -> Self {
        self.0.heading = Some(path.as_ref().display().to_string());
        self.about(path)
    }

    /// Records the path and the line, and begins the message with them.
    pub fn at_record(mut self, position: RecordPosition) -> Self {
        let RecordPosition { path, noun, number } = position;
        self.0.heading = Some(format!("{}, {noun} {number}", path.display()));
        self.0.line = Some(number);
        self.about(path)
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn reason(&self) -> Reason {
        self.0.reason
    }

    pub fn path(&self) -> Option<&OsStr> {
        self.0.path.as_deref()
    }

    pub fn line(&self) -> Option<u64> {
        self.0.line
    }

    pub fn errno(&self) -> Option<i32> {
        self.0.errno
    }

    /// Whether an input could not be read, at a line that is not known yet.
    pub fn is_about_an_input_file(&self) -> bool {
        self.kind() == ErrorKind::Input && self.path().is_some() && self.line().is_none()
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(heading) = &self.0.heading {
            write!(out, "{heading}: ")?;
        }
        out.write_str(&self.0.text)?;
        self.0.cure.as_ref().map_or(Ok(()), |cure| write!(out, ". {cure}"))
    }
}

impl std::error::Error for Error {}

/// Adds the action and the path to an I/O error.
pub trait IoContext<T> {
    fn io_context(self, action: &str, path: impl AsRef<OsStr>) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn io_context(self, action: &str, path: impl AsRef<OsStr>) -> Result<T> {
        self.map_err(|cause| Error::io(action, path.as_ref(), &cause))
    }
}
