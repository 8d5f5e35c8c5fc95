//! Text and chat to token ids. This crate reads no files and knows no Python.
//!
//! A [`Tokenizer`] runs on the first of three engines that can take its file: tokpack's own BPE (`kernel`),
//! `tokenizers` 1.x, or `tokenizers` 0.23 (both in `library`). `formats` reads the kinds of file.

pub mod chat;
mod encoder;
mod formats;
mod kernel;
mod library;
mod missing_bytes;
mod offsets;
mod special;
mod tokenizer;

pub use encoder::{Encoder, EncoderPool};
pub use formats::{Config, FileBytes, Format};
pub use kernel::vectors::{BIT_POSITIONS, escapers};
pub use kernel::{AddedToken, KIMI_PATTERN, prefetch};
pub use library::SpecialTokens;
pub use missing_bytes::MissingBytes;
pub use special::ControlStrings;
pub use tokenizer::Tokenizer;

/// Names the rules by which a tokenizer's file gives ids. It is part of a store's recipe, so it changes only when ids
/// do, and never because another engine computes them.
pub const ID_RULES: &str = "tokenizers-1.0/1";

/// A tokenizer that cannot be loaded, or a text that it cannot encode.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

pub type Result<T> = std::result::Result<T, Error>;
