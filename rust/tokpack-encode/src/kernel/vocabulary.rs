//! A model's tokens as raw bytes, by id and by content.

use super::token_index::{Probe, TokenIndex};
use crate::{Error, Result};

/// Ids must fit the packed entries of the merge table.
pub(super) const ID_BITS: u32 = 21;
const PROBES_AT_ONCE: usize = 64;

#[derive(Clone, Copy, Default)]
struct Token {
    start: u32,
    len: u32,
    id: u32,
}

impl Token {
    fn within(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.start as usize..][..self.len as usize]
    }
}

/// Tokens on their way into a [`Vocabulary`].
#[derive(Default)]
pub(crate) struct Tokens {
    bytes: Vec<u8>,
    by_id: Vec<Token>,
    names: foldhash::HashMap<u32, String>,
}

impl Tokens {
    /// Adds a token that stands for these bytes of text.
    pub fn add(&mut self, id: u32, bytes: &[u8]) -> Result<()> {
        self.place(Token { start: self.bytes.len() as u32, len: bytes.len() as u32, id })?;
        self.add_bytes(bytes)
    }

    /// Adds the tokens that another thread has read.
    pub fn append(&mut self, other: Self) -> Result<()> {
        if self.by_id.is_empty() {
            *self = other;
            return Ok(());
        }
        let offset = self.bytes.len() as u32;
        self.add_bytes(&other.bytes)?;
        for (token, id) in other.by_id.into_iter().zip(0..) {
            if token.len > 0 || other.names.contains_key(&id) {
                self.place(Token { start: offset + token.start, ..token })?;
            }
        }
        self.names.extend(other.names);
        Ok(())
    }

    fn place(&mut self, token: Token) -> Result<()> {
        let id = token.id as usize;
        if id >= (1 << ID_BITS) - 1 {
            return Err(Error::new("it has over two million ids"));
        }
        if self.by_id.len() <= id {
            self.by_id.resize(id + 1, Token::default());
        }
        if self.by_id[id].len > 0 {
            return Err(Error::new(format!("two of its tokens have the id {id}")));
        }
        self.by_id[id] = token;
        Ok(())
    }

    fn add_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        if self.bytes.len() + bytes.len() > u32::MAX as usize {
            return Err(Error::new("its tokens have over 4 GiB"));
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// Adds a token that is found by its name only, such as `<0x0A>`, and never by its bytes.
    pub fn add_named(&mut self, id: u32, name: &str, bytes: &[u8]) -> Result<()> {
        self.names.insert(id, name.into());
        self.add(id, bytes)
    }

    /// Builds the hash index from a token's bytes to its id.
    pub fn finish(self) -> Vocabulary {
        let Self { bytes, by_id, names } = self;
        let is_text = |token: &&Token| token.len > 0 && !names.contains_key(&token.id);
        let content = |id: u32| by_id[id as usize].within(&bytes);
        let mut by_content = TokenIndex::with_room_for(by_id.len());
        let mut text_count = 0;
        let mut has_repeats = false;
        let mut probes = Vec::new();
        for tokens in by_id.chunks(PROBES_AT_ONCE) {
            let probe =
                |token: &Token| (by_content.probe(&bytes[token.start as usize..], token.len as usize), token.id);
            probes.extend(tokens.iter().filter(is_text).map(probe));
            text_count += probes.len();
            for (probe, id) in probes.drain(..) {
                has_repeats |= by_content.find(&probe, |other| content(other) == content(id)).is_some();
                by_content.insert(&probe, id);
            }
        }
        Vocabulary {
            short_lengths: by_id.iter().map(|token| token.len.try_into().unwrap_or(0)).collect(),
            by_name: names.iter().map(|(&id, name)| (name.clone(), id)).collect(),
            bytes,
            by_id,
            by_content,
            names,
            text_count,
            has_repeats,
        }
    }
}

pub(crate) struct Vocabulary {
    bytes: Vec<u8>,
    by_id: Vec<Token>,
    /// Small enough to stay in the processor's cache. It has 0 for very long tokens.
    short_lengths: Vec<u8>,
    by_content: TokenIndex,
    /// How many tokens `by_content` has.
    text_count: usize,
    /// Whether two of those have the same bytes.
    has_repeats: bool,
    names: foldhash::HashMap<u32, String>,
    by_name: foldhash::HashMap<String, u32>,
}

impl Vocabulary {
    /// One more than the highest id.
    pub fn size(&self) -> u32 {
        self.by_id.len() as u32
    }

    /// The number of tokens.
    pub fn count(&self) -> u32 {
        (self.text_count + self.names.len()) as u32
    }

    /// Whether one token has two ids, of which only one can be found.
    pub fn repeats_a_token(&self) -> bool {
        self.has_repeats || self.by_name.len() < self.names.len()
    }

    /// A token's bytes; none for an id that is not in use.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.by_id.get(id as usize).map_or(&[], |token| token.within(&self.bytes))
    }

    #[inline]
    pub fn length(&self, id: u32) -> usize {
        match self.short_lengths.get(id as usize) {
            Some(&length @ 1..) => length.into(),
            _ => self.bytes(id).len(),
        }
    }

    /// The token that these bytes of text make.
    #[inline]
    pub fn id(&self, bytes: &[u8]) -> Option<u32> {
        self.find(&self.probe(bytes, bytes.len()), bytes)
    }

    /// Begins [`Self::id`] for the first `len` of these bytes. Many searches are quicker begun together.
    #[inline(always)]
    pub fn probe(&self, bytes: &[u8], len: usize) -> Probe {
        self.by_content.probe(bytes, len)
    }

    /// Ends the search for `bytes`.
    #[inline(always)]
    pub fn find(&self, probe: &Probe, bytes: &[u8]) -> Option<u32> {
        self.by_content.find(probe, |id| self.bytes(id) == bytes)
    }

    /// The tokens that [`Self::id`] finds, in the order of their ids.
    pub fn text_tokens(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let tokens = self.by_id.iter().filter(|token| token.len > 0 && !self.names.contains_key(&token.id));
        tokens.map(|token| (token.id, token.within(&self.bytes)))
    }

    /// Every way to make `bytes` of two tokens.
    pub fn halves<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = (u32, u32)> + 'a {
        (1..bytes.len()).filter_map(|middle| Some((self.id(&bytes[..middle])?, self.id(&bytes[middle..])?)))
    }

    pub fn name(&self, id: u32) -> Option<&str> {
        self.names.get(&id).map(String::as_str)
    }

    pub fn id_of_name(&self, name: &str) -> Option<u32> {
        self.by_name.get(name).copied()
    }
}
