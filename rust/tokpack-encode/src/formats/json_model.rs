//! Reads the `vocab` and `merges` of a `tokenizer.json`, which are nearly all of its bytes.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use tokpack_io::parallel;

use super::outline::Section;
use crate::kernel::spelling::{Spelling, fallback_byte};
use crate::kernel::{Merge, Probe, Tokens, Vocabulary};
use crate::{Error, Result};

const RULES_AT_ONCE: usize = 64;

/// A JSON string that is copied only if it has escapes.
#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// `unknown` is the token that stands for other text than its own, if there is one.
pub(super) fn read(
    vocab: &Section,
    merges: &Section,
    spelling: Spelling,
    unknown: Option<&str>,
) -> Result<(Vocabulary, Vec<Merge>)> {
    let mut tokens = Tokens::default();
    for share in parallel::map_shares(vocab.chunk_count(), |share| read_tokens(vocab, share, spelling, unknown)) {
        tokens.append(share?)?;
    }
    let vocabulary = tokens.finish();
    // Hugging Face's library takes the id that comes last in the file.
    if vocabulary.repeats_a_token() {
        return Err(Error::new("its vocabulary lists a token twice"));
    }

    let mut list = Vec::new();
    for share in parallel::map_shares(merges.chunk_count(), |share| read_merges(merges, share, spelling, &vocabulary)) {
        if list.is_empty() { list = share? } else { list.extend(share?) }
    }
    for (merge, rank) in list.iter_mut().zip(0..) {
        merge.rank = rank;
    }
    Ok((vocabulary, list))
}

fn read_tokens(vocab: &Section, chunks: Range<usize>, spelling: Spelling, unknown: Option<&str>) -> Result<Tokens> {
    let mut tokens = Tokens::default();
    let mut json = String::new();
    for index in chunks {
        vocab.write_chunk(index, &mut json);
        let entries = Entries { spelling, unknown, tokens: &mut tokens };
        serde_json::Deserializer::from_str(&json).deserialize_map(entries).map_err(Error::new)?;
    }
    Ok(tokens)
}

/// The ranks are left at 0.
fn read_merges(
    merges: &Section,
    chunks: Range<usize>,
    spelling: Spelling,
    vocabulary: &Vocabulary,
) -> Result<Vec<Merge>> {
    let mut list = Vec::new();
    let mut json = String::new();
    let mut resolver = Resolver::default();
    for index in chunks {
        merges.write_chunk(index, &mut json);
        let rules: Vec<Rule> = serde_json::from_str(&json).map_err(Error::new)?;
        for rules in rules.chunks(RULES_AT_ONCE) {
            let resolved = resolver.resolve(rules, spelling, vocabulary, &mut list);
            resolved.ok_or_else(|| Error::new("one of its merges is not of two tokens of text"))?;
        }
    }
    Ok(list)
}

/// Finds the ids of rules' tokens, with all searches begun before any is ended.
#[derive(Default)]
struct Resolver {
    bytes: Vec<u8>,
    /// Where each rule's left side, right side and both are in `bytes`.
    tokens: Vec<Range<usize>>,
    probes: Vec<Probe>,
}

impl Resolver {
    /// Looks up the ids of a batch of merge rules, and adds them to `list`. `None` if a token is unknown.
    fn resolve(
        &mut self,
        rules: &[Rule],
        spelling: Spelling,
        vocabulary: &Vocabulary,
        list: &mut Vec<Merge>,
    ) -> Option<()> {
        let Self { bytes, tokens, probes } = self;
        bytes.clear();
        tokens.clear();
        probes.clear();
        for rule in rules {
            let (left, right) = rule.sides()?;
            let start = bytes.len();
            spelling.read(left, bytes)?;
            let middle = bytes.len();
            spelling.read(right, bytes)?;
            tokens.extend([start..middle, middle..bytes.len(), start..bytes.len()]);
        }
        // A probe is quicker with bytes to spare.
        bytes.extend([0; 16]);
        for token in tokens.iter() {
            probes.push(vocabulary.probe(&bytes[token.start..], token.len()));
        }
        let id = |index: usize| vocabulary.find(&probes[index], &bytes[tokens[index].clone()]);
        for first in (0..tokens.len()).step_by(3) {
            list.push(Merge { left: id(first)?, right: id(first + 1)?, merged: id(first + 2)?, rank: 0 });
        }
        Some(())
    }
}

struct Entries<'a> {
    spelling: Spelling,
    unknown: Option<&'a str>,
    tokens: &'a mut Tokens,
}

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> std::result::Result<(), A::Error> {
        let Self { spelling, unknown, tokens } = self;
        let mut bytes = Vec::new();
        while let Some((Text(name), id)) = entries.next_entry::<Text, u32>()? {
            bytes.clear();
            let is_text = !name.is_empty() && Some(&*name) != unknown;
            let added = match fallback_byte(&name).filter(|_| spelling == Spelling::Metaspace) {
                Some(byte) => tokens.add_named(id, &name, &[byte]),
                None if is_text && spelling.read(&name, &mut bytes).is_some() => tokens.add(id, &bytes),
                None => tokens.add_named(id, &name, name.as_bytes()),
            };
            added.map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

/// A merge as files write it: `"a b"` or `["a", "b"]`.
enum Rule<'a> {
    Joined(Text<'a>),
    Pair(Text<'a>, Text<'a>),
}

impl Rule<'_> {
    fn sides(&self) -> Option<(&str, &str)> {
        match self {
            Self::Joined(Text(both)) => both.split_once(' '),
            Self::Pair(Text(left), Text(right)) => Some((left, right)),
        }
    }
}

// Written out because `#[serde(untagged)]` buffers every rule, which doubles the load time.
impl<'de> Deserialize<'de> for Rule<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Rule<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a merge")
            }

            fn visit_borrowed_str<E>(self, both: &'de str) -> std::result::Result<Rule<'de>, E> {
                Ok(Rule::Joined(Text(both.into())))
            }

            fn visit_str<E>(self, both: &str) -> std::result::Result<Rule<'de>, E> {
                Ok(Rule::Joined(Text(both.to_owned().into())))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut sides: A) -> std::result::Result<Rule<'de>, A::Error> {
                let mut side = || sides.next_element()?.ok_or_else(|| de::Error::custom("a merge has two sides"));
                Ok(Rule::Pair(side()?, side()?))
            }
        }
        deserializer.deserialize_any(Either)
    }
}
