//! Joins the items that are alike, one band after another.
//!
//! Which earlier items one is compared with depends on earlier items alone, and not on what has been joined so far.
//! So the clusters are the same on any number of threads, and appending to a store only adds links from new items.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokpack_io::{Result, cancel, parallel};

use super::bands::{Band, Buckets, Chains};
use super::jaccard::Jaccard;
use super::judge::Criterion;
use super::minhash::{HASHES, Signature, agreement};
use super::reading::Reading;
use super::union_find::UnionFind;
use crate::compare::items::Items;
use crate::store::read_ahead::Need;

/// In each bucket, an item's signature is compared with those of this many items before it.
const NEIGHBOURS: usize = 64;
/// Of those, it is read beside this many that agree with it most. These two bounds keep the time linear.
const CANDIDATES: usize = 4;
/// A pair is not read if its agreement is this many standard deviations below that of a pair at the threshold.
const DEVIATIONS: f64 = 2.8;
/// So many pairs are fetched together from a bucket.
const PAIRS_AT_ONCE: usize = 4096;
const TASKS_FOR_A_THREAD: usize = 8;

pub(super) struct Linker<'a> {
    items: &'a Items,
    criterion: &'a Criterion,
    signatures: &'a [Signature],
    clusters: &'a UnionFind,
    bands: Vec<Band>,
    least_agreement: u8,
    /// Whether the bounds may have kept an item from being read beside another. If not, no pair needs a second reading.
    is_crowded: Vec<AtomicBool>,
}

/// One thread's buffers.
#[derive(Default)]
struct Buffers {
    /// Each is an item and an earlier one.
    pairs: Vec<[usize; 2]>,
    candidates: Vec<(u8, usize)>,
    readings: [Reading; 2],
    jaccard: Jaccard,
}

impl<'a> Linker<'a> {
    pub fn new(
        items: &'a Items,
        criterion: &'a Criterion,
        signatures: &'a [Signature],
        clusters: &'a UnionFind,
    ) -> Self {
        let similarity = criterion.similarity;
        let mean = HASHES as f64 * similarity;
        let least_agreement = (mean - DEVIATIONS * (mean * (1.0 - similarity)).sqrt()) as u8;
        let is_crowded = (0..items.count()).map(|_| AtomicBool::new(false)).collect();
        Self { items, criterion, signatures, clusters, bands: Band::all_for(similarity), least_agreement, is_crowded }
    }

    /// Joins the clusters of all pairs that are found alike. An exact copy is left out, as its first stands for it.
    pub fn link(&self, is_copy: &[bool], is_in_a_file: bool) -> Result<()> {
        let mut buckets = Buckets::new(self.items.count(), is_in_a_file)?;
        let threads = parallel::available_threads();
        let partitions = buckets.partitions();
        let task_size = partitions.div_ceil(TASKS_FOR_A_THREAD * threads);
        let documents = self.items.documents.count();
        cancel::begin_pass(documents);
        for (number, band) in self.bands.iter().enumerate() {
            buckets.fill(|item| (!is_copy[item]).then(|| band.bucket_of(&self.signatures[item])))?;
            parallel::try_map(parallel::ranges(partitions, task_size), threads, |own| {
                let share = documents * own.len() / (partitions * self.bands.len());
                self.link_partitions(&buckets, own, &self.bands[..number]).map(|()| cancel::advance(share))
            })?;
        }
        Ok(())
    }

    fn link_partitions(&self, buckets: &Buckets, partitions: Range<usize>, done: &[Band]) -> Result<()> {
        let mut chains = Chains::default();
        let mut buffers = Buffers::default();
        for partition in partitions {
            buckets.link(partition, &mut chains);
            // How many items in a row before each one are in its cluster. Most near copies of one page end here.
            let mut joined_runs = vec![NEIGHBOURS; chains.count()];
            for (place, before) in (0..chains.count()).filter_map(|place| Some((place, chains.before(place)?))) {
                let item = chains.item_at(place);
                let is_joined = self.clusters.are_joined(item, chains.item_at(before));
                joined_runs[place] = if is_joined { joined_runs[before] + 1 } else { 0 };
                if joined_runs[place] >= NEIGHBOURS {
                    self.is_crowded[item].store(true, Relaxed);
                    continue;
                }
                cancel::check()?;
                self.choose_pairs(item, chains.earlier_items(place), done, &mut buffers);
                if buffers.pairs.len() >= PAIRS_AT_ONCE {
                    self.judge_pairs(&mut buffers)?;
                }
            }
            cancel::check()?;
        }
        self.judge_pairs(&mut buffers)
    }

    /// Adds the pairs of an item and its candidates among `earlier`, unless their verdict is known or of no use.
    fn choose_pairs(
        &self,
        item: usize,
        mut earlier: impl Iterator<Item = usize>,
        done: &[Band],
        buffers: &mut Buffers,
    ) {
        let Buffers { pairs, candidates, .. } = buffers;
        let own = &self.signatures[item];
        let neighbours =
            earlier.by_ref().take(NEIGHBOURS).map(|other| (agreement(own, &self.signatures[other]), other));
        candidates.clear();
        candidates.extend(neighbours.filter(|&(agreement, _)| agreement >= self.least_agreement));

        let was_crowded = self.is_crowded[item].load(Relaxed);
        if candidates.len() > CANDIDATES || earlier.next().is_some() {
            self.is_crowded[item].store(true, Relaxed);
        }
        if candidates.len() > CANDIDATES {
            candidates.select_nth_unstable_by_key(CANDIDATES, |&candidate| Reverse(candidate));
            candidates.truncate(CANDIDATES);
        }
        candidates.sort_unstable_by_key(|&candidate| Reverse(candidate));
        for &(_, other) in &*candidates {
            let have_met = || done.iter().any(|band| band.bucket_of(own) == band.bucket_of(&self.signatures[other]));
            if !self.clusters.are_joined(item, other) && (was_crowded || !have_met()) {
                pairs.push([item, other]);
            }
        }
    }

    /// Reads the pairs that have been chosen, and joins those that are alike.
    fn judge_pairs(&self, buffers: &mut Buffers) -> Result<()> {
        let Buffers { pairs, readings, jaccard, .. } = buffers;
        let indices = pairs.as_flattened().iter().flat_map(|&item| self.items.documents_of(item));
        let documents = self.items.documents.select(&Vec::from_iter(indices.map(|index| index as i64)))?;
        let mut scan = documents.scan(0..documents.count(), Need::IdsAndMask).without_progress();
        let is_a_pair = documents.has_pairs();
        let mut indices = 0..0;
        for pair @ [item, other] in pairs.drain(..) {
            let is_open = !self.clusters.are_joined(item, other);
            for (member, reading) in pair.into_iter().zip(&mut *readings) {
                indices = indices.end..indices.end + self.items.documents_of(member).len();
                if is_open {
                    let is_unmasked_chat = |contents: &_, _| Ok(self.criterion.is_unmasked_chat(contents));
                    reading.read(&mut scan, indices.clone(), is_a_pair, is_unmasked_chat)?;
                }
            }
            if is_open && self.criterion.are_alike(&readings[0], &readings[1], jaccard)? {
                self.clusters.join(item, other);
            }
        }
        Ok(())
    }
}
