//! A tokenizer with the options for records: all that decides which documents an input gives.

use std::sync::Arc;

use serde::Deserialize;
use tokpack_encode::Tokenizer;

use super::{OnError, RecordEncoder, RecordOptions, Shape};
use crate::error::RecordPosition;
use crate::input::{Block, Budget, Part, Stream, look_ahead_in, position_of};
use crate::store::{TokenizerFiles, Vocabulary};
use crate::{Error, Result};

#[derive(Clone)]
pub struct Encoding {
    /// None only with the shape `tokens`.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub tokenizer_files: TokenizerFiles,
    pub settings: Settings,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub records: RecordOptions,
    pub vocabulary: Vocabulary,
    /// The local time, and the time that the caller wants templates to see instead, in seconds since 1970.
    pub now: i64,
    pub date: Option<i64>,
}

const MAX_MISSES: u32 = 1000;

/// Looks through blocks for the first record that shows a shape.
#[derive(Default)]
struct Search {
    part: usize,
    lines: u64,
    misses: u32,
    /// An error has its part and line.
    found: Option<std::result::Result<Shape, (usize, u64, Error)>>,
}

impl Search {
    /// Returns whether to go on.
    fn look(&mut self, block: &Block, options: &RecordOptions) -> bool {
        if block.part != self.part {
            self.part = block.part;
            self.lines = 0;
        }
        for record in block.records() {
            self.lines += 1;
            if record.is_blank() {
                continue;
            }
            let found = Shape::of(record, options);
            // When skipping, a later record may show the shape. If none does soon, the first one's fault is the error.
            self.misses += u32::from(matches!(found, Some(Err(_))));
            match found {
                Some(Ok(shape)) => self.found = Some(Ok(shape)),
                Some(Err(error)) if self.found.is_none() => self.found = Some(Err((self.part, self.lines, error))),
                _ => {}
            }
            if options.on_error == OnError::Raise || self.misses == MAX_MISSES || matches!(self.found, Some(Ok(_))) {
                return false;
            }
        }
        true
    }
}

impl Encoding {
    /// One more than the highest id that a document may have.
    pub fn vocab_size(&self) -> u32 {
        self.tokenizer.as_ref().map_or(1 << 31, |tokenizer| tokenizer.vocab_size())
    }

    pub fn date(&self) -> i64 {
        self.settings.date.unwrap_or(self.settings.now)
    }

    pub fn encoder(&self, shape: Shape, date: i64, threads: usize) -> Result<RecordEncoder> {
        RecordEncoder::new(self, shape, date, threads)
    }

    pub fn shape_of_files(&self, parts: Vec<Part>) -> Result<Shape> {
        let options = &self.settings.records;
        let mut search = Search::default();
        let reading = options.reading(&Shape::candidates(options), 1 << 14);
        look_ahead_in(parts.clone(), reading, |block| search.look(block, options));
        self.decide(search, |part, line| position_of(&parts[part], line))
    }

    pub(super) fn shape_of_stream(&self, stream: &mut Stream, budget: &Budget) -> Result<Shape> {
        let mut search = Search::default();
        stream.begin_unit(64 << 20);
        stream.look_ahead(budget, |block| search.look(block, &self.settings.records));
        self.decide(search, |_, line| Ok(stream.position_of(line)))
    }

    fn decide(&self, search: Search, position: impl Fn(usize, u64) -> Result<RecordPosition>) -> Result<Shape> {
        let shape = match search.found {
            Some(Err((part, line, error))) => return Err(error.at_record(position(part, line)?)),
            Some(Ok(shape)) => shape,
            None => return Ok(Shape::assumed(&self.settings.records)),
        };
        self.settings.records.check(&shape, self.settings.vocabulary.eos_id).map(|()| shape)
    }
}
