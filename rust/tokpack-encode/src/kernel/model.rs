//! What turns one piece into ids: the symbols that it starts as, and the merges.
use tokpack_io::parallel;

use super::merge::{LANE_SYMBOLS, Lane, MAX_LANES, MAX_SHORT_SYMBOLS, Merge, Merges, NO_RANK};
use super::seams::Seams;
use super::spelling::{Spelling, fallback_name};
use super::unicode::{char_len, occurs_in_utf8};
use super::vectors::{Backend, Vectors, Work};
use super::vocabulary::Vocabulary;
use crate::{Error, Result};

const NO_ID: u32 = u32::MAX;

pub(crate) struct Model {
    pub vocabulary: Vocabulary,
    pub(super) seams: Seams,
    merges: Merges,
    alphabet: Alphabet,
    pub(super) backend: Backend,
}

/// The symbols before any merge.
enum Alphabet {
    Bytes {
        ids: Box<[u32; 256]>,
        /// The rank of every pair of single bytes.
        pair_ranks: Vec<u32>,
        /// Bytes of UTF-8 that have no token. Hugging Face's library leaves them out, and merges across them.
        missing: Vec<u8>,
        /// A piece that is in the vocabulary is that token, whatever the merges would make of it.
        whole_pieces: bool,
    },
    Characters {
        /// By code point, up to the highest that has a token.
        ids: Vec<u32>,
        unknown: Unknown,
    },
}

/// What a character with no token becomes.
pub(crate) enum Unknown {
    /// A token for each of its bytes.
    Bytes(Box<[u32; 256]>),
    /// This token, once for a whole run of such characters.
    Token(u32),
}

impl Unknown {
    pub fn as_bytes(vocabulary: &Vocabulary) -> Result<Self> {
        let mut ids = Box::new([NO_ID; 256]);
        for byte in (0..=255).filter(|&byte| occurs_in_utf8(byte)) {
            let id = vocabulary.id_of_name(&fallback_name(byte)).or_else(|| vocabulary.id(&[byte]));
            ids[byte as usize] = id.ok_or_else(|| Error::new(format!("it lacks the token {}", fallback_name(byte))))?;
        }
        Ok(Self::Bytes(ids))
    }
}

impl Model {
    /// Byte-level BPE.
    pub fn of_bytes(vocabulary: Vocabulary, list: &[Merge], whole_pieces: bool) -> Result<Self> {
        let (merges, seams) = index(&vocabulary, list)?;
        let ids: [u32; 256] = std::array::from_fn(|byte| vocabulary.id(&[byte as u8]).unwrap_or(NO_ID));
        let mut pair_ranks = vec![NO_RANK; 1 << 16];
        for merge in list.iter().filter(|merge| vocabulary.length(merge.merged) == 2) {
            let pair = vocabulary.bytes(merge.merged);
            pair_ranks[usize::from(pair[0]) << 8 | usize::from(pair[1])] = merges.rank_of(merge.left, merge.right);
        }
        let alphabet = Alphabet::Bytes {
            pair_ranks,
            missing: (0..=255).filter(|&byte| occurs_in_utf8(byte) && ids[byte as usize] == NO_ID).collect(),
            ids: ids.into(),
            whole_pieces,
        };
        Ok(Self { vocabulary, seams, merges, alphabet, backend: Backend::best() })
    }

    /// SentencePiece's BPE, which starts from characters.
    pub fn of_characters(vocabulary: Vocabulary, list: &[Merge], unknown: Unknown) -> Result<Self> {
        let (merges, seams) = index(&vocabulary, list)?;
        let mut ids = Vec::new();
        for (id, bytes) in vocabulary.text_tokens().filter(|(_, bytes)| bytes.len() == char_len(bytes[0])) {
            let point = characters(bytes).next().expect("one character") as usize;
            ids.resize(ids.len().max(point + 1), NO_ID);
            ids[point] = id;
        }
        if vocabulary.id(b" ").is_none() {
            return Err(Error::new("it has no token for a space"));
        }
        let alphabet = Alphabet::Characters { ids, unknown };
        Ok(Self { vocabulary, seams, merges, alphabet, backend: Backend::best() })
    }

    pub fn spelling(&self) -> Spelling {
        match self.alphabet {
            Alphabet::Bytes { .. } => Spelling::ByteLevel,
            Alphabet::Characters { .. } => Spelling::Metaspace,
        }
    }

    /// The id of one of the model's own tokens, spelled as in its file.
    pub fn token_id(&self, spelling: &str) -> Option<u32> {
        let mut bytes = Vec::new();
        let by_content = || self.spelling().read(spelling, &mut bytes).and_then(|()| self.vocabulary.id(&bytes));
        self.vocabulary.id_of_name(spelling).or_else(by_content)
    }

    /// The bytes of UTF-8 that have no token, in order.
    pub fn missing_bytes(&self) -> &[u8] {
        match &self.alphabet {
            Alphabet::Bytes { missing, .. } => missing,
            Alphabet::Characters { .. } => &[],
        }
    }

    /// The token that stands once for each run of unknown characters, if there is one.
    pub(super) fn unknown_id(&self) -> Option<u32> {
        match self.alphabet {
            Alphabet::Characters { unknown: Unknown::Token(id), .. } => Some(id),
            _ => None,
        }
    }

    /// The length of the run of unknown characters that `text` starts with.
    pub(super) fn unknown_run(&self, text: &str) -> usize {
        let is_known = |character: char| self.vocabulary.id(character.encode_utf8(&mut [0; 4]).as_bytes()).is_some();
        text.find(is_known).unwrap_or(text.len())
    }

    /// Whether a piece that is in the vocabulary is that token, without merging.
    #[inline]
    pub(super) fn has_whole_pieces(&self) -> bool {
        matches!(self.alphabet, Alphabet::Bytes { whole_pieces: true, .. })
    }

    /// Whether a piece has bytes with no token. Their neighbours then meet, so it cannot be cut at its seams.
    #[inline(always)]
    pub(super) fn leaves_bytes_out_of(&self, piece: &[u8]) -> bool {
        matches!(&self.alphabet, Alphabet::Bytes { missing, .. } if missing.iter().any(|byte| piece.contains(byte)))
    }

    /// Appends the ids that merging makes of `piece`, which is UTF-8. `symbols` is scratch space.
    pub(super) fn merge(&self, piece: &[u8], symbols: &mut Vec<u32>, ids: &mut Vec<u32>) {
        self.backend.run(MergePiece { model: self, piece, symbols, ids });
    }

    #[inline(always)]
    fn merge_inline(&self, piece: &[u8], symbols: &mut Vec<u32>, ids: &mut Vec<u32>) {
        if let Alphabet::Bytes { ids: byte_ids, pair_ranks, .. } = &self.alphabet
            && piece.len() <= MAX_SHORT_SYMBOLS
            && !self.leaves_bytes_out_of(piece)
        {
            let rank_at = |at: usize| pair_ranks[usize::from(piece[at]) << 8 | usize::from(piece[at + 1])];
            return self.merges.apply_short(piece.len(), |at| byte_ids[piece[at] as usize], rank_at, ids);
        }
        self.first_symbols(piece, symbols);
        self.merges.apply(symbols, ids);
        if symbols.capacity() > 1 << 16 {
            *symbols = Vec::new();
        }
    }

    /// Puts a piece in a lane for [`Self::merge_lanes`], if it fits. `symbols` is scratch space.
    #[inline(always)]
    pub(super) fn start_lane(&self, piece: &[u8], symbols: &mut Vec<u32>, lane: &mut Lane) -> bool {
        if let Alphabet::Bytes { ids, pair_ranks, .. } = &self.alphabet {
            if !(1..=LANE_SYMBOLS).contains(&piece.len()) || self.leaves_bytes_out_of(piece) {
                return false;
            }
            lane.start(piece.len());
            lane.symbols[0] = ids[usize::from(piece[0])];
            for (position, pair) in piece.windows(2).enumerate() {
                lane.symbols[position + 1] = ids[usize::from(pair[1])];
                lane.set_rank(position, pair_ranks[usize::from(pair[0]) << 8 | usize::from(pair[1])]);
            }
            return true;
        }
        self.first_symbols(piece, symbols);
        let Some(own) = lane.symbols.get_mut(..symbols.len()) else { return false };
        own.copy_from_slice(symbols);
        lane.start(symbols.len());
        true
    }

    /// Merges the first `count` lanes.
    #[inline(always)]
    pub(super) fn merge_lanes(&self, lanes: &mut [Lane; MAX_LANES], count: usize) {
        // Pairs of bytes have had their ranks from a table of their own.
        if let Alphabet::Characters { .. } = self.alphabet {
            self.merges.rank_lanes(&mut lanes[..count]);
        }
        self.merges.apply_in_lanes(lanes, count);
    }

    /// Sets `symbols` to those of a piece before any merge.
    #[inline(always)]
    fn first_symbols(&self, piece: &[u8], symbols: &mut Vec<u32>) {
        symbols.clear();
        match &self.alphabet {
            Alphabet::Bytes { ids: byte_ids, .. } => {
                symbols.extend(piece.iter().map(|&byte| byte_ids[byte as usize]).filter(|&id| id != NO_ID));
            }
            Alphabet::Characters { ids: character_ids, unknown } => {
                for character in characters(piece) {
                    match (character_ids.get(character as usize), unknown) {
                        (Some(&id), _) if id != NO_ID => symbols.push(id),
                        (_, Unknown::Token(id)) => symbols.push(*id),
                        (_, Unknown::Bytes(byte_ids)) => {
                            let mut buffer = [0; 4];
                            symbols.extend(character.encode_utf8(&mut buffer).bytes().map(|at| byte_ids[at as usize]));
                        }
                    }
                }
            }
        }
    }
}

/// Merging counts bits and takes minimums, for which a newer processor has single instructions.
struct MergePiece<'a> {
    model: &'a Model,
    piece: &'a [u8],
    symbols: &'a mut Vec<u32>,
    ids: &'a mut Vec<u32>,
}

impl Work for MergePiece<'_> {
    #[inline(always)]
    fn run(self, _: impl Vectors) {
        self.model.merge_inline(self.piece, self.symbols, self.ids);
    }
}

fn characters(piece: &[u8]) -> std::str::Chars<'_> {
    str::from_utf8(piece).expect("pieces and tokens are cut between characters").chars()
}

/// The tables that are made from the merges.
fn index(vocabulary: &Vocabulary, list: &[Merge]) -> Result<(Merges, Seams)> {
    let find_seams = || {
        let mut seams = Seams::default();
        for merge in list {
            let (left, right) = vocabulary.bytes(merge.merged).split_at(vocabulary.length(merge.left));
            seams.insert(left, right);
        }
        seams
    };
    let (merges, seams) = parallel::join(|| Merges::new(list), find_seams);
    Ok((merges?, seams))
}
