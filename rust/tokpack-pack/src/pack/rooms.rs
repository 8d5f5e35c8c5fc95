//! Queues of packs by the room that they have left, in which the least room that suffices is found at once.

use foldhash::HashMap;

pub(super) struct Rooms<T> {
    /// A bit for each room that some pack has. Each further level has a bit for each word before it that is not 0.
    levels: Vec<Vec<u64>>,
    /// The first and the last entry of each room's queue.
    queues: HashMap<u32, (usize, usize)>,
    /// Each with the one after it in its queue.
    entries: Vec<(T, usize)>,
}

impl<T> Rooms<T> {
    pub fn new(most_room: u32) -> Self {
        let sizes =
            std::iter::successors(Some(most_room as usize / 64 + 1), |&words| (words > 1).then_some(words / 64 + 1));
        Self { levels: sizes.map(|words| vec![0; words]).collect(), queues: HashMap::default(), entries: Vec::new() }
    }

    pub fn push_back(&mut self, room: u32, value: T) {
        let entry = self.entries.len();
        self.entries.push((value, entry));
        let (_, last) = self.queues.entry(room).or_insert((entry, entry));
        self.entries[*last].1 = entry;
        *last = entry;
        let mut bit = room as usize;
        for level in &mut self.levels {
            level[bit / 64] |= 1 << (bit % 64);
            bit /= 64;
        }
    }

    /// The front of the queue of the least room from `least` up.
    pub fn front_from(&mut self, least: u32) -> Option<&mut T> {
        let room = self.next_bit(0, least as usize)?;
        Some(&mut self.entries[self.queues[&(room as u32)].0].0)
    }

    fn next_bit(&self, level: usize, from: usize) -> Option<usize> {
        let words = self.levels.get(level)?;
        let rest = words.get(from / 64)? >> (from % 64);
        if rest != 0 {
            return Some(from + rest.trailing_zeros() as usize);
        }
        let word = self.next_bit(level + 1, from / 64 + 1)?;
        Some(word * 64 + words[word].trailing_zeros() as usize)
    }

    pub fn pop_front(&mut self, room: u32) {
        let Some((first, last)) = self.queues.get_mut(&room) else { return };
        if first != last {
            *first = self.entries[*first].1;
            return;
        }
        self.queues.remove(&room);
        let mut bit = room as usize;
        for level in &mut self.levels {
            level[bit / 64] &= !(1 << (bit % 64));
            bit /= 64;
            if level[bit] != 0 {
                break;
            }
        }
    }

    /// All that are still queued, in no particular order.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        let queue = move |&(first, last): &(usize, usize)| {
            std::iter::successors(Some(first), move |&entry| (entry != last).then(|| self.entries[entry].1))
        };
        self.queues.values().flat_map(queue).map(|entry| &self.entries[entry].0)
    }
}
