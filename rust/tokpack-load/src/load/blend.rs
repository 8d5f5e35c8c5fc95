//! Interleaves sources in exact shares. Each source goes through its rows in a new order every epoch.
//!
//! Everything is computed from the position, so no table grows with the run and any rank can start anywhere.

use serde::Deserialize;
use tokpack_io::{Error, Result};
use tokpack_pack::random::RngKey;

#[derive(Clone, Copy, Deserialize)]
pub struct BlendSource {
    pub rows: u64,
    pub weight: u64,
    /// How many rows it had given when the blend began.
    pub start: u64,
    /// Keeps its order apart from that of other sources of its size.
    pub stream: u64,
}

pub struct Blend {
    sources: Vec<BlendSource>,
    /// The sums of the weights before each source, and of all.
    sums: Vec<u128>,
    /// None keeps each source's rows in order.
    seed: Option<u64>,
}

impl Blend {
    pub fn new(sources: Vec<BlendSource>, seed: Option<u64>) -> Result<Self> {
        let mut sums = vec![0];
        for source in &sources {
            sums.push(sums[sums.len() - 1] + u128::from(source.weight));
        }
        if !(1..1 << 63).contains(&sums[sources.len()])
            || sources.iter().any(|source| source.weight > 0 && source.rows == 0)
        {
            return Err(Error::argument("a blend needs a source with weight, and each of those needs rows"));
        }
        Ok(Self { sources, sums, seed })
    }

    /// The sources are halved again and again. Of `rows` rows that go to `low..high`, this many go to the first
    /// half: the nearest number to its share.
    fn first_half(&self, rows: u64, low: usize, high: usize) -> u64 {
        let half = self.sums[low.midpoint(high)] - self.sums[low];
        let whole = self.sums[high] - self.sums[low];
        ((u128::from(rows) * half + whole / 2) / whole.max(1)) as u64
    }

    /// The source of the blend's row `position`, and that source's row.
    pub fn row(&self, mut position: u64) -> (usize, u64) {
        let mut low = 0;
        let mut high = self.sources.len();
        while high - low > 1 {
            let before = self.first_half(position, low, high);
            let middle = low.midpoint(high);
            if self.first_half(position + 1, low, high) > before {
                high = middle;
                position = before;
            } else {
                low = middle;
                position -= before;
            }
        }
        let BlendSource { rows, start, stream, .. } = self.sources[low];
        let epoch = (start + position) / rows;
        let index = (start + position) % rows;
        (low, self.seed.map_or(index, |seed| RngKey::new(seed, &[stream, epoch]).permute(index, rows)))
    }

    /// How many rows each source has given once the blend has given `rows`.
    pub fn positions(&self, rows: u64) -> Vec<u64> {
        self.positions_among(rows, 0, self.sources.len())
    }

    /// The same for the sources `low..high`, which have given `rows` rows between them.
    fn positions_among(&self, rows: u64, low: usize, high: usize) -> Vec<u64> {
        if high - low == 1 {
            return vec![self.sources[low].start + rows];
        }
        let middle = low.midpoint(high);
        let first = self.first_half(rows, low, high);
        [self.positions_among(first, low, middle), self.positions_among(rows - first, middle, high)].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blend(sizes_and_weights: &[(u64, u64)]) -> Blend {
        let sources = (0..).zip(sizes_and_weights).map(|(stream, &(rows, weight))| BlendSource {
            rows,
            weight,
            start: 0,
            stream,
        });
        Blend::new(sources.collect(), Some(7)).unwrap()
    }

    #[test]
    fn positions_count_the_rows_that_each_source_has_given() {
        let blend = blend(&[(5, 3), (9, 0), (4, 1), (7, 11), (2, 6)]);
        let mut given = vec![0; 5];
        for position in 0..500 {
            assert_eq!(blend.positions(position), given);
            given[blend.row(position).0] += 1;
        }
        assert_eq!(blend.positions(21 * 20), [60, 0, 20, 220, 120]);
    }

    #[test]
    fn each_epoch_has_every_row_once_in_a_new_order() {
        let blend = blend(&[(50, 1)]);
        let epochs = [0..50, 50..100].map(|positions| Vec::from_iter(positions.map(|position| blend.row(position).1)));
        assert_ne!(epochs[0], epochs[1]);
        for mut rows in epochs {
            rows.sort_unstable();
            assert!(rows.into_iter().eq(0..50));
        }
    }
}
