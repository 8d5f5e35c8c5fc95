//! Joins documents, one part after another.

use std::fmt::Debug;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use tokpack_io::{Error, Reason, Result};

use super::added::Added;
use super::{Documents, Provenance, Vocabulary};

impl Documents {
    /// Joins the parts, one after another. Fails if their tokenizers differ, or only some are preference data.
    pub fn concat(parts: &[&Self]) -> Result<Self> {
        check_feedback(parts)?;
        let vocabulary = joined_vocabulary(parts)?;
        let mut whole = match parts.iter().any(|part| part.is_view()) {
            true => Self::join_views(parts, vocabulary),
            false => Self::with_eos_ids(parts.iter().flat_map(|part| part.shards_with_eos_ids()).collect(), vocabulary),
        };
        whole.provenance = Provenance::joined(parts).into();
        whole.added = Added::joined(parts)?;
        whole.further_turns = Some(parts.iter().map(|part| part.further_turns()).sum::<Result<_>>()?);
        Ok(whole)
    }

    /// A shard that several parts draw on is listed once. Otherwise the list would double with every split and join.
    fn join_views(parts: &[&Self], vocabulary: Vocabulary) -> Self {
        let mut shards = Vec::new();
        let mut firsts = HashMap::new();
        let mut stored = 0;
        let mut selection = Vec::with_capacity(parts.iter().map(|part| part.count()).sum());
        for part in parts {
            let mut own_firsts = Vec::new();
            for (shard, eos_id) in part.shards_with_eos_ids() {
                own_firsts.push(*firsts.entry((Arc::as_ptr(&shard), eos_id)).or_insert_with(|| {
                    let first = stored;
                    stored += shard.documents();
                    shards.push((shard, eos_id));
                    first
                }));
            }
            let places = (0..part.count()).map(|index| part.locate(index));
            selection.extend(places.map(|(shard, number)| own_firsts[shard] + number));
        }
        let has_merged = shards.len() < parts.iter().map(|part| part.shards.len()).sum();
        let mut whole = Self::with_eos_ids(shards, vocabulary);
        whole.selection = Some(selection.into());
        whole.has_merged_shards = has_merged || parts.iter().any(|part| part.has_merged_shards);
        whole
    }
}

fn check_feedback(parts: &[&Documents]) -> Result<()> {
    let kinds = || parts.iter().filter(|part| !part.shards.is_empty()).map(|part| part.feedback());
    if let Some(shape) = kinds().find_map(|kind| kind.shape())
        && kinds().any(|kind| kind.shape() != Some(shape))
    {
        let text = format!(
            "data of the shape {shape:?} cannot be joined or blended with other data, since each needs its own loss. \
             Give each a Loader of its own"
        );
        return Err(Error::mismatch(Reason::OtherData, text));
    }
    Ok(())
}

fn joined_vocabulary(parts: &[&Documents]) -> Result<Vocabulary> {
    let known = || parts.iter().map(|part| &part.vocabulary);
    Ok(Vocabulary {
        tokenizer: agreed("tokenizer", known().map(|known| known.tokenizer.clone()))?,
        size: agreed("vocabulary size", known().map(|known| known.size))?,
        eos_id: known().find_map(|known| known.eos_id),
        bos_id: known().find_map(|known| known.bos_id),
        pad_id: known().find_map(|known| known.pad_id),
        ..known().find(|known| known.tokenizer.is_some()).cloned().unwrap_or_default()
    })
}

/// Returns the one value that all have which have any.
fn agreed<T: PartialEq + Debug>(name: &str, values: impl Iterator<Item = Option<T>>) -> Result<Option<T>> {
    let mut values = values.flatten();
    let Some(first) = values.next() else { return Ok(None) };
    let Some(other) = values.find(|value| *value != first) else { return Ok(Some(first)) };
    let text = format!("the stores differ in their {name}: {first:?} and {other:?}. Tokenize them with one tokenizer");
    Err(Error::mismatch(Reason::OtherTokenizer, text))
}
