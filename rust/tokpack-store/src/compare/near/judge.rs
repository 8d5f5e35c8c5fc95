//! Decides whether two items are alike, by reading both.

use foldhash::HashSet;
use tokpack_encode::Tokenizer;
use tokpack_io::{Error, Reason, Result};

use super::jaccard::Jaccard;
use super::minhash::add_shingles;
use super::reading::Reading;
use crate::store::{Contents, Documents, common_length};

/// Of a start that two prompts' own lines share, only this many ids count. It may be an instruction with no line break.
const SHARED_START_IDS: usize = 32;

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
        for (own, others) in one.trained.iter().zip(&other.trained) {
            if jaccard.similarity(own, others)? < self.similarity {
                return Ok(false);
            }
        }
        if one.prompts().eq(other.prompts()) {
            return Ok(true);
        }
        let lines = [self.own_lines(one, other), self.own_lines(other, one)];
        let start = common_length(&lines[0], &lines[1]).saturating_sub(SHARED_START_IDS);
        let [own, others] = lines.map(|ids| {
            let mut shingles = Vec::new();
            add_shingles(&ids[start..], &mut shingles);
            shingles
        });
        Ok(jaccard.similarity(&own, &others)? >= self.similarity)
    }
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
