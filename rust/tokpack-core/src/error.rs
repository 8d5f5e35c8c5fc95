use std::io;
use std::path::{Path, PathBuf};

/// Each message names the cause, the place and, where there is one, the cure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller passed a value that can never work.
    #[error("{0}")]
    Argument(String),
    /// The inputs hold a bad record, or nothing to tokenize.
    #[error("{0}")]
    Input(String),
    #[error("{}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: String },
    /// The tokenizer or its chat template does not suit the job.
    #[error("{0}")]
    Tokenizer(String),
    /// A store or token file is damaged, unfinished or of a newer format.
    #[error("{0}")]
    Store(String),
    /// A plan is damaged, or the documents cannot be packed as asked.
    #[error("{0}")]
    Plan(String),
    /// Something saved was made from other data or options than it is now used with.
    #[error("{0}")]
    Mismatch(String),
    #[error("cannot {action} {}: {source}{}", path.display(), cure(source))]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("there is no room in memory for an array of {0} bytes")]
    OutOfMemory(usize),
    #[error("the job was interrupted; run it again to finish it")]
    Interrupted,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn input(path: &Path, fault: impl std::fmt::Display) -> Self {
        Self::Unreadable { path: path.into(), cause: fault.to_string() }
    }

    pub(crate) fn damaged(path: &Path, fault: impl std::fmt::Display) -> Self {
        Self::Store(format!("{} is damaged: {fault}. Copy it again, or write it anew", path.display()))
    }

    pub(crate) fn newer_format(path: &Path, found: u64, known: u64) -> String {
        let path = path.display();
        format!("{path} has format version {found}, and this tokpack reads up to version {known}. Upgrade tokpack")
    }
}

fn cure(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ". Free some space and run the same command again",
        io::ErrorKind::NotFound => ". Check the path",
        io::ErrorKind::PermissionDenied => ". Check the permissions",
        _ => "",
    }
}

/// Adds the action and the path to an I/O error.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { action, path: path.into(), source })
    }
}
