//! The user's own files and lines, where the input was made from them by a filter or a function.

use serde::{Deserialize, Serialize};
use tokpack_io::{Location, Result, parallel};

use super::manifest::{FileKind, SideFile};
use super::origins::Run;
use super::{Folder, Manifest, first_lines};

/// Where each line of an input came from.
pub struct Sources {
    files: Vec<Location>,
    /// Their `document` is a line of the input, from 0.
    runs: Vec<Run>,
}

/// A unit's share of the [`Sources`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourcesReceipt {
    pub files: Vec<Location>,
    #[serde(flatten)]
    pub file: SideFile,
}

impl Sources {
    /// `runs` has three numbers for each run of consecutive lines, all from 0: the first line of the input, the file,
    /// and the line there.
    pub fn new(files: Vec<Location>, runs: &[[u64; 3]]) -> Self {
        Self { files, runs: bytemuck::cast_slice(runs).into() }
    }

    /// Whether a store of this input has these sources already.
    pub(super) fn are_those_of(&self, manifest: &Manifest) -> bool {
        self.of_units(manifest).zip(&manifest.units).all(|(share, unit)| share.receipt() == unit.sources)
    }

    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.runs)
    }

    fn receipt(&self) -> Option<SourcesReceipt> {
        (!self.runs.is_empty()).then(|| SourcesReceipt { files: self.files.clone(), file: SideFile::of(self.bytes()) })
    }

    /// Each unit's share.
    fn of_units(&self, manifest: &Manifest) -> impl Iterator<Item = Self> {
        manifest.units.iter().zip(first_lines(manifest)).map(|(unit, parts)| {
            let first = parts.first().map_or(0, |(_, line)| line - 1) + unit.shard.map_or(0, |place| place.first_line);
            self.of_lines(first, unit.input.items())
        })
    }

    /// Those of some lines of the input, with only the files that they name.
    fn of_lines(&self, first: u64, count: u64) -> Self {
        let start = self.runs.partition_point(|run| run.document <= first).saturating_sub(1);
        let end = self.runs.partition_point(|run| run.document < first + count).max(start);
        let mut named: Vec<u64> = self.runs[start..end].iter().map(|run| run.part).collect();
        named.sort_unstable();
        named.dedup();
        let renumbered = |run: &Run| Run { part: named.partition_point(|&part| part < run.part) as u64, ..*run };
        Self {
            runs: self.runs[start..end].iter().map(renumbered).collect(),
            files: named.iter().filter_map(|&part| self.files.get(part as usize).cloned()).collect(),
        }
    }
}

/// Gives each unit of a job with one input its sources, in place of any that it had in an earlier job.
pub fn assign_sources(manifest: &mut Manifest, sources: Option<&Sources>, folder: &Folder) -> Result<()> {
    let Some(sources) = sources else {
        manifest.units.iter_mut().for_each(|unit| unit.sources = None);
        return Ok(());
    };
    let shares: Vec<_> = sources.of_units(manifest).collect();
    parallel::try_map(manifest.units.iter_mut().zip(shares), folder.root().concurrency(), |(unit, share)| {
        unit.sources = share.receipt();
        let publish = |_| folder.publish_bytes(&unit.path(folder.root(), FileKind::Sources), share.bytes());
        unit.sources.as_ref().map_or(Ok(()), publish)
    })
    .map(drop)
}
