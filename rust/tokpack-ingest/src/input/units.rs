//! Cuts the input files into units of work.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokpack_io::{FileStamp, Location, Part, Result, parallel};

use super::FileOptions;
use super::file::is_plain_lines;

/// A plain JSONL file above `unit_bytes` is cut into equal ranges; other files are grouped up to that size.
pub fn plan_units(paths: &[Location], unit_bytes: u64, options: &FileOptions) -> Result<Vec<Vec<Part>>> {
    let mut units: Vec<Vec<Part>> = Vec::new();
    let mut room = None;
    let mut newest = 0;
    let inspect = |path: &Location| {
        let stamp = FileStamp::read(path)?;
        let whole = Part { stamp: Some(stamp), ..Part::named(path.clone()) };
        let is_cut = stamp.size > unit_bytes && is_plain_lines(&whole, options)?;
        Ok((stamp, is_cut))
    };
    for (path, (stamp, is_cut)) in paths.iter().zip(for_each_file(paths, |path| path, inspect)?) {
        if path.on_disk().is_some() {
            newest = newest.max(stamp.ctime_ns);
        }
        let part = |start, end| Part { path: path.clone(), start, end, stamp: Some(stamp) };
        if is_cut {
            let step = stamp.size.div_ceil(stamp.size.div_ceil(unit_bytes));
            units.extend(
                (0..stamp.size).step_by(step as usize).map(|start| vec![part(start, stamp.size.min(start + step))]),
            );
            room = None;
        } else if let (Some(unit), Some(left)) =
            (units.last_mut(), room.and_then(|room: u64| room.checked_sub(stamp.size)))
        {
            unit.push(part(0, stamp.size));
            room = Some(left);
        } else {
            units.push(vec![part(0, stamp.size)]);
            room = unit_bytes.checked_sub(stamp.size);
        }
    }
    outwait_clock_tick(newest);
    Ok(units)
}

/// Asks the system about many files, on several threads where that pays, and returns the answers in order.
pub fn for_each_file<F: Sync, T: Send>(
    files: &[F],
    path_of: impl Fn(&F) -> &Location,
    ask: impl Fn(&F) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    // On a disk, a thread's start costs as much as some dozens of answers.
    const FILES_IN_A_TASK: usize = 256;
    if let Some(remote @ Location::Remote(_)) = files.first().map(path_of) {
        return parallel::try_map(files.iter(), remote.concurrency(), ask);
    }
    let ask_some = |some: &[F]| some.iter().map(&ask).collect::<Result<Vec<_>>>();
    Ok(parallel::try_map_on_all_cores(files.chunks(FILES_IN_A_TASK), ask_some)?.into_iter().flatten().collect())
}

/// File times advance in ticks, so an edit in the tick of the last one would leave the stamp as it is.
fn outwait_clock_tick(ctime_ns: i64) {
    const TICK: Duration = Duration::from_millis(11);
    if let Ok(age) = SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_nanos(ctime_ns as u64)) {
        std::thread::sleep(TICK.saturating_sub(age));
    }
}
