//! tokpack's own BPE, byte-level and SentencePiece. `formats` builds a [`Kernel`] from a tokenizer's file.
//!
//! A text passes through four layers:
//! 1. `added` cuts out added tokens, before and after `normalize`.
//! 2. `split` cuts what lies between them into pieces.
//! 3. `lookup` finds in the `cache` the pieces that this thread has seen before, which is nearly all of them.
//! 4. `model` and `merge` run BPE on a `batch` of the rest, after `seams` has cut them where no merge can cross.
//!
//! `pieces` joins the last two layers, and the `queue` takes a chat's segments through them together.

mod added;
mod batch;
mod cache;
mod hits;
mod lookup;
mod merge;
mod model;
pub(crate) mod normalize;
mod pieces;
mod queue;
mod seams;
mod spans;
pub(crate) mod spelling;
pub(crate) mod split;
mod table;
#[cfg(test)]
mod tests;
mod token_index;
mod unicode;
pub(crate) mod vectors;
mod vocabulary;

use std::ops::Range;

use tokenizers_legacy::{Decoder, DecoderWrapper};

pub use self::added::AddedToken;
pub(crate) use self::added::AddedTokens;
pub(crate) use self::merge::Merge;
pub(crate) use self::model::{Model, Unknown};
use self::normalize::{Normalizer, PieceNormalizer, normalize};
use self::pieces::PieceEncoder;
pub(crate) use self::queue::SegmentQueue;
pub(crate) use self::spans::{Spans, marker};
use self::spelling::Spelling;
pub use self::split::KIMI_PATTERN;
use self::split::Splitter;
pub use self::table::prefetch;
pub(crate) use self::token_index::Probe;
pub(crate) use self::vocabulary::{Tokens, Vocabulary};
use crate::{Error, Result};

pub(crate) struct Kernel {
    /// All added tokens as the file spells them, in the order of their ids.
    pub added: Vec<AddedToken>,
    pub raw_tokens: AddedTokens,
    pub normalizers: Vec<Normalizer>,
    pub normalized_tokens: AddedTokens,
    pub piece_normalizer: PieceNormalizer,
    pub splitter: Box<dyn Splitter>,
    pub model: Model,
    /// For SentencePiece. Byte-level tokens need none.
    pub decoder: Option<DecoderWrapper>,
}

/// An added token, or normalized text that has none.
#[derive(Clone, Copy)]
pub(crate) enum Segment<'a> {
    Text(&'a str),
    Token(u32),
}

/// One thread's buffers and cache, allocated on first use. It serves one kernel only.
#[derive(Default)]
pub(crate) struct Workspace(Option<(Box<dyn Splitter>, Box<PieceEncoder>)>);

impl Workspace {
    fn tools(&mut self, kernel: &Kernel) -> &mut (Box<dyn Splitter>, Box<PieceEncoder>) {
        self.0.get_or_insert_with(|| (kernel.splitter.fork(), Box::default()))
    }
}

impl Kernel {
    pub fn vocab_size(&self) -> u32 {
        self.model.vocabulary.size().max(self.added.last().map_or(0, |token| token.id + 1))
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        let added = self.added.iter().find(|added| added.content == token);
        added.map(|added| added.id).or_else(|| self.model.token_id(token))
    }

    /// A token as the file spells it. None for an id that is not in use.
    pub fn spelling(&self, id: u32) -> Option<String> {
        let vocabulary = &self.model.vocabulary;
        match (self.added_content(id).or_else(|| vocabulary.name(id)), vocabulary.bytes(id)) {
            (Some(name), _) => Some(name.into()),
            (None, []) => None,
            (None, bytes) => Some(self.model.spelling().write(bytes)),
        }
    }

    fn added_content(&self, id: u32) -> Option<&str> {
        let index = self.added.binary_search_by_key(&id, |token| token.id).ok()?;
        Some(&self.added[index].content)
    }

    /// The bytes of text that a token of the model stands for.
    pub fn byte_length(&self, id: u32) -> usize {
        let is_a_fallback = self.model.spelling() == Spelling::Metaspace
            && self.spelling(id).is_some_and(|spelling| spelling::fallback_byte(&spelling).is_some());
        if is_a_fallback { 1 } else { self.model.vocabulary.bytes(id).len() }
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        if self.model.spelling() == Spelling::ByteLevel {
            let bytes_of = |&id| self.added_content(id).map_or(self.model.vocabulary.bytes(id), str::as_bytes);
            let mut bytes = Vec::with_capacity(4 * ids.len());
            ids.iter().for_each(|id| bytes.extend_from_slice(bytes_of(id)));
            return Ok(
                String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
            );
        }
        // A normalized token may have taken in the space before it.
        let spelling = |&id| self.normalized_tokens.spelling(id).or_else(|| self.spelling(id));
        let tokens: Vec<String> = ids.iter().filter_map(spelling).collect();
        match &self.decoder {
            Some(decoder) => decoder.decode(tokens).map_err(Error::new),
            None => Ok(tokens.join(" ")),
        }
    }

    /// Cuts `text` into segments, and shows `visit` each with the stretches of it that are `trained`.
    /// An added token stays text if `is_always_plain` says so, or if it overlaps a `plain` stretch.
    pub fn segments(
        &self,
        text: &str,
        is_always_plain: impl Fn(&AddedToken) -> bool,
        plain: &Spans,
        trained: &Spans,
        mut visit: impl FnMut(Segment, Spans) -> Result<()>,
    ) -> Result<()> {
        let is_plain =
            |plain: &Spans, token: &AddedToken, place: &Range<usize>| is_always_plain(token) || plain.overlap(place);
        for (id, raw) in self.raw_tokens.split(text, |token, place| is_plain(plain, token, place)) {
            let mut trained = trained.within(&raw);
            if let Some(id) = id {
                visit(Segment::Token(id), trained)?;
                continue;
            }
            let normal = trained.follow(&text[raw.clone()], |text| normalize(&self.normalizers, text, raw.start == 0));
            if self.normalized_tokens.is_empty() {
                if !normal.is_empty() {
                    let text = trained.follow(&normal, |text| self.piece_normalizer.apply(text, raw.start == 0));
                    visit(Segment::Text(&text), trained)?;
                }
                continue;
            }
            let mut plain = plain.within(&raw);
            if !plain.is_empty() {
                plain.follow(&text[raw.clone()], |text| normalize(&self.normalizers, text, raw.start == 0));
            }
            for (id, part) in self.normalized_tokens.split(&normal, |token, place| is_plain(&plain, token, place)) {
                let mut trained = trained.within(&part);
                if let Some(id) = id {
                    visit(Segment::Token(id), trained)?;
                    continue;
                }
                let is_first = raw.start == 0 && part.start == 0;
                let text = trained.follow(&normal[part], |text| self.piece_normalizer.apply(text, is_first));
                visit(Segment::Text(&text), trained)?;
            }
        }
        Ok(())
    }

    /// Appends the ids of a text segment, or of a slice of one. [`Self::fuse_unknown`] must follow on the whole.
    pub fn encode(&self, text: &str, workspace: &mut Workspace, ids: &mut Vec<u32>) -> Result<()> {
        let (splitter, pieces) = workspace.tools(self);
        splitter.split(text, &mut |padded, bounds| pieces.encode(&self.model, padded, bounds, ids))
    }

    /// Leaves one unknown token of each run of them, in the ids from `first` on.
    #[inline]
    pub fn fuse_unknown(&self, ids: &mut Vec<u32>, first: usize) {
        if let Some(unknown) = self.model.unknown_id() {
            let mut own = ids.split_off(first);
            own.dedup_by(|id, previous| *id == unknown && *previous == unknown);
            ids.append(&mut own);
        }
    }

    /// Appends a byte for each of a segment's `ids`. Fails if they do not stand for all of its text.
    #[inline(always)]
    pub fn mask(&self, segment: Segment, trained: &Spans, ids: &[u32], mask: &mut Vec<u8>) -> Option<()> {
        let trained = trained.ranges()?;
        let flag = u8::from(!trained.is_empty());
        match segment {
            Segment::Text(text) if trained.iter().any(|range| *range != (0..text.len())) => {
                return self.mask_in_part(text, trained, ids, mask);
            }
            _ if ids.len() == 1 => mask.push(flag),
            _ => mask.resize(mask.len() + ids.len(), flag),
        }
        Some(())
    }

    /// Like [`Self::mask`], for a text of which only some stretches are trained.
    fn mask_in_part(&self, text: &str, trained: &[Range<usize>], ids: &[u32], mask: &mut Vec<u8>) -> Option<()> {
        if let [range] = trained
            && range.end == text.len()
            && let Some(untrained) = self.tokens_before(range.start, text, ids)
        {
            mask.resize(mask.len() + untrained, 0);
            mask.resize(mask.len() + ids.len() - untrained, 1);
            return Some(());
        }
        // Splitting and merging can only leave bytes out, so lengths that add up to the text's are in their places.
        let mut mark = marker(trained, mask);
        let mut at = 0;
        let unknown = self.model.unknown_id();
        for &id in ids {
            let is_unknown = Some(id) == unknown;
            let len =
                if is_unknown { self.model.unknown_run(text.get(at..)?) } else { self.model.vocabulary.length(id) };
            mark(at..at + len);
            at += len;
        }
        (at == text.len()).then_some(())
    }

    /// How many of a text's `ids` end by byte `offset`, if the first ones spell the text up to there.
    /// A reply mostly follows a short header, so this spares looking at its own tokens.
    fn tokens_before(&self, offset: usize, text: &str, ids: &[u32]) -> Option<usize> {
        let mut at = 0;
        for (count, &id) in ids.iter().enumerate() {
            let bytes = self.model.vocabulary.bytes(id);
            if Some(id) == self.model.unknown_id() || bytes.is_empty() || !text.as_bytes()[at..].starts_with(bytes) {
                return None;
            }
            at += bytes.len();
            if at > offset {
                return Some(count);
            }
        }
        None
    }
}
