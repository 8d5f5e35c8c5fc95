//! Reads the kinds of tokenizer file, each into a kernel that gives its own library's ids.

mod definition;
mod hugging_face;
mod json_model;
mod outline;
mod ranks;
mod sentencepiece;

use std::collections::BTreeMap;

use serde::Deserialize;

pub(crate) use self::definition::Definition;
pub(crate) use self::hugging_face::kernel as hugging_face;
pub(crate) use self::ranks::{tekken, tiktoken};
pub(crate) use self::sentencepiece::load as sentencepiece;
use crate::kernel::normalize::PrefixSpace;
use crate::kernel::{AddedToken, Kernel, Model};
use crate::{Error, Result};

/// A file's contents, which stay with whoever read them.
pub type FileBytes = std::sync::Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Takes a file as JSON text, without any byte order mark.
pub(crate) fn json_text(file: &[u8]) -> Result<&str> {
    Ok(simdutf8::compat::from_utf8(file).map_err(Error::new)?.trim_start_matches('\u{feff}'))
}

/// The kinds of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    HuggingFace,
    Tekken,
    SentencePiece,
    /// A `tiktoken.Encoding`, as tokpack saves one.
    Tiktoken,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::HuggingFace, Self::Tekken, Self::SentencePiece, Self::Tiktoken];

    /// Its usual name, under which a store keeps it.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::HuggingFace => "tokenizer.json",
            Self::Tekken => "tekken.json",
            Self::SentencePiece => "tokenizer.model",
            Self::Tiktoken => "tiktoken.json",
        }
    }
}

/// What the files beside a tokenizer say of it.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub added_tokens: Vec<AddedToken>,
    /// A `tokenizer.json` heeds `add_bos` only if its post-processor puts nothing before a text, and never `add_eos`.
    pub add_bos: bool,
    pub bos_token: Option<String>,
    pub add_eos: bool,
    /// For a SentencePiece model that puts a space before a text: which stretches between control tokens get one.
    pub prefix_space: PrefixSpace,
}

/// A tokenizer from another library than Hugging Face's.
pub(crate) struct Foreign {
    pub kernel: Kernel,
    /// Its special tokens, by their keys in a config, such as `eos_token`.
    pub roles: BTreeMap<&'static str, String>,
    /// The config's tokens that the file lacks.
    pub amendments: Vec<AddedToken>,
}

/// The config's tokens that are neither the model's nor `added`. Their ids must be free.
fn new_tokens(config: &Config, model: &Model, added: &[AddedToken]) -> Result<Vec<AddedToken>> {
    let is_known = |content: &str| model.token_id(content).is_some() || added.iter().any(|own| own.content == content);
    let is_taken = |id| !model.vocabulary.bytes(id).is_empty() || added.iter().any(|own| own.id == id);
    let new = config.added_tokens.iter().filter(|token| !is_known(&token.content));
    new.map(|token| {
        if is_taken(token.id) || token.id >= i32::MAX as u32 {
            Err(Error::new(format!("its config gives {:?} the id {}, which is not free", token.content, token.id)))
        } else {
            Ok(AddedToken { normalized: false, ..token.clone() })
        }
    })
    .collect()
}

/// A token that is matched wherever it stands in the raw text.
fn control_token(id: u32, content: &str) -> AddedToken {
    AddedToken { id, content: content.into(), special: true, ..AddedToken::default() }
}
