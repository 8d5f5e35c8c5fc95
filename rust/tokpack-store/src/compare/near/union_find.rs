//! Disjoint sets that many threads join at once. Each is named by its lowest member, so the order of joins has no effect.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each item's parent, which is in its set and never higher than itself. A stale read is thus still an ancestor.
pub(super) struct UnionFind(Vec<AtomicU64>);

impl UnionFind {
    pub fn new(count: usize) -> Self {
        Self((0..count as u64).map(AtomicU64::new).collect())
    }

    fn parent(&self, item: usize) -> usize {
        self.0[item].load(Relaxed) as usize
    }

    /// The lowest member of an item's set. It halves the path on its way.
    fn find(&self, mut item: usize) -> usize {
        loop {
            let parent = self.parent(item);
            let grandparent = self.parent(parent);
            if grandparent == parent {
                return parent;
            }
            self.0[item].store(grandparent as u64, Relaxed);
            item = grandparent;
        }
    }

    pub fn are_joined(&self, one: usize, other: usize) -> bool {
        self.find(one) == self.find(other)
    }

    pub fn join(&self, one: usize, other: usize) {
        loop {
            let roots = [self.find(one), self.find(other)];
            let (low, high) = (roots[0].min(roots[1]), roots[0].max(roots[1]));
            if low == high || self.0[high].compare_exchange(high as u64, low as u64, Relaxed, Relaxed).is_ok() {
                return;
            }
        }
    }

    /// The lowest member of each item's set.
    pub fn into_roots(self) -> Vec<i64> {
        let mut roots: Vec<i64> = self.0.into_iter().map(|parent| parent.into_inner() as i64).collect();
        for item in 0..roots.len() {
            roots[item] = roots[roots[item] as usize];
        }
        roots
    }
}
