//! Builds the kernel for a `tokenizer.json`, if it implements every step. An error says which one it lacks.

use serde::Deserialize;
use serde_json::Value;

use super::outline::Section;
use super::sentencepiece::splitter_for_merges;
use super::{Definition, json_model};
use crate::kernel::normalize::{Normalizer, PieceNormalizer, PrefixSpace, normalize};
use crate::kernel::spelling::{METASPACE, Spelling};
use crate::kernel::split::{Behavior, GPT2_PATTERN, Splitter, Step, Syntax, splitter_for};
use crate::kernel::{AddedToken, AddedTokens, Kernel, Model, Unknown};
use crate::{Error, Result};

/// The parts that differ between byte-level BPE and SentencePiece's.
struct Family {
    piece_normalizer: PieceNormalizer,
    splitter: Box<dyn Splitter>,
    model: Model,
}

/// Builds the fast BPE encoder from a `tokenizer.json`, or says why that file needs the general library.
pub(crate) fn kernel(definition: &Definition) -> Result<Kernel> {
    let model = &definition.model;
    let sections = definition.vocab.as_ref().zip(definition.merges.as_ref());
    let (vocab, merges) = sections.ok_or(Error::new("its model is not BPE"))?;
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    if affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
        return Err(Error::new("its tokens mark the starts or ends of words"));
    }
    let normalizers = normalizers(&definition.normalizer_steps())?;
    let has_metaspace = normalizers.iter().any(|step| matches!(step, Normalizer::Metaspace));
    let is_byte_level = definition.split_steps().iter().any(|step| step["type"] == "ByteLevel");
    let Family { piece_normalizer, splitter, model } = match (is_byte_level, has_metaspace) {
        (true, true) => return Err(unknown_step("normalizer", "Replace")),
        (true, false) => byte_level(definition, vocab, merges)?,
        (false, _) => sentencepiece(definition, vocab, merges, has_metaspace)?,
    };

    let mut added = definition.added_tokens.clone();
    added.sort_by_key(|token| token.id);
    check_numbering(&added, &model)?;
    let (mut normalized, raw): (Vec<_>, Vec<_>) = added.iter().cloned().partition(|token| token.normalized);
    for token in &mut normalized {
        token.content = normalize(&normalizers, &token.content, false).into_owned();
    }
    let decoder =
        if is_byte_level { None } else { Deserialize::deserialize(&definition.decoder).map_err(Error::new)? };
    Ok(Kernel {
        added,
        raw_tokens: AddedTokens::new(raw, false)?,
        normalizers,
        normalized_tokens: AddedTokens::new(normalized, has_metaspace)?,
        piece_normalizer,
        splitter,
        model,
        decoder,
    })
}

fn byte_level(definition: &Definition, vocab: &Section, merges: &Section) -> Result<Family> {
    let mut steps = definition.split_steps();
    let last = steps.pop_if(|step| step["type"] == "ByteLevel");
    let last = last.ok_or(Error::new("it splits again after ByteLevel"))?;
    let adds_space = last["add_prefix_space"] == true;
    if adds_space && !steps.is_empty() {
        return Err(Error::new("it puts a space before each piece"));
    }
    let mut steps: Vec<Step> = steps.into_iter().map(|step| split_step(definition, step)).collect::<Result<_>>()?;
    if last["use_regex"] != false {
        steps.push(Step::isolating(GPT2_PATTERN, Syntax::Fancy));
    }
    let splitter = splitter_for(&steps)?;

    let file = &definition.model;
    let (vocabulary, merges) = json_model::read(vocab, merges, Spelling::ByteLevel, None)?;
    let model = Model::of_bytes(vocabulary, &merges, file.ignore_merges)?;
    if !model.missing_bytes().is_empty() && (file.unk_token.is_some() || file.byte_fallback == Some(true)) {
        return Err(Error::new("it has an unknown token in place of some bytes"));
    }
    let prefix_space = if adds_space { PrefixSpace::Always } else { PrefixSpace::Never };
    Ok(Family { piece_normalizer: PieceNormalizer { metaspace: false, prefix_space }, splitter, model })
}

fn split_step(definition: &Definition, step: &Value) -> Result<Step> {
    let (pattern, syntax) = match (kind(step), step["pattern"]["Regex"].as_str(), step["pattern"]["String"].as_str()) {
        ("Digits", ..) => return Ok(Step::digits(step["individual_digits"] == true)),
        ("Split", Some(regex), _) => (regex.into(), definition.syntax_of(regex)),
        ("Split", _, Some(text)) if !text.is_empty() => (regex_syntax::escape(text), Syntax::Fancy),
        (other, ..) => return Err(unknown_step("pre-tokenizer", other)),
    };
    let behavior = Behavior::deserialize(&step["behavior"]).map_err(Error::new)?;
    Ok(Step { pattern, syntax, behavior, invert: step["invert"] == true })
}

/// `has_metaspace` says whether the normalizer has already made `▁` of each space.
fn sentencepiece(definition: &Definition, vocab: &Section, merges: &Section, has_metaspace: bool) -> Result<Family> {
    let mut steps = definition.split_steps();
    // Gemma splits at spaces when none are left.
    steps.retain(|step| !(has_metaspace && step["pattern"]["String"] == " " && step["invert"] == false));
    let (piece_normalizer, cut_before_spaces) = match steps[..] {
        [] if has_metaspace => (PieceNormalizer::default(), false),
        [] => return Err(Error::new("it is neither byte-level nor SentencePiece")),
        [step] if kind(step) == "Metaspace" && step["replacement"] == METASPACE => {
            (PieceNormalizer { metaspace: true, prefix_space: prepend_scheme(step)? }, step["split"] != false)
        }
        [.., step] => return Err(unknown_step("pre-tokenizer", kind(step))),
    };

    let file = &definition.model;
    if file.ignore_merges {
        return Err(Error::new("it is SentencePiece with ignore_merges"));
    }
    let unknown_name = file.unk_token.as_deref().filter(|_| file.byte_fallback != Some(true));
    let (vocabulary, merges) = json_model::read(vocab, merges, Spelling::Metaspace, unknown_name)?;
    let unknown = match unknown_name.and_then(|name| vocabulary.id_of_name(name)) {
        _ if file.byte_fallback == Some(true) => Unknown::as_bytes(&vocabulary)?,
        Some(id) if file.fuse_unk == Some(true) => Unknown::Token(id),
        _ => return Err(Error::new("it has neither byte fallback nor a fused unknown token")),
    };
    let splitter = splitter_for_merges(&vocabulary, &merges, cut_before_spaces);
    Ok(Family { piece_normalizer, splitter, model: Model::of_characters(vocabulary, &merges, unknown)? })
}

fn prepend_scheme(metaspace: &Value) -> Result<PrefixSpace> {
    match (metaspace["prepend_scheme"].as_str(), metaspace["add_prefix_space"].as_bool()) {
        (Some("never"), _) => Ok(PrefixSpace::Never),
        (Some("first"), None | Some(true)) => Ok(PrefixSpace::First),
        (Some("always") | None, None | Some(true)) => Ok(PrefixSpace::Always),
        _ => Err(Error::new("its Metaspace has an unclear prepend_scheme")),
    }
}

fn normalizers(steps: &[&Value]) -> Result<Vec<Normalizer>> {
    let is_metaspace =
        |step: &Value| kind(step) == "Replace" && step["pattern"]["String"] == " " && step["content"] == METASPACE;
    let has_metaspace = steps.iter().any(|step| is_metaspace(step));
    let mut normalizers = Vec::new();
    let mut is_after_metaspace = false;
    for &step in steps {
        normalizers.push(match (kind(step), step["prepend"].as_str()) {
            ("Prepend", Some(METASPACE)) if has_metaspace => Normalizer::Prepend(" ".into()),
            // Any other step could make a space, which the kernel would take for a `▁`.
            (other, _) if is_after_metaspace => return Err(unknown_step("normalizer", other)),
            ("Prepend", Some(prefix)) => Normalizer::Prepend(prefix.into()),
            ("Replace", _) if is_metaspace(step) => Normalizer::Metaspace,
            ("NFC", _) => Normalizer::Nfc,
            ("NFD", _) => Normalizer::Nfd,
            ("NFKC", _) => Normalizer::Nfkc,
            ("NFKD", _) => Normalizer::Nfkd,
            (other, _) => return Err(unknown_step("normalizer", other)),
        });
        is_after_metaspace |= is_metaspace(step);
    }
    Ok(normalizers)
}

/// The library numbers added tokens itself, whatever the file says. `added` is in the order of its ids.
fn check_numbering(added: &[AddedToken], model: &Model) -> Result<()> {
    let mut next_id = model.vocabulary.count();
    let mut seen = foldhash::HashSet::default();
    for token in added {
        if model.token_id(&token.content).unwrap_or(next_id) != token.id || !seen.insert(&token.content) {
            return Err(Error::new(format!("its added token {} is out of sequence", token.id)));
        }
        next_id = next_id.max(token.id + 1);
    }
    Ok(())
}

fn kind(step: &Value) -> &str {
    step["type"].as_str().unwrap_or("untyped")
}

fn unknown_step(component: &str, kind: &str) -> Error {
    Error::new(format!("its {component} has a {kind} step"))
}
