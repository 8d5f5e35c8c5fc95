//! Packs a small set of things differently each time.
//!
//! Best-fit looks only at sizes, so the same things would meet again in every pass. Here they come a few at a time, in
//! their given order. Each round keeps the rows that are nearly full, and leaves the rest to the next.

use tokpack_io::{Result, parallel};

use super::plan::{Columns, PlanData};
use super::{Options, pack_sizes};

const ROUNDS: usize = 16;
/// A row is nearly full if no more than one part in this many is empty.
const EMPTY_PARTS: u32 = 256;

/// No size may be longer than a row.
pub(super) fn pack_in_rounds(sizes: &[i64], options: Options) -> Result<PlanData> {
    let room = options.bin().room;
    let mut kept = Columns::with_capacity(sizes.len());
    let mut waiting: Vec<usize> = Vec::new();
    for arrivals in parallel::ranges(sizes.len(), sizes.len().div_ceil(ROUNDS).max(1)) {
        let is_last = arrivals.end == sizes.len();
        let things: Vec<usize> = waiting.drain(..).chain(arrivals).collect();
        let packed = pack_sizes(&Vec::from_iter(things.iter().map(|&thing| sizes[thing])), options)?;
        let arrays = packed.arrays();
        for pack in 0..arrays.packs() {
            let members = || arrays.pack(pack).map(|(at, _)| things[at]);
            let used: u32 = members().map(|thing| options.size_of(sizes[thing] as u32)).sum();
            if is_last || room - used <= room / EMPTY_PARTS {
                members().for_each(|thing| kept.push(thing, 0, sizes[thing] as u32));
                kept.end_pack();
            } else {
                waiting.extend(members());
            }
        }
    }
    Ok(PlanData::Memory(kept))
}
