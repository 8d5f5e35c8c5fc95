//! Decides whether two items are alike, by reading both.

use foldhash::HashSet;
use tokpack_encode::Tokenizer;
use tokpack_io::{Error, Reason, Result};

use super::jaccard::Jaccard;
use super::minhash::{SHINGLE_IDS, add_shingles};
use super::reading::Reading;
use crate::store::{Contents, Documents};

/// A change of more ids in a row is another question, however long the passage or the instruction around it.
const LONGEST_EDIT: usize = 3;
/// Replies with fewer shingles, such as "Yes", are alike by chance. Their prompts must then have the same lines.
const SHINGLES_OF_A_LONG_ANSWER: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum TokenKind {
    Plain,
    LineBreak,
    Control,
}

/// What makes two items alike.
pub(super) struct Criterion {
    pub similarity: f64,
    /// By id. It is empty if there is no tokenizer, and each prompt is then one line.
    kinds: Vec<TokenKind>,
    /// Whether some chats were tokenized with `train_on="all"`.
    has_unmasked_chats: bool,
}

impl Criterion {
    pub fn new(similarity: f64, documents: &Documents, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let mut stores = documents.provenance.stores.iter();
        let has_unmasked_chats = stores.any(|store| store.manifest.recipe.get("train_on") == "all");
        Ok(Self { similarity, kinds: tokenizer.map_or(Ok(Vec::new()), kinds_of)?, has_unmasked_chats })
    }

    fn kind_of(&self, id: u32) -> TokenKind {
        self.kinds.get(id as usize).copied().unwrap_or(TokenKind::Plain)
    }

    /// Whether it is a chat whose mask does not tell the prompts from the replies.
    pub fn is_unmasked_chat(&self, contents: &Contents) -> bool {
        // A text has control tokens only at its ends.
        let inner = contents.ids.get(1..contents.ids.len().saturating_sub(1)).unwrap_or_default();
        let has_turns = || inner.iter().any(|&id| self.kind_of(id) == TokenKind::Control);
        contents.mask().is_some() && contents.trains_all() && (self.has_unmasked_chats || has_turns())
    }

    fn lines<'a>(&self, reading: &'a Reading) -> impl Iterator<Item = &'a [u32]> {
        reading.prompts().flat_map(|prompt| prompt.split_inclusive(|&id| self.kind_of(id) != TokenKind::Plain))
    }

    /// The ids of those lines of an item's prompts that the other's lack.
    fn own_lines(&self, own: &Reading, other: &Reading) -> Vec<u32> {
        let others: HashSet<_> = self.lines(other).collect();
        self.lines(own).filter(|line| !others.contains(line)).flatten().copied().collect()
    }

    /// Whether what two items train is alike, and so is what their prompts have apart from a template.
    pub fn are_alike(&self, one: &Reading, other: &Reading, jaccard: &mut Jaccard) -> Result<bool> {
        Ok(self.have_like_replies(one, other, jaccard)? && self.have_like_prompts(one, other, jaccard)?)
    }

    fn have_like_replies(&self, one: &Reading, other: &Reading, jaccard: &mut Jaccard) -> Result<bool> {
        if one.replies().count() != other.replies().count() || one.chosen_replies != other.chosen_replies {
            return Ok(false);
        }
        for (own, others) in one.replies().zip(other.replies()) {
            if jaccard.similarity(own, others)? < self.similarity {
                return Ok(false);
            }
        }
        // Where the sides are themselves alike, one pair may be the other with its sides swapped.
        let Some(((chosen, _), (others_chosen, others_rejected))) = one.sides().zip(other.sides()) else {
            return Ok(true);
        };
        Ok(jaccard.similarity(chosen, others_chosen)? > jaccard.similarity(chosen, others_rejected)?)
    }

    fn have_like_prompts(&self, one: &Reading, other: &Reading, jaccard: &mut Jaccard) -> Result<bool> {
        if one.prompts().eq(other.prompts()) {
            return Ok(true);
        }
        let lines = [self.own_lines(one, other), self.own_lines(other, one)];
        if lines.iter().all(Vec::is_empty) {
            return Ok(true);
        }
        let [own, others] = lines.map(|ids| {
            let mut shingles = Vec::new();
            add_shingles(&ids, &mut shingles);
            shingles
        });
        let is_long = |reading: &Reading| reading.replies().flatten().count() >= SHINGLES_OF_A_LONG_ANSWER;
        Ok(is_long(one)
            && is_long(other)
            && jaccard.similarity(&own, &others)? >= self.similarity
            && longest_edit(&own, &others).max(longest_edit(&others, &own)) <= LONGEST_EDIT)
    }
}

/// The most ids in a row that lie in no shingle which `others` has too.
fn longest_edit(own: &[u32], others: &[u32]) -> usize {
    let others: HashSet<_> = others.iter().collect();
    let mut longest = 0;
    let mut covered_to = 0;
    for (start, _) in own.iter().enumerate().filter(|(_, shingle)| others.contains(shingle)) {
        longest = longest.max(start.saturating_sub(covered_to));
        covered_to = start + SHINGLE_IDS;
    }
    longest.max(own.len() + SHINGLE_IDS - 1 - covered_to)
}

fn kinds_of(tokenizer: &Tokenizer) -> Result<Vec<TokenKind>> {
    let kind_of = |id: u32| match tokenizer.decode(&[id]) {
        Ok(text) if text.contains('\n') => Ok(TokenKind::LineBreak),
        Ok(_) => Ok(TokenKind::Plain),
        Err(error) => Err(Error::tokenizer(Reason::Unsupported, error)),
    };
    let mut kinds = (0..tokenizer.vocab_size()).map(kind_of).collect::<Result<Vec<_>>>()?;
    for token in tokenizer.added_tokens().iter().filter(|token| token.special) {
        kinds[token.id as usize] = TokenKind::Control;
    }
    Ok(kinds)
}
