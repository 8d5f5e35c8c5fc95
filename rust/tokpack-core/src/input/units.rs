//! Cuts the input files into units of work.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::file::{is_plain_lines, unreadable};
use crate::storage::{Location, remote};
use crate::{Error, Reason, Result, parallel};

/// A whole file, or the lines that start in a byte range of a plain one, or a stretch of a stream.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Part {
    pub path: Location,
    pub start: u64,
    pub end: u64,
    /// Streams have none.
    pub stamp: Option<Stamp>,
}

/// While this stays the same, a file is taken to be unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    mtime_ns: i64,
    ctime_ns: i64,
}

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        let nanoseconds = |seconds: i64, rest: i64| seconds.wrapping_mul(1_000_000_000).wrapping_add(rest);
        Self {
            size: metadata.len(),
            mtime_ns: nanoseconds(metadata.mtime(), metadata.mtime_nsec()),
            ctime_ns: nanoseconds(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// For a remote object, what stands for its ETag.
    pub(super) fn version(self) -> i64 {
        self.ctime_ns
    }

    pub(super) fn read(location: &Location) -> Result<Self> {
        let stamp = match location {
            Location::Disk(path) => path.metadata().map(|metadata| Self::of(&metadata)),
            Location::Remote(url) => {
                remote::stat_input(url).map(|object| Self { size: object.size, mtime_ns: 0, ctime_ns: object.version })
            }
        };
        stamp.map_err(|error| unreadable(location, error))
    }
}

impl Part {
    /// A part that only names where documents came from.
    pub fn named(path: Location) -> Self {
        Self { path, start: 0, end: 0, stamp: None }
    }

    /// The whole of a file, as it is now.
    pub fn whole(path: &Location) -> Result<Self> {
        let stamp = Stamp::read(path)?;
        Ok(Self { path: path.clone(), start: 0, end: stamp.size, stamp: Some(stamp) })
    }

    /// For a remote object, what stands for its ETag.
    pub fn version(&self) -> Option<i64> {
        self.stamp.filter(|_| self.path.on_disk().is_none()).map(Stamp::version)
    }

    pub fn is_whole(&self) -> bool {
        self.start == 0 && self.stamp.is_none_or(|stamp| stamp.size == self.end)
    }

    /// Takes the file's times as this machine sees them. A change of size is left for `check_unchanged` to refuse.
    pub fn stamp_here(&mut self) -> Result<()> {
        if let Some(planned) = self.stamp.as_mut().filter(|_| self.path.on_disk().is_some()) {
            let here = Stamp::read(&self.path)?;
            if here.size == planned.size {
                *planned = here;
            }
        }
        Ok(())
    }

    /// Fails if the file is no longer what the job planned with.
    pub fn check_unchanged(&self) -> Result<()> {
        let content = |stamp: Stamp| (stamp.size, stamp.mtime_ns);
        // Every read of a remote object checks its version.
        match self.stamp.filter(|_| self.path.on_disk().is_some()) {
            Some(stamp) if content(Stamp::read(&self.path)?) != content(stamp) => {
                let message = "it changed while it was being read. Run again once it is complete";
                Err(Error::input(Reason::Changed, message).in_file(&self.path))
            }
            _ => Ok(()),
        }
    }
}

/// A plain JSONL file above `unit_bytes` is cut into equal ranges; other files are grouped up to that size.
pub fn plan_units(paths: &[Location], unit_bytes: u64) -> Result<Vec<Vec<Part>>> {
    let mut units: Vec<Vec<Part>> = Vec::new();
    let mut room = None;
    let mut newest = 0;
    let inspect = |path: &Location| {
        let stamp = Stamp::read(path)?;
        let whole = Part { stamp: Some(stamp), ..Part::named(path.clone()) };
        let is_cut = stamp.size > unit_bytes && is_plain_lines(&whole)?;
        Ok((stamp, is_cut))
    };
    let inspected: Result<_> = parallel::try_map(paths.iter(), paths.first().map_or(1, Location::concurrency), inspect);
    for (path, (stamp, is_cut)) in paths.iter().zip(inspected?) {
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

/// File times advance in ticks, so an edit in the tick of the last one would leave the stamp as it is.
fn outwait_clock_tick(ctime_ns: i64) {
    const TICK: Duration = Duration::from_millis(11);
    if let Ok(age) = SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_nanos(ctime_ns as u64)) {
        std::thread::sleep(TICK.saturating_sub(age));
    }
}
