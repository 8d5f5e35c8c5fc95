//! The well-known split patterns. Each file has one family's classes, piece starts and safe cuts.
//!
//! Common cases are a few operations for 64 bytes. Rare ones are put right a bit at a time.

mod deepseek;
mod gpt2;
mod llama3;
mod o200k;
mod rules;

pub(super) use self::deepseek::DeepSeek;
pub(super) use self::gpt2::Gpt2;
pub(super) use self::llama3::Llama3;
pub(super) use self::o200k::O200k;
