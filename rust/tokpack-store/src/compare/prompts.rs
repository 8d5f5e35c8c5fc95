//! Hashes the prompts of preference data, so that all answers to one prompt can go to one side of a split.

use tokpack_io::{Result, cancel, hash_document, memory};

use crate::store::read_ahead::Need;
use crate::store::{Contents, Documents};

/// A hash of the prompt of each pair or, where there are no pairs, of each document. `split` depends on every bit of it.
pub fn prompt_hashes(documents: &Documents) -> Result<Vec<u64>> {
    let members = if documents.has_pairs() { 2 } else { 1 };
    let mut hashes = memory::zeroed(documents.count() / members)?;
    cancel::begin_pass(documents.count());
    super::fill(&mut hashes, |items, hashes| {
        let mut scan = documents.scan(items.start * members..items.end * members, Need::IdsAndMask);
        let mut sides: [Contents; 2] = Default::default();
        let sides = &mut sides[..members];
        for (item, hash) in items.zip(hashes) {
            for (member, side) in sides.iter_mut().enumerate() {
                side.load(&scan.get(item * members + member)?)?;
            }
            *hash = hash_document(prompt_of(sides), None) as u64;
        }
        Ok(())
    })?;
    Ok(hashes)
}

/// The ids that the sides have in common before any is trained. If that is at most a BOS, the first side stands in.
fn prompt_of(sides: &[Contents]) -> &[u32] {
    let first = &sides[0].ids;
    let is_in_the_prompt = |at: usize, side: &Contents| {
        side.ids.get(at) == Some(&first[at]) && side.mask().is_none_or(|mask| mask[at] == 0)
    };
    let length = (0..first.len()).take_while(|&at| sides.iter().all(|side| is_in_the_prompt(at, side))).count();
    if length > 1 { &first[..length] } else { first }
}
