//! The changes that a tokenizer makes to a text before it is split.

mod nfc;
mod sentencepiece;

use std::borrow::Cow;

use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;

pub(crate) use self::sentencepiece::{CharacterMap, SentencePieceNormalizer};
use super::spelling::METASPACE;

pub(crate) enum Normalizer {
    Nfc,
    Nfd,
    Nfkc,
    Nfkd,
    Prepend(String),
    /// Makes a space and `▁` the same. It is the `▁` that changes, since a text seldom has one.
    Metaspace,
    SentencePiece(SentencePieceNormalizer),
}

impl Normalizer {
    fn apply<'a>(&self, text: &'a str, is_first: bool) -> Cow<'a, str> {
        match self {
            _ if text.is_empty() => text.into(),
            Self::Nfc | Self::Nfd | Self::Nfkc | Self::Nfkd if text.is_ascii() => text.into(),
            Self::Nfc => nfc::compose(text),
            Self::Nfd => text.nfd().collect(),
            Self::Nfkc => text.nfkc().collect(),
            Self::Nfkd => text.nfkd().collect(),
            Self::Prepend(prefix) => [prefix, text].concat().into(),
            Self::Metaspace => metaspace_to_space(text),
            Self::SentencePiece(normalizer) => normalizer.apply(text, is_first).into(),
        }
    }
}

/// Applies the normalizers, one after another. `is_first` says that no added token comes before the text.
pub(crate) fn normalize<'a>(normalizers: &[Normalizer], text: &'a str, is_first: bool) -> Cow<'a, str> {
    let mut text = Cow::Borrowed(text);
    for normalizer in normalizers {
        if let Cow::Owned(changed) = normalizer.apply(&text, is_first) {
            text = changed.into();
        }
    }
    text
}

pub(crate) fn metaspace_to_space(text: &str) -> Cow<'_, str> {
    match memchr::memmem::find(text.as_bytes(), METASPACE.as_bytes()) {
        Some(_) => text.replace(METASPACE, " ").into(),
        None => text.into(),
    }
}

/// Which stretches of text between added tokens get a space before them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PrefixSpace {
    #[default]
    Never,
    First,
    Always,
}

impl PrefixSpace {
    fn applies(self, is_first: bool) -> bool {
        self == Self::Always || self == Self::First && is_first
    }
}

/// What `Metaspace` and `ByteLevel` do to each stretch of text between added tokens. They add no second space.
#[derive(Clone, Copy, Default)]
pub(crate) struct PieceNormalizer {
    pub metaspace: bool,
    pub prefix_space: PrefixSpace,
}

impl PieceNormalizer {
    pub(super) fn apply(self, text: &str, is_first: bool) -> Cow<'_, str> {
        let text = if self.metaspace { metaspace_to_space(text) } else { text.into() };
        let wants_space = self.prefix_space.applies(is_first);
        if wants_space && !text.is_empty() && !text.starts_with(' ') { [" ", &text].concat().into() } else { text }
    }
}
