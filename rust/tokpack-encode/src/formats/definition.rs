//! The parts of a `tokenizer.json` that decide which engine runs it.
//!
//! `tokenizers` 1.x saves a newer dialect ("2.0") than the Hub's files use. Every engine is given
//! the older one, so the newer is translated here.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::outline::{Outline, Section};
use crate::kernel::AddedToken;
use crate::kernel::split::{GPT2_PATTERN, Syntax};
use crate::{Error, Result};

#[derive(Deserialize)]
pub(crate) struct Definition<'a> {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    piece_normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    pub decoder: Value,
    pub model: Model,
    /// The model's tokens and merges, which are not parsed yet.
    #[serde(skip)]
    pub vocab: Option<Section<'a>>,
    #[serde(skip)]
    pub merges: Option<Section<'a>>,
    /// The patterns that the newer dialect marks as written for fancy-regex.
    #[serde(skip)]
    fancy_patterns: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Model {
    /// Every model has one.
    #[serde(rename = "vocab")]
    _vocab: IgnoredAny,
    /// Named so that a second one is refused.
    #[serde(rename = "merges")]
    _merges: Option<IgnoredAny>,
    pub unk_token: Option<String>,
    pub byte_fallback: Option<bool>,
    pub fuse_unk: Option<bool>,
    pub dropout: Option<f64>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    #[serde(default)]
    pub ignore_merges: bool,
    #[serde(default)]
    byte_level: bool,
}

impl<'a> Definition<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        let Outline { vocab, merges, rest } = Outline::of(json);
        // Only the whole file gives an error its right line.
        let parsed = serde_json::from_str(&rest).or_else(|_| serde_json::from_str(json));
        let mut definition = Self { vocab, merges, ..parsed.map_err(Error::new)? };
        if definition.model.dropout.is_some_and(|share| share > 0.0) {
            return Err(Error::new("it uses BPE dropout, which makes ids random; set model.dropout to null"));
        }
        for component in [&mut definition.normalizer, &mut definition.pre_tokenizer, &mut definition.decoder] {
            spell_out(component, &mut definition.fancy_patterns);
        }
        definition.fold_into_pre_tokenizer()?;
        Ok(definition)
    }

    /// Takes over a config's added tokens, as transformers does, and returns those that change anything.
    pub fn amend(&mut self, tokens: &[AddedToken]) -> Vec<AddedToken> {
        let mut indices: foldhash::HashMap<String, usize> =
            self.added_tokens.iter().enumerate().map(|(index, token)| (token.content.clone(), index)).collect();
        let has_normalizer = !self.normalizer_steps().is_empty();
        let mut amendments = Vec::new();
        for token in tokens {
            let index = *indices.entry(token.content.clone()).or_insert(self.added_tokens.len());
            match self.added_tokens.get_mut(index) {
                None => self.added_tokens.push(token.clone()),
                Some(own) => {
                    // A flag that moves no id must not make a released store look like another tokenizer's.
                    let normalized = if has_normalizer { token.normalized } else { own.normalized };
                    let amended = AddedToken { id: own.id, special: own.special, normalized, ..token.clone() };
                    if amended == *own {
                        continue;
                    }
                    *own = amended;
                }
            }
            amendments.push(self.added_tokens[index].clone());
        }
        amendments
    }

    pub fn syntax_of(&self, pattern: &str) -> Syntax {
        if self.fancy_patterns.iter().any(|fancy| fancy == pattern) { Syntax::Fancy } else { Syntax::Oniguruma }
    }

    /// The pre-tokenizer as a list of steps.
    pub fn split_steps(&self) -> Vec<&Value> {
        steps_of(&self.pre_tokenizer, "pretokenizers")
    }

    /// The normalizer as a list of steps.
    pub fn normalizer_steps(&self) -> Vec<&Value> {
        steps_of(&self.normalizer, "normalizers")
    }

    /// The ids that the post-processor puts before and after a text.
    pub fn frame(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let mut processor = self.post_processor.clone();
        tokenizers::canonicalize_post_processor(&mut processor).map_err(Error::new)?;
        let template = tokenizers::post_processor_from_json(&processor.to_string()).map_err(Error::new)?.single;
        let [before, after] =
            [template.prefix, template.suffix].map(|run| run.iter().map(|(token, _)| token.id()).collect());
        Ok((before, after))
    }

    /// Each special token that the post-processor's templates name, with the id that they give it.
    pub fn named_in_frame(&self) -> Vec<(String, u32)> {
        let steps = self.post_processor["processors"].as_array().into_iter().flatten().chain([&self.post_processor]);
        let entries = steps.filter_map(|step| step["special_tokens"].as_object()).flat_map(|entries| entries.values());
        let named = |entry: &Value| Some((entry["tokens"][0].as_str()?.into(), entry["ids"][0].as_u64()? as u32));
        entries.filter_map(named).collect()
    }

    /// The whole file in the older dialect, without the steps that tokpack does itself or never wants.
    pub fn for_library(&self, json: &str) -> Result<Value> {
        let mut file: Value = serde_json::from_str(json).map_err(Error::new)?;
        if let Some(model) = file["model"].as_object_mut() {
            model.remove("byte_level");
        }
        Ok(json!({
            "version": "1.0",
            "added_tokens": self.added_tokens,
            "normalizer": self.normalizer,
            "pre_tokenizer": self.pre_tokenizer,
            "decoder": self.decoder,
            "model": file["model"].take(),
        }))
    }

    /// The newer dialect moves two jobs of the pre-tokenizer to the model and to a piece normalizer.
    fn fold_into_pre_tokenizer(&mut self) -> Result<()> {
        let piece = self.piece_normalizer.take();
        let mut steps = self.split_steps().into_iter().cloned().collect::<Vec<_>>();
        match piece["type"].as_str() {
            None if !self.model.byte_level => return Ok(()),
            None | Some("PrefixSpace") => {}
            Some("Metaspace") => {
                let replacement = &piece["replacement"];
                let split = steps.first().is_some_and(|step| {
                    step["pattern"]["String"] == *replacement && step["behavior"] == "MergedWithNext"
                });
                let metaspace = json!({
                    "type": "Metaspace", "replacement": replacement, "prepend_scheme": piece["prepend"], "split": split,
                });
                steps.splice(..usize::from(split), [metaspace]);
                if piece["whitespace_match"] == "any_unicode" {
                    steps.insert(0, json!({"type": "WhitespaceSplit"}));
                }
            }
            Some(other) => return Err(Error::new(format!("its piece normalizer {other} is not supported"))),
        }
        if self.model.byte_level {
            let add_prefix_space = piece["type"] == "PrefixSpace";
            let use_regex = steps.pop_if(|step| isolating_pattern(step) == Some(GPT2_PATTERN)).is_some();
            let byte_level = |add_prefix_space, use_regex| json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex});
            if add_prefix_space && !steps.is_empty() {
                return Err(Error::new("a PrefixSpace piece normalizer with a custom pre-tokenizer is not supported"));
            }
            steps.push(byte_level(add_prefix_space, use_regex));
        }
        self.pre_tokenizer = match steps.len() {
            1 => steps.remove(0),
            _ => json!({"type": "Sequence", "pretokenizers": steps}),
        };
        Ok(())
    }
}

/// A component's steps, with sequences taken apart. `members` is the key under which a sequence has them.
fn steps_of<'a>(component: &'a Value, members: &str) -> Vec<&'a Value> {
    match component[members].as_array() {
        Some(steps) => steps.iter().flat_map(|step| steps_of(step, members)).collect(),
        None if component.is_null() => Vec::new(),
        None => vec![component],
    }
}

/// The pattern of a step that makes each match of a regex a piece.
fn isolating_pattern(step: &Value) -> Option<&str> {
    // Removing what does not match comes to the same for patterns that match everything.
    let isolates =
        matches!((step["behavior"].as_str()?, step["invert"].as_bool()?), ("Isolated", false) | ("Removed", true));
    step["pattern"]["Regex"].as_str().filter(|_| step["type"] == "Split" && isolates)
}

/// Writes the defaults that the newer dialect leaves out, and its regex objects as plain strings.
fn spell_out(component: &mut Value, fancy_patterns: &mut Vec<String>) {
    match component {
        Value::Array(items) => items.iter_mut().for_each(|part| spell_out(part, fancy_patterns)),
        Value::Object(fields) => {
            if fields.get("type").is_some_and(|kind| kind == "Split") {
                fields.entry("behavior").or_insert("Isolated".into());
                fields.entry("invert").or_insert(false.into());
            }
            if let Some(regex) = fields.get_mut("Regex").filter(|regex| regex.is_object()) {
                if regex["syntax"] != "oniguruma" {
                    fancy_patterns.extend(regex["pattern"].as_str().map(String::from));
                }
                *regex = regex["pattern"].take();
            }
            for part in fields.values_mut() {
                spell_out(part, fancy_patterns);
            }
        }
        _ => {}
    }
}
