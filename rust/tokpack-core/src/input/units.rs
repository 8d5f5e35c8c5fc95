//! Cuts the input files into units of work.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::file::{is_plain_lines, unreadable};
use crate::{Error, Result, files, parallel, remote};

/// A whole file, or the lines that start in a byte range of a plain one, or a stretch of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    #[serde(with = "lossless_path")]
    pub path: PathBuf,
    pub start: u64,
    pub end: u64,
    /// Streams have none.
    pub stamp: Option<Stamp>,
}

/// While this stays the same, a file is taken to be unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    mtime_ns: i64,
    ctime_ns: i64,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        let nanoseconds = |seconds: i64, rest: i64| seconds.wrapping_mul(1_000_000_000).wrapping_add(rest);
        Self {
            size: metadata.len(),
            mtime_ns: nanoseconds(metadata.mtime(), metadata.mtime_nsec()),
            ctime_ns: nanoseconds(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// For a remote object, what stands for its ETag.
    pub fn version(self) -> i64 {
        self.ctime_ns
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        if remote::is_url(path) {
            let object = remote::stat_input(path).map_err(|error| unreadable(path, error))?;
            return Ok(Self { size: object.size, mtime_ns: 0, ctime_ns: object.version });
        }
        let metadata = path.metadata().map_err(|error| Error::input(path, format!("{error}. Check the path")))?;
        Ok(Self::of(&metadata))
    }
}

impl Part {
    /// A part that only names where documents came from.
    pub fn named(path: PathBuf) -> Self {
        Self { path, start: 0, end: 0, stamp: None }
    }

    pub fn is_whole(&self) -> bool {
        self.start == 0 && self.stamp.is_none_or(|stamp| stamp.size == self.end)
    }

    /// Takes the file's times as this machine sees them. A change of size is left for `check_unchanged` to refuse.
    pub fn stamp_here(&mut self) -> Result<()> {
        if let Some(planned) = self.stamp.as_mut().filter(|_| !remote::is_url(&self.path)) {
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
        match self.stamp.filter(|_| !remote::is_url(&self.path)) {
            Some(stamp) if content(Stamp::read(&self.path)?) != content(stamp) => {
                Err(Error::input(&self.path, "it changed while it was being read. Run again once it is complete"))
            }
            _ => Ok(()),
        }
    }
}

/// A plain JSONL file above `unit_bytes` is cut into equal ranges; other files are grouped up to that size.
pub fn plan_units(paths: &[PathBuf], unit_bytes: u64) -> Result<Vec<Vec<Part>>> {
    let mut units: Vec<Vec<Part>> = Vec::new();
    let mut room = None;
    let mut newest = 0;
    let inspect = |path: &PathBuf| {
        let stamp = Stamp::read(path)?;
        Ok((
            stamp,
            stamp.size > unit_bytes && is_plain_lines(&Part { stamp: Some(stamp), ..Part::named(path.clone()) })?,
        ))
    };
    let inspected: Result<_> =
        parallel::try_map(paths.iter(), paths.first().map_or(1, |first| files::concurrency(first)), inspect);
    for (path, (stamp, is_cut)) in paths.iter().zip(inspected?) {
        newest = if remote::is_url(path) { newest } else { newest.max(stamp.ctime_ns) };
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

/// A path as a JSON string or, if it is not UTF-8, as a list of bytes.
mod lossless_path {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};

    use super::*;

    pub fn serialize<S: serde::Serializer>(path: &Path, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match path.to_str() {
            Some(text) => text.serialize(serializer),
            None => path.as_os_str().as_bytes().serialize(serializer),
        }
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<PathBuf, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Text(String),
            Bytes(Vec<u8>),
        }
        Ok(match Written::deserialize(deserializer)? {
            Written::Text(text) => text.into(),
            Written::Bytes(bytes) => OsString::from_vec(bytes).into(),
        })
    }
}
