//! Best-fit decreasing, on groups of packs with equal contents, so its cost follows the number of sizes.
//!
//! A piece goes to the pack with the least room that suffices; among those, to the one that came to that room first.

use super::histogram::{Bin, Pattern};
use super::rooms::Rooms;

/// The packs numbered from `first`, in the order in which they were opened.
#[derive(Clone, Copy)]
struct Group {
    first: u64,
    count: u64,
    room: u32,
    slots: u32,
    /// The last step that added to these packs.
    step: Option<usize>,
}

struct Step {
    before: Option<usize>,
    size: u32,
    times: u32,
}

/// Packs a histogram of sizes by best-fit decreasing. Packs that are filled alike are handled as one group.
pub(super) fn best_fit(histogram: &[(u32, u64)], bin: Bin) -> Vec<Pattern> {
    let mut open: Rooms<Group> = Rooms::new(bin.room);
    let mut unopened = Group { first: 0, count: u64::MAX, room: bin.room, slots: bin.slots, step: None };
    let mut steps = Vec::new();
    let mut closed = Vec::new();
    let smallest = histogram.last().map_or(0, |entry| entry.0);
    for &(size, mut left) in histogram {
        while left > 0 {
            let group = open.front_from(size).unwrap_or(&mut unopened);
            // A pack that takes a piece becomes the best for the next one too, until that no longer fits.
            let times = u64::from((group.room / size).min(group.slots)).min(left) as u32;
            let count = group.count.min(left / u64::from(times));
            steps.push(Step { before: group.step, size, times });
            let filled = Group {
                count,
                room: group.room - times * size,
                slots: group.slots - times,
                step: Some(steps.len() - 1),
                ..*group
            };
            group.first += count;
            group.count -= count;
            left -= count * u64::from(times);
            if let Group { count: 0, room, .. } = *group {
                open.pop_front(room);
            }
            if filled.room >= smallest && filled.slots > 0 {
                open.push_back(filled.room, filled)
            } else {
                closed.push(filled)
            }
        }
    }
    closed.extend(open.values());
    closed.sort_unstable_by_key(|group| group.first);
    let pattern = |group: &Group| {
        let chain = std::iter::successors(group.step, |&step| steps[step].before);
        let mut sizes = Vec::with_capacity(chain.clone().count());
        sizes.extend(chain.map(|step| (steps[step].size, steps[step].times)));
        sizes.reverse();
        Pattern { count: group.count, sizes }
    };
    closed.iter().map(pattern).collect()
}
