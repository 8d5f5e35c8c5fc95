//! Finds document boundaries in flat tokens, for files that store none.

use std::convert::Infallible;
use std::ops::Range;

use tokpack_io::{Error, Result, parallel, simd};

use super::Dtype;
use crate::with_integer;

const TASK_BYTES: usize = 1 << 20;
/// A block of 64 tokens has seldom more documents than this.
const USUAL_ENDS: usize = 8;

/// Offsets from 0 to `tokens.len()`. A document ends after each `eos`; with `bos`, only where that follows.
pub fn scan_boundaries<T: Copy + Eq + Sync>(tokens: &[T], eos: T, bos: Option<T>) -> Vec<u64> {
    let tasks = parallel::ranges(tokens.len(), TASK_BYTES / size_of::<T>());
    let Ok(found) = parallel::try_map_on_all_cores(tasks, |range| {
        let mut ends = ends_in(tokens, range, eos);
        if let Some(bos) = bos {
            ends.retain(|&end| tokens.get(end as usize) == Some(&bos));
        }
        Ok::<_, Infallible>(ends)
    });
    let mut offsets = Vec::with_capacity(found.iter().map(Vec::len).sum::<usize>() + 2);
    offsets.push(0);
    for ends in found.iter() {
        offsets.extend_from_slice(ends);
    }
    if offsets.last() != Some(&(tokens.len() as u64)) {
        offsets.push(tokens.len() as u64);
    }
    offsets
}

fn ends_in<T: Copy + Eq>(tokens: &[T], range: Range<usize>, eos: T) -> Vec<u64> {
    simd::vectorized(
        #[inline(always)]
        || ends_in_portable(tokens, range, eos),
    )
}

/// The tests of a block are free of branches, so that the compiler turns them into vector comparisons.
#[inline(always)]
fn ends_in_portable<T: Copy + Eq>(tokens: &[T], range: Range<usize>, eos: T) -> Vec<u64> {
    let mut ends = Vec::new();
    let (blocks, tail) = tokens[range.clone()].as_chunks::<64>();
    for (block, first) in blocks.iter().zip((range.start as u64..).step_by(64)) {
        if block.iter().fold(false, |found, &token| found | (token == eos)) {
            let mut hits = simd::bit_mask(block, |token| token == eos);
            let count = ends.len() + hits.count_ones() as usize;
            // A fixed number at a time, with junk after the last, spares a mispredicted branch for each block.
            while hits != 0 {
                ends.extend([(); USUAL_ENDS].map(|()| {
                    let end = first + u64::from(hits.trailing_zeros()) + 1;
                    hits &= hits.wrapping_sub(1);
                    end
                }));
            }
            ends.truncate(count);
        }
    }
    ends.extend((range.end - tail.len()..range.end).filter(|&at| tokens[at] == eos).map(|at| at as u64 + 1));
    ends
}

/// [`scan_boundaries`] for the bytes of ids of `dtype`, aligned or not. `type_name` is for the error if an id is too large.
pub fn scan_bytes(bytes: &[u8], dtype: Dtype, eos: i128, bos: Option<i128>, type_name: &str) -> Result<Vec<u64>> {
    let too_large = |id: i128| Error::argument(format!("the id {id} does not fit in {type_name}"));
    with_integer!(dtype, Integer => {
        let narrow = |id: i128| Integer::try_from(id).map_err(|_| too_large(id));
        let (eos, bos) = (narrow(eos)?, bos.map(narrow).transpose()?);
        Ok(match bytemuck::try_cast_slice(bytes) {
            Ok(ids) => scan_boundaries(ids, eos, bos),
            Err(_) => scan_boundaries(&bytemuck::pod_collect_to_vec(bytes), eos, bos),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_back_ends_find_an_eos_in_every_lane() {
        for len in 0..100 {
            for at in 0..len {
                let mut tokens = vec![1u16; len];
                tokens[at] = 0;
                assert_eq!(ends_in(&tokens, 0..len, 0), [at as u64 + 1]);
                assert_eq!(ends_in_portable(&tokens, 0..len, 0), [at as u64 + 1]);
            }
        }
    }

    #[test]
    fn a_bos_is_seen_across_tasks() {
        let border = TASK_BYTES / 2;
        let mut tokens = vec![1u16; 2 * border];
        tokens[border - 1..=border].copy_from_slice(&[0, 2]);
        assert_eq!(scan_boundaries(&tokens, 0, Some(2)), [0, border as u64, 2 * border as u64]);
    }
}
