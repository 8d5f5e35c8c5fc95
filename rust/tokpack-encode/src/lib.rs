//! Text and chat to token ids. This crate knows no files and no Python.
//!
//! A [`Tokenizer`] runs on the first of three engines that can load its file: tokpack's own
//! byte-level BPE (`kernel`), `tokenizers` 1.x, or `tokenizers` 0.23 (both in `library`).

pub mod chat;
mod definition;
mod encoder;
mod kernel;
mod library;
mod tokenizer;

pub use encoder::{Encoder, EncoderPool, SpecialTokens};
pub use kernel::bit_mask;
pub use tokenizer::Tokenizer;

/// Names everything that decides ids. It is part of a store's recipe, so it changes only when ids do.
pub const ENGINE: &str = "tokenizers-1.0/1";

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
