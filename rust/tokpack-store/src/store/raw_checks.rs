//! Refuses a `dtype` or an `eos_id` that a file of bare ids plainly does not have.

use tokpack_io::{Error, Reason, Result};

use super::shard::{Array, Shard};

const SAMPLED_IDS: u64 = 4096;
/// Fewer ids could fit either pattern by chance.
const MIN_SAMPLED_IDS: usize = 64;
/// No vocabulary is this large.
const ID_BITS: u32 = 22;

/// Some of a file's ids, each as an unsigned number.
fn ids(tokens: &Array, range: std::ops::Range<u64>) -> Result<Vec<u64>> {
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    Ok(tokens.bytes(range)?.chunks(tokens.dtype.width() as usize).map(number).collect())
}

/// Fails if the first ids look like the halves of wider ones, or like pairs of narrower ones.
pub(super) fn require_a_fitting_type(tokens: &Array) -> Result<()> {
    let head = ids(tokens, 0..tokens.count().min(SAMPLED_IDS))?;
    let highest_upper_half = 1 << ID_BITS.saturating_sub(8 * tokens.dtype.width() as u32).min(4);
    let is_an_upper_half = |id: &&u64| **id < highest_upper_half;
    let count_from = |first: usize| head.iter().skip(first).step_by(2).filter(is_an_upper_half).count();
    // With a tiny vocabulary, nearly all of the ids between those are as small.
    let are_all_small = 8 * count_from(0) > 3 * head.len();
    let beyond_any_vocabulary = head.iter().filter(|&&id| id >> ID_BITS > 0).count();
    let cure = match head.len() {
        ..MIN_SAMPLED_IDS => return Ok(()),
        all if count_from(1) == all / 2 && !are_all_small => "every second id is 0 or close to it. Pass a wider",
        _ if 4 * beyond_any_vocabulary > head.len() => "many ids are beyond any vocabulary. Pass a narrower, unsigned",
        _ => return Ok(()),
    };
    let path = tokens.blob.path();
    let message = format!("{path} does not seem to hold ids of that type: {cure} dtype (--dtype)");
    Err(Error::store(Reason::NeedsOption, message).about(path))
}

/// Fails if a scan of these files has found no end of a document in any of them.
pub(super) fn require_an_eos<'a>(scanned: impl Iterator<Item = &'a Shard>, eos_id: u32) -> Result<()> {
    let mut first = None;
    for shard in scanned.filter(|shard| shard.tokens.count() > 0) {
        let count = shard.tokens.count();
        if shard.documents() > 1 || ids(&shard.tokens, count - 1..count)? == [u64::from(eos_id)] {
            return Ok(());
        }
        first = first.or(Some(shard.tokens.blob.path()));
    }
    let Some(path) = first else { return Ok(()) };
    let message = format!(
        "no document of {path} ends in the id {eos_id}. Check eos_id, bos_id and dtype or, \
         if each file is one document, pass boundaries=\"file\" (--boundaries file)"
    );
    Err(Error::store(Reason::NeedsOption, message).about(path))
}
