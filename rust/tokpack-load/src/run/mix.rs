//! Chooses the source of each row, so that every source stays within one row of its share of the tokens.
//!
//! Time is the tokens given so far. A source is due once it has no more than its share, and its deadline is the last
//! moment at which it would be no more than a row behind. Of those that are due, the earliest deadline goes first.
//! That meets every deadline, as in fair queueing, and needs no knowledge of the rows to come.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Sources by a moment, with the earliest first and, among equals, the lowest.
#[derive(Default)]
struct Queue(BinaryHeap<Reverse<u128>>);

impl Queue {
    /// No source is more than a row ahead, so a moment has at most 96 bits. One number compares faster than two.
    fn push(&mut self, moment: u128, source: usize) {
        self.0.push(Reverse(moment << 32 | source as u128));
    }

    fn first(&self) -> Option<(u128, usize)> {
        self.0.peek().map(|&Reverse(entry)| (entry >> 32, entry as u32 as usize))
    }

    fn pop(&mut self) -> Option<usize> {
        self.0.pop().map(|Reverse(entry)| entry as u32 as usize)
    }
}

pub struct Mix {
    weights: Vec<u64>,
    all_weights: u128,
    seq_len: u64,
    tokens: Vec<u64>,
    all_tokens: u128,
    /// By the moment at which each becomes due.
    waiting: Queue,
    /// By their deadlines.
    due: Queue,
}

impl Mix {
    /// `tokens` are those that each source has given under these weights.
    pub fn new(weights: &[u64], seq_len: u32, tokens: Vec<u64>) -> Self {
        let mut mix = Self {
            weights: weights.into(),
            all_weights: weights.iter().map(|&weight| u128::from(weight)).sum(),
            seq_len: seq_len.into(),
            all_tokens: tokens.iter().map(|&tokens| u128::from(tokens)).sum(),
            tokens,
            waiting: Queue::default(),
            due: Queue::default(),
        };
        (0..weights.len()).filter(|&source| weights[source] > 0).for_each(|source| mix.enqueue(source));
        mix
    }

    fn enqueue(&mut self, source: usize) {
        let moment = (u128::from(self.tokens[source]) * self.all_weights).div_ceil(self.weights[source].into());
        self.waiting.push(moment, source);
    }

    /// The source of the next row.
    pub fn next(&mut self) -> usize {
        while let Some((moment, source)) = self.waiting.first()
            && moment <= self.all_tokens
        {
            self.waiting.pop();
            let allowed = u128::from(self.tokens[source] + self.seq_len);
            self.due.push(allowed * self.all_weights / u128::from(self.weights[source]), source);
        }
        let (_, source) = self.due.first().expect("not all sources can be ahead of their shares");
        source
    }

    /// Counts the row of the source that [`Self::next`] named.
    pub fn add(&mut self, tokens: u64) {
        if let Some(source) = self.due.pop() {
            self.tokens[source] += tokens;
            self.all_tokens += u128::from(tokens);
            self.enqueue(source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_source_stays_within_a_row_of_its_share() {
        const SEQ_LEN: u64 = 64;
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let weights: Vec<u64> = (0..random.usize(1..8)).map(|_| random.u64(1..100)).collect();
            let mut given = vec![0; weights.len()];
            let mut mix = Mix::new(&weights, SEQ_LEN as u32, given.clone());
            for _ in 0..500 {
                let tokens = random.u64(1..=SEQ_LEN);
                given[mix.next()] += tokens;
                mix.add(tokens);
                let (all_tokens, all_weights) = (given.iter().sum::<u64>(), weights.iter().sum::<u64>());
                for (own, weight) in given.iter().zip(&weights) {
                    assert!((own * all_weights).abs_diff(all_tokens * weight) <= SEQ_LEN * all_weights, "seed {seed}");
                }
            }
        }
    }
}
