//! Turns the pieces of a slice into ids: from the cache where it can, and else by their parts or by merging.

use std::ops::Range;

use super::Probe;
use super::batch::Batch;
use super::cache::{Address, Cache, KeyKind};
use super::lookup::{Lookup, SEPARATOR_ID, Unknown};
use super::model::Model;
use super::split::PADDING_BYTES;
use super::vectors::{Vectors, Work};

/// Pieces are taken this many bytes at a time, which bounds the buffers. A longer piece is taken alone.
const ROUND_BYTES: u32 = 16 << 10;

/// A piece or a part whose id is [`SEPARATOR_ID`]. UTF-8 has no such byte.
///
/// It follows the parts of each piece, and the pieces of each text, that are encoded together with others.
pub(super) const SEPARATOR: u8 = 0xFE;

#[derive(Default)]
pub(super) struct PieceEncoder {
    pieces: Lookup,
    parts: Lookup,
    cache: Cache,
    batch: Batch,
    probes: Vec<Probe>,
    cut: CutPieces,
}

/// The unknown pieces that have several parts, copied one after another.
///
/// A piece in ASCII is not cut, since its seams are too few to pay for the search.
#[derive(Default)]
struct CutPieces {
    gaps: Vec<usize>,
    text: Vec<u8>,
    bounds: Vec<u32>,
    ids: Vec<u32>,
}

impl PieceEncoder {
    /// Piece `i` is `text[bounds[i]..bounds[i + 1]]`, and 16 bytes of padding follow the last.
    pub fn encode(&mut self, model: &Model, text: &[u8], bounds: &[u32], ids: &mut Vec<u32>) {
        for bounds in rounds(bounds) {
            match as_huge(bounds) {
                Some(piece) => self.encode_huge(model, text, piece, ids),
                None => model.backend.run(EncodePieces { encoder: self, model, text, bounds, ids }),
            }
        }
    }

    /// Appends the ids of the pieces between `bounds`: from the cache, else as one token, else by BPE merges.
    #[inline(always)]
    fn encode_round(&mut self, vectors: impl Vectors, model: &Model, text: &[u8], bounds: &[u32], ids: &mut Vec<u32>) {
        let Self { pieces, parts, cache, batch, probes, cut } = self;
        pieces.ask(vectors, cache, text, bounds, KeyKind::Piece);
        let (unknowns, answers) = pieces.questions();
        probes.clear();
        if model.has_whole_pieces() {
            for Unknown { bytes, .. } in unknowns {
                probes.push(model.vocabulary.probe(&text[bytes.start..], bytes.len()));
            }
        }
        cut.clear();
        for (index, unknown) in unknowns.iter().enumerate() {
            let piece = &text[unknown.bytes.clone()];
            let as_one_token = match piece {
                [SEPARATOR] => Some(SEPARATOR_ID),
                _ => probes.get(index).and_then(|probe| model.vocabulary.find(probe, piece)),
            };
            if let Some(id) = as_one_token {
                answers.set(unknown.gap, |ids| ids.push(id));
                continue;
            }
            let stays_whole = unknown.address.is_ascii(piece) || model.leaves_bytes_out_of(piece);
            if stays_whole || !cut.add(model, text, unknown) {
                batch.add(unknown.gap, unknown.bytes.clone());
            }
        }
        batch.merge(model, text, answers);

        if !cut.gaps.is_empty() {
            cut.text.extend([0; PADDING_BYTES]);
            let CutPieces { text, bounds, ids, .. } = cut;
            vectors.run(EncodeParts { parts, cache, batch, model, text, bounds, ids });
            answers.set_separated(&cut.gaps, &cut.ids);
        }
        pieces.finish(cache, text, ids);
    }

    /// Its parts are taken a round at a time, so that no buffer grows with it.
    fn encode_huge(&mut self, model: &Model, text: &[u8], mut piece: Range<usize>, ids: &mut Vec<u32>) {
        let Self { parts, cache, batch, cut, .. } = self;
        let bytes = &text[piece.clone()];
        if let Some(id) = model.has_whole_pieces().then(|| model.vocabulary.id(bytes)).flatten() {
            return ids.push(id);
        }
        if bytes.is_ascii() || model.leaves_bytes_out_of(bytes) {
            return model.merge(bytes, &mut batch.symbols, ids);
        }
        cut.bounds.resize(ROUND_BYTES as usize / 4, 0);
        while !piece.is_empty() {
            cut.bounds[0] = piece.start as u32;
            let count = model.seams.part_ends(text, piece.clone(), &mut cut.bounds[1..]);
            for bounds in rounds(&cut.bounds[..=count]) {
                match as_huge(bounds) {
                    Some(part) => model.merge(&text[part], &mut batch.symbols, ids),
                    None => model.backend.run(EncodeParts { parts, cache, batch, model, text, bounds, ids }),
                }
            }
            piece.start = cut.bounds[count] as usize;
        }
    }
}

impl CutPieces {
    fn clear(&mut self) {
        self.gaps.clear();
        self.text.clear();
        self.bounds.clear();
        self.bounds.push(0);
        self.ids.clear();
    }

    /// Takes a piece, unless it is all one part and the cache will keep it as a piece.
    #[inline(always)]
    fn add(&mut self, model: &Model, text: &[u8], piece: &Unknown) -> bool {
        let first = self.bounds.len();
        self.bounds.resize(first + piece.bytes.len(), 0);
        let count = model.seams.part_ends(text, piece.bytes.clone(), &mut self.bounds[first..]);
        if count == 1 && !matches!(piece.address, Address::Nowhere) {
            self.bounds.truncate(first);
            return false;
        }
        self.bounds.truncate(first + count);
        for end in &mut self.bounds[first..] {
            *end = *end - piece.bytes.start as u32 + self.text.len() as u32;
        }
        self.text.extend_from_slice(&text[piece.bytes.clone()]);
        self.text.push(SEPARATOR);
        self.bounds.push(self.text.len() as u32);
        self.gaps.push(piece.gap);
        true
    }
}

/// Cuts `bounds` into those of rounds.
fn rounds(mut bounds: &[u32]) -> impl Iterator<Item = &[u32]> {
    std::iter::from_fn(move || {
        let [first, .., last] = *bounds else { return None };
        let fits = |&bound: &u32| bound - first <= ROUND_BYTES;
        let count = if fits(&last) { bounds.len() } else { bounds.partition_point(fits).max(2) };
        let round = &bounds[..count];
        bounds = &bounds[count - 1..];
        Some(round)
    })
}

/// The one piece of a round, if it is longer than a round should be.
fn as_huge(bounds: &[u32]) -> Option<Range<usize>> {
    (bounds[1] - bounds[0] > ROUND_BYTES).then_some(bounds[0] as usize..bounds[1] as usize)
}

struct EncodePieces<'a> {
    encoder: &'a mut PieceEncoder,
    model: &'a Model,
    text: &'a [u8],
    bounds: &'a [u32],
    ids: &'a mut Vec<u32>,
}

impl Work for EncodePieces<'_> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        self.encoder.encode_round(vectors, self.model, self.text, self.bounds, self.ids);
    }
}

struct EncodeParts<'a> {
    parts: &'a mut Lookup,
    cache: &'a mut Cache,
    batch: &'a mut Batch,
    model: &'a Model,
    text: &'a [u8],
    bounds: &'a [u32],
    ids: &'a mut Vec<u32>,
}

impl Work for EncodeParts<'_> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        let Self { parts, cache, batch, model, text, bounds, ids } = self;
        parts.ask(vectors, cache, text, bounds, KeyKind::Part);
        let (unknowns, answers) = parts.questions();
        for unknown in unknowns {
            if text[unknown.bytes.start] == SEPARATOR {
                answers.set(unknown.gap, |ids| ids.push(SEPARATOR_ID));
            } else {
                batch.add(unknown.gap, unknown.bytes.clone());
            }
        }
        batch.merge(model, text, answers);
        parts.finish(cache, text, ids);
    }
}
