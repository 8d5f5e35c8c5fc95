//! The strategies that take documents as they come: `next-fit` and `concat`.

use std::ops::Range;

use super::pieces::{Cutter, PieceStart, has_target};
use super::plan::Builder;
use super::{SHUFFLE_PACKS, SHUFFLE_PIECES, Stats};
use crate::Result;
use crate::random::Key;
use crate::store::Documents;

pub(super) fn next_fit(cutter: &Cutter, window: Range<usize>, number: u64, plan: &mut Builder) -> Result<()> {
    let (options, mut pieces) = (cutter.options, Vec::new());
    cutter.for_each(window.clone(), |piece, _| pieces.push(piece));
    if let Some(seed) = options.seed {
        Key::new(seed, &[SHUFFLE_PIECES, number]).shuffle(&mut pieces);
    }
    let mut bin = options.bin();
    for piece in pieces {
        let (start, length) = piece.extent(options.seq_len);
        if options.size_of(length) > bin.room || bin.slots == 0 {
            plan.end_pack();
            bin = options.bin();
        }
        plan.push(window.start + piece.document as usize, start, length);
        (bin.room, bin.slots) = (bin.room - options.size_of(length), bin.slots - 1);
    }
    plan.end_pack();
    Ok(())
}

/// Packs with nothing to learn are left out, and their pieces added to `untrained`.
pub(super) fn concat(
    cutter: &Cutter,
    windows: impl Iterator<Item = (Range<usize>, u64)>,
    masked: Option<&Documents>,
    mut joined: Builder,
    stats: &mut Stats,
    untrained: &mut Vec<PieceStart>,
) -> Result<Builder> {
    let (options, mut room) = (cutter.options, cutter.options.seq_len);
    stats.documents_split = 0;
    for (window, number) in windows {
        let mut order: Vec<usize> =
            window.filter(|&index| cutter.kept(index) > 0 && !cutter.is_untrained(index, 0)).collect();
        if let Some(seed) = options.seed {
            Key::new(seed, &[SHUFFLE_PIECES, number]).shuffle(&mut order);
        }
        for index in order {
            let (mut start, end) = (0, cutter.kept(index));
            stats.documents_split += u64::from(end > room);
            while start < end {
                let length = room.min(end - start);
                joined.push(index, start, length);
                (start, room) = (start + length, room - options.size_of(length) * options.align);
                if room == 0 {
                    joined.end_pack();
                    room = options.seq_len;
                }
            }
        }
    }
    joined.end_pack();
    if options.seed.is_none() && masked.is_none() {
        return Ok(joined);
    }

    let arrays = joined.arrays();
    let mut order: Vec<usize> = (0..arrays.packs()).collect();
    if let (Some(seed), Some((_, all_but_last))) = (options.seed, order.split_last_mut()) {
        Key::new(seed, &[SHUFFLE_PACKS]).shuffle(all_but_last);
    }
    let mut plan = Builder::with_room(arrays.documents.len() as u64)?;
    let mut lost: std::collections::BTreeMap<usize, u32> = Default::default();
    for pack in order {
        let mut is_trained = masked.is_none();
        for (index, piece) in arrays.pack(pack) {
            is_trained =
                is_trained || masked.map_or(Ok(true), |documents| has_target(&documents.get(index)?, piece))?;
        }
        for (index, piece) in arrays.pack(pack) {
            match is_trained {
                true => plan.push(index, piece.start as u32, piece.len() as u32),
                false => {
                    untrained.push((index as u64, piece.start as u64));
                    stats.tokens_untrained += piece.len() as u64;
                    *lost.entry(index).or_default() += piece.len() as u32;
                }
            }
        }
        plan.end_pack();
    }
    // A document's only target can fall on the first token of a pack.
    for (index, _) in lost.into_iter().filter(|&(index, tokens)| tokens == cutter.kept(index)) {
        (stats.documents_untrained, stats.documents_dropped) =
            (stats.documents_untrained + 1, stats.documents_dropped + 1);
        stats.documents_split -= 1;
        stats.documents_truncated -= u64::from(cutter.is_truncated(index));
    }
    Ok(plan)
}
