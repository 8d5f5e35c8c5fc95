//! The two Hugging Face engines, for every tokenizer that the kernel does not recognise.

use std::collections::HashMap;

use serde_json::Value;
use tokenizers::pipeline::{EncodeOptions, PipelineToken, PipelineTokenizer};

use crate::{Error, Result, SpecialTokens};

pub(crate) struct Library {
    engine: Engine,
    ids: HashMap<String, u32>,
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
        Ok(Self { engine, ids })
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

    pub fn encode(&self, text: &str, special: SpecialTokens, ids: &mut Vec<u32>) -> Result<()> {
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
    tokenizers::canonicalize_value(&mut file).ok()?;
    let tokenizer = tokenizers::from_json(&file.to_string()).ok()?;
    // A split pattern that this release has no grammar for loads, and fails only on use.
    tokenizer.encode_into("a 1.", &EncodeOptions::no_specials(), &mut Vec::new()).ok()?;
    Some(tokenizer)
}
