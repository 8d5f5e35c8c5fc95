//! Reads tiktoken's kind of tokenizer, and Mistral's Tekken, which is built on it.
//!
//! Such a file lists no merges. Any two neighbours that make a token are joined, that of the lowest rank first.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use tokpack_io::parallel;

use super::json_model::Text;
use super::{Config, Foreign, control_token, new_tokens};
use crate::kernel::split::{Behavior, Step, Syntax, splitter_for};
use crate::kernel::{AddedToken, AddedTokens, Kernel, Merge, Model, Tokens};
use crate::{Error, Result};

/// The control tokens of a Tekken file that lists none, which is so up to version 7.
#[rustfmt::skip]
const EARLY_TEKKEN_CONTROLS: [&str; 20] = [
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
];
const MAX_TEKKEN_CONTROLS: u32 = 1 << 20;

#[derive(Deserialize)]
struct Entry<'a> {
    rank: u32,
    /// In base64.
    #[serde(borrow)]
    token_bytes: Text<'a>,
}

#[derive(Deserialize)]
struct TiktokenFile<'a> {
    pattern: String,
    #[serde(borrow)]
    vocab: Vec<Entry<'a>>,
    special_tokens: BTreeMap<String, u32>,
}

#[derive(Deserialize)]
struct TekkenFile<'a> {
    config: TekkenConfig,
    #[serde(borrow)]
    vocab: Vec<Entry<'a>>,
    special_tokens: Option<Vec<TekkenControl>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: u32,
    default_num_special_tokens: u32,
}

#[derive(Deserialize)]
struct TekkenControl {
    rank: u32,
    token_str: String,
}

pub(crate) fn tiktoken(json: &str, config: &Config) -> Result<Foreign> {
    let file: TiktokenFile = serde_json::from_str(json).map_err(Error::new)?;
    let controls = file.special_tokens.iter().map(|(name, &id)| control_token(id, name)).collect();
    let roles = [("eos_token", "<|endoftext|>")];
    load(&file.pattern, &file.vocab, 0, controls, &roles, config)
}

/// The control tokens take the first ids, and the file has more ranks than the model uses.
pub(crate) fn tekken(json: &str, config: &Config) -> Result<Foreign> {
    let file: TekkenFile = serde_json::from_str(json).map_err(Error::new)?;
    let reserved = file.config.default_num_special_tokens;
    let mut controls: Vec<AddedToken> = match &file.special_tokens {
        Some(listed) => listed.iter().map(|control| control_token(control.rank, &control.token_str)).collect(),
        None => EARLY_TEKKEN_CONTROLS.iter().zip(0..).map(|(name, id)| control_token(id, name)).collect(),
    };
    let ranks = file.config.default_vocab_size.checked_sub(reserved);
    let entries = ranks.and_then(|ranks| file.vocab.get(..ranks as usize));
    let fits = reserved <= MAX_TEKKEN_CONTROLS && controls.iter().all(|control| control.id < reserved);
    let entries = entries.filter(|_| fits).ok_or(Error::new("its config does not fit its lists of tokens"))?;
    controls.extend((controls.len() as u32..reserved).map(|id| control_token(id, &format!("<SPECIAL_{id}>"))));
    let roles = [("bos_token", "<s>"), ("eos_token", "</s>"), ("pad_token", "<pad>"), ("unk_token", "<unk>")];
    load(&file.config.pattern, entries, reserved, controls, &roles, config)
}

/// A token's id is its rank plus `first_id`.
fn load(
    pattern: &str,
    entries: &[Entry],
    first_id: u32,
    mut added: Vec<AddedToken>,
    roles: &[(&'static str, &str)],
    config: &Config,
) -> Result<Foreign> {
    let mut tokens = Tokens::default();
    let mut bytes = Vec::new();
    for entry in entries {
        bytes.clear();
        STANDARD.decode_vec(&*entry.token_bytes.0, &mut bytes).map_err(Error::new)?;
        tokens.add(entry.rank.saturating_add(first_id), &bytes)?;
    }
    let vocabulary = tokens.finish();
    let ranked: Vec<_> = vocabulary.text_tokens().collect();
    let merges = parallel::map_shares(ranked.len(), |share| {
        let ways = ranked[share].iter().flat_map(|&(id, bytes)| vocabulary.halves(bytes).map(move |pair| (pair, id)));
        ways.map(|((left, right), merged)| Merge { left, right, merged, rank: merged }).collect::<Vec<_>>()
    });
    let model = Model::of_bytes(vocabulary, &merges.concat(), true)?;
    if !model.missing_bytes().is_empty() {
        return Err(Error::new("some single bytes have no rank"));
    }
    if let Some(token) = added.iter().find(|token| token.id >= i32::MAX as u32) {
        return Err(Error::new(format!("the id of {:?} does not fit a store", token.content)));
    }

    let amendments = new_tokens(config, &model, &added)?;
    added.extend_from_slice(&amendments);
    added.sort_by_key(|token| token.id);
    let roles = roles.iter().filter(|(_, name)| added.iter().any(|token| token.content == *name));
    let roles = roles.map(|&(role, name)| (role, name.into())).collect();
    // tiktoken encodes the matches, and passes over the rest.
    let step = Step { behavior: Behavior::Removed, invert: true, ..Step::isolating(pattern, Syntax::Fancy) };
    let kernel = Kernel {
        raw_tokens: AddedTokens::new(added.clone(), false)?,
        added,
        normalizers: Vec::new(),
        normalized_tokens: AddedTokens::default(),
        piece_normalizer: Default::default(),
        splitter: splitter_for(&[step])?,
        model,
        decoder: None,
    };
    Ok(Foreign { kernel, roles, amendments })
}
