//! Tokens as raw bytes, by id and by content.

use std::borrow::Cow;
use std::fmt;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::definition::AddedToken;

/// Ids must fit the packed entries of the merge table.
pub(super) const ID_BITS: u32 = 21;

/// A JSON string that is copied only if it has escapes.
#[derive(Deserialize)]
pub(super) struct Spelling<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Clone, Copy, Default)]
struct Token {
    start: u32,
    len: u32,
    id: u32,
}

#[derive(Default)]
pub(super) struct Vocabulary {
    bytes: Vec<u8>,
    by_id: Vec<Token>,
    /// Small enough to stay in the processor's cache. It has 0 for added tokens and for very long ones.
    short_lengths: Vec<u8>,
    by_content: HashTable<Token>,
    /// Tokens that no piece can equal, by spelling: added ones, and any outside the byte alphabet.
    by_spelling: foldhash::HashMap<String, u32>,
    entries: u32,
    hasher: RandomState,
}

impl Vocabulary {
    pub fn parse(json: &RawValue) -> Option<Self> {
        let mut vocabulary = serde_json::Deserializer::from_str(json.get()).deserialize_map(Entries).ok()??;
        let Self { bytes, by_id, by_content, by_spelling, hasher, .. } = &mut vocabulary;
        let outside: foldhash::HashSet<u32> = by_spelling.values().copied().collect();
        let content = |token: &Token| &bytes[token.start as usize..][..token.len as usize];
        *by_content = HashTable::with_capacity(by_id.len());
        for token in by_id.iter().filter(|token| token.len > 0 && !outside.contains(&token.id)) {
            by_content.insert_unique(hasher.hash_one(content(token)), *token, |token| hasher.hash_one(content(token)));
        }
        vocabulary.short_lengths = vocabulary.by_id.iter().map(|token| token.len.try_into().unwrap_or(0)).collect();
        Some(vocabulary)
    }

    /// Registers added tokens, unless the library would number them differently from the file.
    pub fn add(&mut self, added: &[AddedToken]) -> Option<()> {
        let mut added: Vec<_> = added.iter().collect();
        added.sort_by_key(|token| token.id);
        let mut next_id = self.entries;
        for token in added {
            if self.id_of_spelling(&token.content).unwrap_or(next_id) != token.id {
                return None;
            }
            next_id = next_id.max(token.id + 1);
            let start = self.bytes.len();
            self.bytes.extend_from_slice(token.content.as_bytes());
            self.name(start, token.id)?;
            self.by_spelling.insert(token.content.clone(), token.id);
            if let Some(length) = self.short_lengths.get_mut(token.id as usize) {
                *length = 0;
            }
        }
        Some(())
    }

    pub fn size(&self) -> u32 {
        self.by_id.len() as u32
    }

    /// A token's bytes; none for an id that is not in use.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.by_id.get(id as usize).map_or(&[], |token| self.content(token))
    }

    /// The length of a token that was found at the start of `text`. An added token is held against the text, since
    /// merging other bytes can give its id too.
    #[inline]
    pub fn length_in(&self, text: &[u8], id: u32) -> Option<usize> {
        match self.short_lengths.get(id as usize) {
            Some(&length @ 1..) => Some(length.into()),
            _ => Some(self.bytes(id)).filter(|bytes| text.starts_with(bytes)).map(<[u8]>::len),
        }
    }

    #[inline]
    pub fn id(&self, bytes: &[u8]) -> Option<u32> {
        self.by_content.find(self.hasher.hash_one(bytes), |token| self.content(token) == bytes).map(|token| token.id)
    }

    pub fn id_of_spelling(&self, spelling: &str) -> Option<u32> {
        let mut bytes = Vec::new();
        self.by_spelling.get(spelling).copied().or_else(|| unspell(spelling, &mut bytes).and_then(|()| self.id(&bytes)))
    }

    fn content(&self, token: &Token) -> &[u8] {
        &self.bytes[token.start as usize..][..token.len as usize]
    }

    /// Gives `id` to the bytes from `start` on.
    fn name(&mut self, start: usize, id: u32) -> Option<()> {
        if id >= (1 << ID_BITS) - 1 {
            return None;
        }
        if self.by_id.len() <= id as usize {
            self.by_id.resize(id as usize + 1, Token::default());
        }
        self.by_id[id as usize] = Token { start: start.try_into().ok()?, len: (self.bytes.len() - start) as u32, id };
        Some(())
    }
}

struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Option<Vocabulary>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut vocabulary = Vocabulary::default();
        while let Some((Spelling(spelling), id)) = entries.next_entry::<Spelling, u32>()? {
            let start = vocabulary.bytes.len();
            if unspell(&spelling, &mut vocabulary.bytes).is_none() {
                vocabulary.bytes.truncate(start);
                vocabulary.bytes.extend_from_slice(spelling.as_bytes());
                vocabulary.by_spelling.insert(spelling.into_owned(), id);
            }
            let taken = !vocabulary.bytes(id).is_empty();
            if taken || vocabulary.name(start, id).is_none() {
                return Ok(None);
            }
            vocabulary.entries += 1;
        }
        Ok(Some(vocabulary))
    }
}

/// Appends the bytes that a token's printable spelling stands for.
///
/// Printable Latin-1 stands for itself, and the other 68 bytes are spelled from U+0100 on, in order.
#[inline]
pub(crate) fn unspell(spelling: &str, bytes: &mut Vec<u8>) -> Option<()> {
    for character in spelling.chars() {
        bytes.push(match character as u32 {
            point @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => point as u8,
            point @ 0x100..=0x120 => (point - 0x100) as u8,
            point @ 0x121..=0x142 => (point - 0x121 + 0x7F) as u8,
            0x143 => 0xAD,
            _ => return None,
        });
    }
    Some(())
}
