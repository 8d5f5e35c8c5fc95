//! A tokenizer with the options for records: all that decides which documents an input gives.

use std::sync::Arc;

use serde::Deserialize;
use tokpack_encode::Tokenizer;

use super::{OnError, RecordEncoder, RecordOptions, Shape};
use crate::input::{Block, Budget, FileReader, Part, Reader, Stream, place_of};
use crate::store::{Recipe, TokenizerFiles, Vocabulary};
use crate::{Error, Result};

pub struct Encoding {
    pub tokenizer: Arc<Tokenizer>,
    pub tokenizer_files: TokenizerFiles,
    pub settings: Settings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub records: RecordOptions,
    pub vocabulary: Vocabulary,
    /// The local time, and the time that the caller wants templates to see instead, in seconds since 1970.
    pub now: i64,
    pub date: Option<i64>,
}

const MOST_MISSES: u32 = 1000;

/// Looks through blocks for the first record that shows a shape.
#[derive(Default)]
struct Search {
    part: usize,
    lines: u64,
    misses: u32,
    /// An error has its part and line.
    found: Option<std::result::Result<Shape, (usize, u64, String)>>,
}

impl Search {
    /// Returns whether to go on.
    fn look(&mut self, block: &Block, options: &RecordOptions) -> bool {
        (self.lines, self.part) = (if block.part == self.part { self.lines } else { 0 }, block.part);
        for record in block.records() {
            self.lines += 1;
            let found = if record.is_blank() { continue } else { Shape::of(record, options) };
            // When skipping, a later record may show the shape. If none does soon, the first one's fault is the error.
            self.misses += u32::from(matches!(found, Some(Err(_))));
            match found {
                Some(Ok(shape)) => self.found = Some(Ok(shape)),
                Some(Err(cause)) if self.found.is_none() => self.found = Some(Err((self.part, self.lines, cause))),
                _ => {}
            }
            if options.on_error == OnError::Raise || self.misses == MOST_MISSES || matches!(self.found, Some(Ok(_))) {
                return false;
            }
        }
        true
    }
}

impl Encoding {
    pub fn date(&self) -> i64 {
        self.settings.date.unwrap_or(self.settings.now)
    }

    pub fn recipe(&self, shape: &Shape) -> Recipe {
        self.settings.recipe(shape)
    }

    pub fn encoder(&self, shape: Shape, date: i64, threads: usize) -> Result<RecordEncoder> {
        RecordEncoder::new(self, shape, date, threads)
    }

    pub fn shape_of_files(&self, parts: Vec<Part>) -> Result<Shape> {
        let (options, budget) = (&self.settings.records, Budget::new(usize::MAX));
        let mut reader = FileReader::new(parts.clone(), options.reading(&Shape::candidates(options), 1 << 14));
        let (mut search, mut block, lease) = (Search::default(), Block::default(), budget.lease());
        // Damage is left for whoever encodes the records to report, with its line.
        while reader.next(&mut block, &lease).unwrap_or(false)
            && block.load(&lease).is_ok()
            && search.look(&block, options)
        {
            block.clear();
        }
        self.decide(search, |part, line| place_of(&parts[part], line))
    }

    pub(super) fn shape_of_stream(&self, stream: &mut Stream, budget: &Budget) -> Result<Shape> {
        let mut search = Search::default();
        stream.begin_unit(64 << 20);
        stream.look_ahead(budget, |block| search.look(block, &self.settings.records));
        self.decide(search, |_, line| Ok(format!("{}, {} {line}", stream.name.display(), stream.record_noun)))
    }

    fn decide(&self, search: Search, place: impl Fn(usize, u64) -> Result<String>) -> Result<Shape> {
        let shape = match search.found {
            Some(Err((part, line, cause))) => return Err(Error::Input(format!("{}: {cause}", place(part, line)?))),
            Some(Ok(shape)) => shape,
            None => return Ok(Shape::assumed(&self.settings.records)),
        };
        self.settings.records.check(&shape, self.settings.vocabulary.eos_id).map(|()| shape)
    }
}
