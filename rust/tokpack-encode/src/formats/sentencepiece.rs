//! Reads SentencePiece's own `tokenizer.model`, for BPE.
//!
//! Such a file lists no merges. Any two neighbours that make a piece are joined, that of the highest score first.

use prost::Message;
use serde_json::json;

use super::{Config, Foreign, control_token, new_tokens};
use crate::kernel::normalize::{CharacterMap, Normalizer, PrefixSpace, SentencePieceNormalizer, metaspace_to_space};
use crate::kernel::spelling::{METASPACE, Spelling, fallback_byte};
use crate::kernel::split::{Joins, Splitter};
use crate::kernel::{AddedToken, AddedTokens, Kernel, Merge, Model, Tokens, Unknown, Vocabulary};
use crate::{Error, Result};

/// The fields of `sentencepiece_model.proto` that decide ids.
#[derive(Message)]
struct ModelFile {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<VocabEntry>,
    #[prost(message, required, tag = "2")]
    trainer: TrainerSpec,
    #[prost(message, required, tag = "3")]
    normalizer: NormalizerSpec,
}

#[derive(Message)]
struct VocabEntry {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

#[derive(Message)]
struct TrainerSpec {
    #[prost(int32, optional, tag = "3", default = "1")]
    model_type: Option<i32>,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(string, optional, tag = "46", default = "<s>")]
    bos_piece: Option<String>,
    #[prost(string, optional, tag = "47", default = "</s>")]
    eos_piece: Option<String>,
    #[prost(string, optional, tag = "48", default = "<pad>")]
    pad_piece: Option<String>,
}

const BPE: i32 = 2;

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    escape_whitespaces: Option<bool>,
}

/// Builds the encoder for a SentencePiece `.model` file of the BPE kind.
pub(crate) fn load(bytes: &[u8], config: &Config) -> Result<Foreign> {
    let file = ModelFile::decode(bytes).ok().filter(|file| !file.pieces.is_empty());
    let file = file.ok_or(Error::new("it is not a SentencePiece model"))?;
    if file.trainer.model_type() != BPE {
        return Err(Error::new("it is a SentencePiece model of another kind than BPE"));
    }
    if file.trainer.treat_whitespace_as_suffix || !file.normalizer.escape_whitespaces() {
        return Err(Error::new("it does not mark a space as ▁ before its word"));
    }
    let vocabulary = file.vocabulary()?;
    let merges = file.merges(&vocabulary)?;
    let unknown = match file.of_kind(UNKNOWN).next() {
        _ if file.trainer.byte_fallback => Unknown::as_bytes(&vocabulary)?,
        Some((id, _)) => Unknown::Token(id),
        None => return Err(Error::new("it has no unknown piece")),
    };
    let splitter = splitter_for_merges(&vocabulary, &merges, false);
    let model = Model::of_characters(vocabulary, &merges, unknown)?;

    let controls = file.of_kind(CONTROL).chain(file.of_kind(UNKNOWN));
    let mut raw: Vec<_> = controls.map(|(id, piece)| control_token(id, &piece.text)).collect();
    let amendments = new_tokens(config, &model, &raw)?;
    raw.extend_from_slice(&amendments);
    let symbol = |id, content: &str| AddedToken { id, content: content.into(), normalized: true, ..Default::default() };
    let mut added = raw.clone();
    added.extend(file.of_kind(USER_DEFINED).map(|(id, piece)| symbol(id, &piece.text)));
    added.sort_by_key(|token| token.id);
    // They are looked for when every space has become a `▁`, so one with a space is never found.
    let symbols = file.of_kind(USER_DEFINED).filter(|(_, piece)| !piece.text.contains(' '));
    let symbols = symbols.map(|(id, piece)| symbol(id, &metaspace_to_space(&piece.text))).collect();

    let trainer = &file.trainer;
    let roles =
        [("bos_token", trainer.bos_piece()), ("eos_token", trainer.eos_piece()), ("pad_token", trainer.pad_piece())];
    let roles = roles.into_iter().filter(|(_, name)| file.of_kind(CONTROL).any(|(_, piece)| piece.text == *name));
    let prefix_space = if file.normalizer.add_dummy_prefix() { config.prefix_space } else { PrefixSpace::Never };
    let kernel = Kernel {
        added,
        raw_tokens: AddedTokens::new(raw, false)?,
        normalizers: vec![file.normalizer(prefix_space)?],
        normalized_tokens: AddedTokens::new(symbols, true)?,
        piece_normalizer: Default::default(),
        splitter,
        model,
        decoder: Some(decoder(prefix_space)),
    };
    Ok(Foreign { kernel, roles: roles.map(|(role, name)| (role, name.into())).collect(), amendments })
}

/// A splitter that cuts wherever none of these merges can cross.
pub(super) fn splitter_for_merges(
    vocabulary: &Vocabulary,
    merges: &[Merge],
    cut_before_spaces: bool,
) -> Box<dyn Splitter> {
    let touching = merges.iter().map(|merge| {
        let bytes = vocabulary.bytes(merge.merged);
        let middle = vocabulary.length(merge.left);
        (bytes[middle - 1], bytes[middle])
    });
    Joins::new(touching, cut_before_spaces).into_splitter()
}

impl ModelFile {
    fn of_kind(&self, kind: i32) -> impl Iterator<Item = (u32, &VocabEntry)> {
        (0..).zip(&self.pieces).filter(move |(_, piece)| piece.kind() == kind)
    }

    fn vocabulary(&self) -> Result<Vocabulary> {
        let mut tokens = Tokens::default();
        let mut bytes = Vec::new();
        for (id, piece) in (0..).zip(&self.pieces) {
            bytes.clear();
            match (piece.kind(), fallback_byte(&piece.text)) {
                (BYTE, Some(byte)) => tokens.add_named(id, &piece.text, &[byte]),
                (NORMAL | UNUSED, _) if Spelling::Metaspace.read(&piece.text, &mut bytes).is_some() => {
                    tokens.add(id, &bytes)
                }
                _ => tokens.add_named(id, &piece.text, piece.text.as_bytes()),
            }?;
        }
        Ok(tokens.finish())
    }

    /// Pieces of one score have one rank, so that the leftmost goes first.
    fn merges(&self, vocabulary: &Vocabulary) -> Result<Vec<Merge>> {
        let score = |id: u32| self.pieces[id as usize].score;
        let mut tokens: Vec<_> = vocabulary.text_tokens().collect();
        tokens.sort_by(|a, b| score(b.0).total_cmp(&score(a.0)));
        let mut merges = Vec::new();
        for (equals, rank) in tokens.chunk_by(|a, b| score(a.0) == score(b.0)).zip(0..) {
            for &(merged, bytes) in equals {
                self.check_piece(vocabulary, merged, bytes)?;
                merges.extend(vocabulary.halves(bytes).map(|(left, right)| Merge { left, right, merged, rank }));
            }
        }
        Ok(merges)
    }

    /// Refuses the two kinds of piece that SentencePiece reaches in a way of its own.
    fn check_piece(&self, vocabulary: &Vocabulary, id: u32, bytes: &[u8]) -> Result<()> {
        let piece = &self.pieces[id as usize];
        if piece.kind() == UNUSED && vocabulary.halves(bytes).next().is_some() {
            return Err(Error::new(format!("its piece {:?} is turned off, but merges can make it", piece.text)));
        }
        let text = String::from_utf8_lossy(bytes);
        // A user-defined symbol never takes part in a merge.
        let is_known =
            |character: &str| vocabulary.id(character.as_bytes()).or(vocabulary.id_of_name(character)).is_some();
        if piece.kind() == NORMAL && !text.split_inclusive(|_| true).all(is_known) {
            return Err(Error::new(format!("its piece {:?} has a character that is not a piece", piece.text)));
        }
        Ok(())
    }

    fn normalizer(&self, prefix_space: PrefixSpace) -> Result<Normalizer> {
        let spec = &self.normalizer;
        let map = match &spec.precompiled_charsmap[..] {
            [] => None,
            bytes => Some(CharacterMap::parse(bytes).ok_or(Error::new("its normalizer is damaged"))?),
        };
        let symbols: Vec<&str> = self.of_kind(USER_DEFINED).map(|(_, piece)| &*piece.text).collect();
        SentencePieceNormalizer::new(map, &symbols, prefix_space, spec.remove_extra_whitespaces())
            .map(Normalizer::SentencePiece)
    }
}

fn decoder(prefix_space: PrefixSpace) -> tokenizers_legacy::DecoderWrapper {
    let stripped = if prefix_space == PrefixSpace::Never { 0 } else { 1 };
    let steps = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": METASPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": stripped, "stop": 0},
    ]});
    serde_json::from_str(&steps.to_string()).expect("these are the library's own decoders")
}
