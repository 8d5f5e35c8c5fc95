//! Byte-level BPE for the GPT-2, Llama 3 and Qwen families.
//!
//! A text passes through four layers:
//! 1. `added` cuts out added tokens, around an optional NFC pass.
//! 2. `split` finds where the pattern's pieces start, 64 bytes at a time.
//! 3. `cache` answers pieces that this thread has seen before, which is nearly all of them.
//! 4. `merge` runs BPE on the rest, after `seams` has cut them where no merge can cross.

mod added;
mod cache;
mod merge;
mod pieces;
mod seams;
mod split;
mod table;
mod vocabulary;

use std::borrow::Cow;
use std::ops::Range;

use serde_json::Value;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use self::added::AddedTokens;
pub(crate) use self::added::Segment;
use self::merge::Merges;
use self::pieces::PieceEncoder;
pub use self::split::bit_mask;
pub(crate) use self::split::slices;
use self::split::{Pattern, Splitter};
use self::vocabulary::Vocabulary;
pub(crate) use self::vocabulary::unspell;
use crate::SpecialTokens;
use crate::definition::{Definition, GPT2_PATTERN, isolating_pattern};

const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Text is split this much at a time, so that the working arrays stay in the first-level cache.
const SLICE_BYTES: usize = 8 << 10;

pub(crate) struct Kernel {
    pattern: Pattern,
    nfc: bool,
    raw_tokens: AddedTokens,
    normalized_tokens: AddedTokens,
    model: Model,
}

/// What turns one piece into ids.
struct Model {
    vocabulary: Vocabulary,
    merges: Merges,
    /// A piece that is in the vocabulary is that token, whatever the merges would make of it.
    whole_pieces: bool,
}

/// One thread's buffers and cache, allocated on first use.
#[derive(Default)]
pub(crate) struct Workspace(Option<Box<(Splitter, PieceEncoder)>>);

impl Kernel {
    /// Builds the kernel if it implements every step of the definition.
    pub fn recognise(definition: &Definition) -> Option<Self> {
        let pattern = recognise_pattern(definition.split_steps())?;
        let nfc = recognise_normalizer(&definition.normalizer)?;
        let model = &definition.model;
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        if definition.decoder["type"] != "ByteLevel" || affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
            return None;
        }
        let mut vocabulary = Vocabulary::parse(model.vocab)?;
        let merges = Merges::parse(model.merges?, &vocabulary)?;
        if !merges.missing_bytes.is_empty() && (model.unk_token.is_some() || model.byte_fallback == Some(true)) {
            return None;
        }
        vocabulary.add(&definition.added_tokens)?;
        let tokens = |normalized| definition.added_tokens.iter().filter(move |token| token.normalized == normalized);
        if nfc && !tokens(true).all(|token| unicode_normalization::is_nfc(&token.content)) {
            return None;
        }
        Some(Self {
            pattern,
            nfc,
            raw_tokens: AddedTokens::new(tokens(false))?,
            normalized_tokens: AddedTokens::new(tokens(true))?,
            model: Model { vocabulary, merges, whole_pieces: model.ignore_merges },
        })
    }

    pub fn vocab_size(&self) -> u32 {
        self.model.vocabulary.size()
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.model.vocabulary.id_of_spelling(token)
    }

    /// Visits each token's place in `text`, of which `ids` are all the tokens. Fails unless they stand for all of it.
    pub fn lay_out(&self, text: &str, ids: &[u32], mut visit: impl FnMut(Range<usize>)) -> Option<()> {
        if matches!(self.normalize(text), Cow::Owned(normal) if normal != text) {
            return None;
        }
        // Every other step can only leave bytes out, so lengths that add up to the text's are in their places.
        let mut at = 0;
        for &id in ids {
            let length = self.model.vocabulary.length_in(text.as_bytes().get(at..)?, id)?;
            visit(at..at + length);
            at += length;
        }
        (at == text.len()).then_some(())
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.model.vocabulary.bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Cuts `text` into added tokens and the normalized text between them.
    pub fn segments(&self, text: &str, special: SpecialTokens, visit: &mut impl FnMut(Segment)) {
        self.raw_tokens.split(text, special, &mut |segment| match segment {
            Segment::Text(text) => self.normalized_tokens.split(&self.normalize(text), special, visit),
            token => visit(token),
        });
    }

    /// Appends the ids of one text segment.
    pub fn encode(&self, text: &str, workspace: &mut Workspace, ids: &mut Vec<u32>) {
        let (splitter, pieces) = &mut **workspace.0.get_or_insert_default();
        for slice in slices(text, SLICE_BYTES) {
            let (padded, bounds) = splitter.split(slice, self.pattern);
            pieces.encode(&self.model, padded, bounds, ids);
        }
    }

    fn normalize<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !self.nfc || text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes {
            return text.into();
        }
        Cow::Owned(text.nfc().collect())
    }
}

fn recognise_pattern(steps: &[Value]) -> Option<Pattern> {
    let (last, before) = steps.split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
        return None;
    }
    match (before, last["use_regex"].as_bool().unwrap_or(true)) {
        ([], true) => Some(Pattern::Gpt2),
        ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => {
            Some(Pattern::Gpt2Digits)
        }
        ([split], false) => match isolating_pattern(split)? {
            GPT2_PATTERN => Some(Pattern::Gpt2),
            LLAMA3_PATTERN => Some(Pattern::Llama3),
            QWEN_PATTERN => Some(Pattern::Qwen),
            _ => None,
        },
        _ => None,
    }
}

/// Whether the normalizer is NFC, if it is that or nothing.
fn recognise_normalizer(normalizer: &Value) -> Option<bool> {
    match normalizer["type"].as_str() {
        None => normalizer.is_null().then_some(false),
        Some("NFC") => Some(true),
        Some("Sequence") => normalizer["normalizers"]
            .as_array()?
            .iter()
            .try_fold(false, |nfc, step| Some(nfc | recognise_normalizer(step)?)),
        Some(_) => None,
    }
}
