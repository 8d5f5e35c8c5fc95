//! The two Hugging Face engines, for every tokenizer that the kernel does not recognise.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Once, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::pipeline::{EncodeOptions, PipelineToken, PipelineTokenizer};

use crate::kernel::spelling::{Spelling, fallback_byte};
use crate::{Error, Result};

/// What becomes of a control string inside a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SpecialTokens {
    #[default]
    Match,
    Text,
}

pub(crate) struct Library {
    engine: Engine,
    ids: HashMap<String, u32>,
    added: HashSet<String>,
    is_byte_level: bool,
    token_bytes: OnceLock<HashMap<u32, (Vec<u8>, bool)>>,
}

enum Engine {
    Current(PipelineTokenizer),
    /// 0.23 keeps the treatment of special tokens in the tokenizer, hence one for each.
    Legacy {
        matching: Box<tokenizers_legacy::Tokenizer>,
        literal: Box<tokenizers_legacy::Tokenizer>,
    },
}

impl Library {
    /// Loads a `tokenizer.json` into Hugging Face's current engine, or into the older one if that cannot read it.
    pub fn load(file: Value) -> Result<Self> {
        let legacy_json = file.to_string();
        let mut ids: HashMap<String, u32> = match &file["model"]["vocab"] {
            Value::Object(entries) => {
                entries.iter().filter_map(|(token, id)| Some((token.clone(), id.as_u64()?.try_into().ok()?))).collect()
            }
            Value::Array(scored) => {
                scored.iter().zip(0..).filter_map(|(entry, id)| Some((entry[0].as_str()?.into(), id))).collect()
            }
            _ => HashMap::new(),
        };
        let added = file["added_tokens"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|token| Some(token["content"].as_str()?.into()))
            .collect();
        let is_byte_level =
            [&file["pre_tokenizer"], &file["decoder"]].iter().any(|step| step.to_string().contains("ByteLevel"));
        let engine = match load_current(file) {
            Some(current) => {
                let added = current.get_added_vocabulary().get_added_tokens_decoder();
                ids.extend(added.iter().map(|(id, token)| (token.content.clone(), *id)));
                Engine::Current(current)
            }
            None => {
                let matching: Box<tokenizers_legacy::Tokenizer> = Box::new(legacy_json.parse().map_err(Error::new)?);
                let mut literal = matching.clone();
                literal.set_encode_special_tokens(true);
                ids = matching.get_vocab(true);
                Engine::Legacy { matching, literal }
            }
        };
        Ok(Self { engine, ids, added, is_byte_level, token_bytes: OnceLock::new() })
    }

    pub fn name(&self) -> &'static str {
        match self.engine {
            Engine::Current(_) => "tokenizers 1.0.0-rc.3",
            Engine::Legacy { .. } => "tokenizers 0.23.2",
        }
    }

    pub fn vocab_size(&self) -> u32 {
        self.ids.values().max().map_or(0, |id| id.saturating_add(1))
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.ids.get(token).copied()
    }

    /// A guess from the token's spelling, which the caller checks against the text.
    pub fn token_bytes(&self, id: u32) -> (&[u8], bool) {
        let guess = |spelling: &String| {
            let mut unspelled = Vec::new();
            match fallback_byte(spelling) {
                _ if self.added.contains(spelling) => (spelling.clone().into(), true),
                _ if self.is_byte_level && Spelling::ByteLevel.read(spelling, &mut unspelled).is_some() => {
                    (unspelled, false)
                }
                Some(byte) => (vec![byte], false),
                None => (spelling.replace('▁', " ").into(), false),
            }
        };
        let table =
            self.token_bytes.get_or_init(|| self.ids.iter().map(|(spelling, &id)| (id, guess(spelling))).collect());
        table.get(&id).map_or((&[], false), |(bytes, is_added)| (bytes, *is_added))
    }

    /// Every token's spelling, by id.
    pub fn spellings(&self) -> Vec<Option<String>> {
        let mut spellings = vec![None; self.vocab_size() as usize];
        for (spelling, &id) in self.ids.iter() {
            spellings[id as usize] = Some(spelling.clone());
        }
        spellings
    }

    pub fn encode(&self, text: &str, special: SpecialTokens, ids: &mut Vec<u32>) -> Result<()> {
        without_panic(|| self.encode_or_panic(text, special, ids))
    }

    fn encode_or_panic(&self, text: &str, special: SpecialTokens, ids: &mut Vec<u32>) -> Result<()> {
        let as_text = special == SpecialTokens::Text;
        match &self.engine {
            Engine::Current(tokenizer) => {
                let options = EncodeOptions { encode_special_tokens: as_text, ..EncodeOptions::no_specials() };
                let mut tokens = Vec::with_capacity(text.len() / 4);
                tokenizer.encode_into(text, &options, &mut tokens).map_err(Error::new)?;
                ids.extend_from_slice(PipelineToken::cast_slice(&tokens));
            }
            Engine::Legacy { matching, literal } => {
                let tokenizer = if as_text { literal } else { matching };
                // `encode_fast` skips offsets, which Metaspace's "first" scheme depends on.
                ids.extend_from_slice(tokenizer.encode(text, false).map_err(Error::new)?.get_ids());
            }
        }
        Ok(())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.engine {
            Engine::Current(tokenizer) => tokenizer.decode(ids, false).map_err(Error::new),
            Engine::Legacy { matching, .. } => matching.decode(ids, false).map_err(Error::new),
        }
    }
}

fn load_current(mut file: Value) -> Option<PipelineTokenizer> {
    // This release leaves a word's marker out of its fallback bytes, which neither 0.23 nor 1.0.0 does.
    let has_marker = |key| file["model"][key].as_str().is_some_and(|marker: &str| !marker.is_empty());
    if file["model"]["byte_fallback"] == true
        && (has_marker("continuing_subword_prefix") || has_marker("end_of_word_suffix"))
    {
        return None;
    }
    tokenizers::canonicalize_value(&mut file).ok()?;
    let tokenizer = tokenizers::from_json(&file.to_string()).ok()?;
    // A split pattern that this release has no grammar for loads, and fails only on use.
    tokenizer.encode_into("a 1.", &EncodeOptions::no_specials(), &mut Vec::new()).ok()?;
    Some(tokenizer)
}

/// Runs a library's code, and makes an error of a panic in it. Its regex engines panic on some long texts.
pub(crate) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static IS_CAUGHT: Cell<bool> = const { Cell::new(false) });
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_CAUGHT.get() {
                report(panic);
            }
        }));
    });
    let was_caught = IS_CAUGHT.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CAUGHT.set(was_caught);
    outcome.unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(message.unwrap_or("the tokenizers crate failed")))
    })
}
