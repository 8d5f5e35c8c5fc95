//! Locality-sensitive hashing: items whose signatures agree in all places of a band share a bucket.

use foldhash::HashMap;
use tokpack_io::memory::ScratchArray;
use tokpack_io::{Error, Result, cancel, parallel};

use super::minhash::{HASHES, Signature};

/// With fewer places, unrelated items would share buckets in a large store. More would not fit in a key.
const PLACES: std::ops::RangeInclusive<usize> = 4..=8;
/// The bands are as wide as they can be while they miss no more than this share of the pairs right at the threshold.
const MISSED_AT_THE_THRESHOLD: f64 = 0.015;

/// A bucket is known by a hash of this many bits, whatever the number of items. So appending changes no bucket.
const BUCKET_BITS: u32 = 52;
/// An entry has the low bits of its bucket, above its item's place in its chunk. The partition has the others.
const PLACE_BITS: u32 = 20;
const PARTITION_BITS: std::ops::RangeInclusive<u32> = BUCKET_BITS + PLACE_BITS - u64::BITS..=12;
/// So many fit in a processor's own cache, with their hash table.
const ENTRIES_IN_A_PARTITION: usize = 1 << 13;
/// A chunk has about this many entries of each partition, so that it is read in long runs.
const ENTRIES_IN_A_RUN: usize = 256;

/// Some places of a signature.
pub(super) struct Band {
    first: usize,
    places: usize,
    stride: usize,
}

impl Band {
    /// The bands in one of which a pair of that similarity most likely agrees.
    pub fn all_for(similarity: f64) -> Vec<Self> {
        let missed = |places: usize| (1.0 - similarity.powi(places as i32)).powi((HASHES / places) as i32);
        let places = PLACES.rev().find(|&places| missed(places) <= MISSED_AT_THE_THRESHOLD).unwrap_or(*PLACES.start());
        // Where even the narrowest bands miss too many, further rounds cut the signature in other ways.
        let rounds = (MISSED_AT_THE_THRESHOLD.ln() / missed(places).ln()).ceil().max(1.0) as usize;
        let band = |stride: usize, number: usize| Self { first: number * places, places, stride };
        (0..rounds).flat_map(|round| (0..HASHES / places).map(move |number| band(2 * round + 1, number))).collect()
    }

    #[inline]
    pub fn bucket_of(&self, signature: &Signature) -> u64 {
        let steps = self.first..self.first + self.places;
        let key = steps.fold(0, |key, step| key << 8 | u64::from(signature[step * self.stride % HASHES]));
        // Every byte of the key is random, so Fibonacci hashing spreads it well enough.
        key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - BUCKET_BITS)
    }
}

/// The buckets of one band at a time. The items are cut into chunks, and each chunk is ordered by partition.
pub(super) struct Buckets {
    entries: ScratchArray<u64>,
    partition_bits: u32,
    /// For each chunk, where each of its partitions starts, and where the last ends.
    starts: Vec<Vec<u32>>,
}

impl Buckets {
    pub fn new(items: usize, is_in_a_file: bool) -> Result<Self> {
        let bits = (items / ENTRIES_IN_A_PARTITION).next_power_of_two().ilog2();
        let partition_bits = bits.clamp(*PARTITION_BITS.start(), *PARTITION_BITS.end());
        Ok(Self { entries: ScratchArray::new(items, is_in_a_file)?, partition_bits, starts: Vec::new() })
    }

    pub fn partitions(&self) -> usize {
        1 << self.partition_bits
    }

    fn chunk_size(&self) -> usize {
        self.partitions() * ENTRIES_IN_A_RUN
    }

    /// Puts each item in the bucket that `bucket_of` gives it, if any.
    pub fn fill(&mut self, bucket_of: impl Fn(usize) -> Option<u64> + Sync) -> Result<()> {
        let (partitions, chunk_size) = (self.partitions(), self.chunk_size());
        let shift = BUCKET_BITS - self.partition_bits;
        let chunks = self.entries.chunks_mut(chunk_size).enumerate();
        self.starts = parallel::try_map(chunks, parallel::available_threads(), |(chunk, entries)| {
            cancel::check()?;
            let items = chunk * chunk_size..chunk * chunk_size + entries.len();
            // Those with no bucket go in one more partition, which is never read.
            let buckets: Vec<u64> = items.map(|item| bucket_of(item).unwrap_or(1 << BUCKET_BITS)).collect();
            let mut starts = vec![0; partitions + 2];
            buckets.iter().for_each(|bucket| starts[(bucket >> shift) as usize + 1] += 1);
            for partition in 1..starts.len() {
                starts[partition] += starts[partition - 1];
            }
            let mut next = starts.clone();
            for (bucket, place) in buckets.into_iter().zip(0..) {
                let at = &mut next[(bucket >> shift) as usize];
                entries[*at as usize] = bucket << PLACE_BITS | place;
                *at += 1;
            }
            Ok::<_, Error>(starts)
        })?;
        Ok(())
    }

    /// Sets `chains` to the items of a partition.
    pub fn link(&self, partition: usize, chains: &mut Chains) {
        chains.links.clear();
        chains.latest.clear();
        let chunk_size = self.chunk_size();
        for (chunk, starts) in self.starts.iter().enumerate() {
            let first = chunk * chunk_size;
            for entry in &self.entries[first + starts[partition] as usize..first + starts[partition + 1] as usize] {
                chains.add(entry >> PLACE_BITS, first + (entry % (1 << PLACE_BITS)) as usize);
            }
        }
    }
}

/// One thread's buffers, with the items of one partition.
#[derive(Default)]
pub(super) struct Chains {
    /// Each item, in order, and the place here of the one before it in its bucket. The first has its own place.
    links: Vec<(usize, usize)>,
    latest: HashMap<u64, usize>,
}

impl Chains {
    #[inline]
    fn add(&mut self, bucket: u64, item: usize) {
        let place = self.links.len();
        self.links.push((item, self.latest.insert(bucket, place).unwrap_or(place)));
    }

    pub fn count(&self) -> usize {
        self.links.len()
    }

    pub fn item_at(&self, place: usize) -> usize {
        self.links[place].0
    }

    /// The place of the item before this one in its bucket, if there is one.
    pub fn before(&self, place: usize) -> Option<usize> {
        Some(self.links[place].1).filter(|&earlier| earlier != place)
    }

    /// All items before this one in its bucket, the nearest first.
    pub fn earlier_items(&self, place: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.before(place), |&later| self.before(later)).map(|earlier| self.item_at(earlier))
    }
}
