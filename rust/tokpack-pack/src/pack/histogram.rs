//! How many pieces there are of each size, and packs described by sizes alone.

#[derive(Clone, Copy)]
pub(super) struct Bin {
    pub room: u32,
    /// The most pieces that it may hold.
    pub slots: u32,
}

/// Sizes from the largest down, each with its count, which is not zero.
pub(super) type Histogram = Vec<(u32, u64)>;

/// `count` packs that hold pieces of the same sizes.
#[derive(Clone)]
pub(super) struct Pattern {
    pub count: u64,
    /// Each size, and how many pieces of it one pack holds.
    pub sizes: Vec<(u32, u32)>,
}

pub(super) fn count_packs(patterns: &[Pattern]) -> u64 {
    patterns.iter().map(|pattern| pattern.count).sum()
}

/// Counts in a table or, where that would be far larger than what is counted, by sorting.
pub(super) enum SizeCounter {
    Table(Vec<u64>),
    List(Vec<u32>),
}

impl SizeCounter {
    pub fn new(largest: u32, about_how_many: usize) -> Self {
        if Self::is_table_for(largest, about_how_many) {
            Self::Table(vec![0; largest as usize + 1])
        } else {
            Self::List(Vec::new())
        }
    }

    pub fn is_table_for(largest: u32, about_how_many: usize) -> bool {
        largest as usize <= about_how_many.saturating_mul(16)
    }

    #[inline]
    pub fn add(&mut self, size: u32) {
        match self {
            Self::Table(counts) => counts[size as usize] += 1,
            Self::List(sizes) => sizes.push(size),
        }
    }

    pub fn histogram(&mut self) -> Histogram {
        match self {
            Self::Table(counts) => {
                (0..counts.len()).rev().map(|size| (size as u32, counts[size])).filter(|entry| entry.1 > 0).collect()
            }
            Self::List(sizes) => {
                sizes.sort_unstable();
                sizes.chunk_by(u32::eq).rev().map(|same| (same[0], same.len() as u64)).collect()
            }
        }
    }
}

/// Martello and Toth's L2, or what the limit on pieces forces if that is more.
pub(super) fn lower_bound(histogram: &[(u32, u64)], bin: Bin) -> u64 {
    let room = u64::from(bin.room);
    let (large, small) = histogram.split_at(histogram.partition_point(|&(size, _)| 2 * u64::from(size) > room));
    let count = |entries: &[(u32, u64)]| entries.iter().map(|entry| entry.1).sum::<u64>();
    // Each large piece has a pack to itself. Small pieces from some size up need whatever room is not left in those.
    let mut unusable = large.iter().peekable();
    let mut free: u64 = large.iter().map(|&(size, count)| (room - u64::from(size)) * count).sum();
    let mut needed: u64 = small.iter().map(|&(size, count)| u64::from(size) * count).sum();
    let mut further = 0;
    for &(min, count) in small.iter().rev() {
        while let Some(&(size, count)) = unusable.next_if(|entry| entry.0 > bin.room - min) {
            free -= (room - u64::from(size)) * count;
        }
        further = further.max(needed.saturating_sub(free).div_ceil(room));
        needed -= u64::from(min) * count;
    }
    (count(large) + further).max(count(histogram).div_ceil(bin.slots.into()))
}
