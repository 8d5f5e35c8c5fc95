//! Sorts a window's pieces by size, has the sizes packed, and deals the pieces out to the packs.

use std::ops::Range;

use super::builder::Builder;
use super::histogram::{Tally, count_packs};
use super::pieces::{CHECK_EVERY, Cutter, Piece};
use super::{SHUFFLE_PACKS, SHUFFLE_PIECES, Strategy, best_fit, tight};
use crate::random::Key;
use crate::{Result, memory, watch};

pub(super) fn pack_window(cutter: &Cutter, window: Range<usize>, number: u64, plan: &mut Builder) -> Result<()> {
    let options = cutter.options;
    let mut tally = Tally::new(options.size_of(cutter.longest), window.len());
    cutter.for_each(window.clone(), |_, length| tally.add(options.size_of(length)))?;
    let histogram = tally.histogram();
    let patterns = match options.strategy {
        Strategy::Tight => tight::tight(&histogram, options.bin()),
        _ => best_fit::best_fit(&histogram, options.bin()),
    };

    // A counting sort, with a bucket for each entry of the histogram.
    let bucket_of = |size: u32| histogram.partition_point(|entry| entry.0 > size);
    let mut total = 0;
    // Where each bucket's next piece is.
    let mut next = Vec::with_capacity(histogram.len());
    for &(_, count) in &histogram {
        next.push(total);
        total += count as usize;
    }
    let mut pieces: Vec<Piece> = memory::zeroed(total)?;
    let mut put = |piece, cursor: &mut u64| {
        pieces[*cursor as usize] = piece;
        *cursor += 1;
    };
    if let Tally::Table(cursors) = &mut tally {
        for (&(size, _), &first) in histogram.iter().zip(&next) {
            cursors[size as usize] = first as u64;
        }
        cutter.for_each(window.clone(), |piece, length| put(piece, &mut cursors[options.size_of(length) as usize]))?;
    } else {
        let mut cursors: Vec<u64> = next.iter().map(|&first| first as u64).collect();
        cutter
            .for_each(window.clone(), |piece, length| put(piece, &mut cursors[bucket_of(options.size_of(length))]))?;
    }

    // The sorting is done, so a table can now say where each size's bucket is.
    if let Tally::Table(buckets) = &mut tally {
        for (&(size, _), bucket) in histogram.iter().zip(0..) {
            buckets[size as usize] = bucket;
        }
    }
    let bucket_of = |size: u32| match &tally {
        Tally::Table(buckets) => buckets[size as usize] as usize,
        Tally::List(_) => bucket_of(size),
    };
    // The buckets of each pattern's pieces, one pattern after another.
    let mut recipes: Vec<u32> = Vec::new();
    let mut recipe_starts = vec![0];
    for pattern in &patterns {
        for &(size, times) in &pattern.sizes {
            recipes.extend(std::iter::repeat_n(bucket_of(size) as u32, times as usize));
        }
        recipe_starts.push(recipes.len());
    }
    let mut order: Vec<u32> = memory::zeroed(count_packs(&patterns) as usize)?;
    let mut unassigned = &mut order[..];
    for (pattern, index) in patterns.iter().zip(0..) {
        unassigned.split_off_mut(..pattern.count as usize).unwrap_or_default().fill(index);
    }
    if let Some(seed) = options.seed {
        for (&(size, count), &first) in histogram.iter().zip(&next) {
            watch::check()?;
            Key::new(seed, &[SHUFFLE_PIECES, number, size.into()]).shuffle(&mut pieces[first..][..count as usize]);
        }
        Key::new(seed, &[SHUFFLE_PACKS, number]).shuffle(&mut order);
    }

    plan.reserve_packs(order.len())?;
    for some_packs in order.chunks(CHECK_EVERY) {
        watch::check()?;
        for &index in some_packs {
            for &bucket in &recipes[recipe_starts[index as usize]..recipe_starts[index as usize + 1]] {
                let piece = pieces[next[bucket as usize]];
                next[bucket as usize] += 1;
                let (start, length) = piece.extent(options.seq_len);
                plan.push(window.start + piece.document as usize, start, length);
            }
            plan.end_pack();
        }
    }
    Ok(())
}
