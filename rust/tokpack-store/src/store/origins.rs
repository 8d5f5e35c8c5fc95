//! Where documents came from, as runs of documents on consecutive lines.

use bytemuck::{Pod, Zeroable};
use tokpack_io::{Location, Result};

use super::blob::Blob;

/// Document `document + n` came from line `line + n` of a part of its unit, counted from 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Run {
    pub document: u64,
    pub part: u64,
    pub line: u64,
}

#[derive(Default)]
pub(super) struct Runs(pub Vec<Run>);

impl Runs {
    #[inline]
    pub fn push(&mut self, run: Run) {
        let continues = |last: &Run| last.part == run.part && last.line + (run.document - last.document) == run.line;
        if !self.0.last().is_some_and(continues) {
            self.0.push(run);
        }
    }
}

#[derive(Default)]
pub enum Origins {
    #[default]
    Unknown,
    /// Another tool's file, whose documents are numbered in place of lines.
    File(Location),
    /// `parts` has each part's path and the number of its first line.
    Runs { runs: Blob, parts: Vec<(Location, u64)> },
}

impl Origins {
    /// Takes the lines of an input for its documents, and says which lines of `files` they were made from.
    pub(super) fn of_sources(runs: Blob, files: &[Location]) -> Self {
        Self::Runs { runs, parts: files.iter().map(|file| (file.clone(), 1)).collect() }
    }

    /// For sources: where a line of the input came from. Without any, that is the line itself.
    pub fn behind<'a>(&'a self, (path, line): (&'a Location, u64)) -> Result<(&'a Location, u64)> {
        Ok(self.of(line.saturating_sub(1))?.unwrap_or((path, line)))
    }

    /// Returns the input file and the line that a document of this shard came from.
    pub fn of(&self, document: u64) -> Result<Option<(&Location, u64)>> {
        let (runs, parts) = match self {
            Self::Unknown => return Ok(None),
            Self::File(path) => return Ok(Some((path, document + 1))),
            Self::Runs { runs, parts } => (runs, parts),
        };
        const RUN_BYTES: usize = size_of::<Run>();
        let mut low = 0;
        let mut high = runs.size() / RUN_BYTES as u64;
        let mut found = None;
        while low < high {
            let middle = low.midpoint(high);
            let run: Run = bytemuck::cast(runs.array::<RUN_BYTES>(middle * RUN_BYTES as u64)?);
            if run.document <= document {
                low = middle + 1;
                found = Some(run);
            } else {
                high = middle;
            }
        }
        Ok(found.and_then(|run| {
            let (path, first_line) = parts.get(run.part as usize)?;
            Some((path, first_line.saturating_add(run.line).saturating_add(document - run.document)))
        }))
    }
}
