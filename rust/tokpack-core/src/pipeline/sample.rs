//! Reads some of the texts that a store was made from, to check its tokenizer against another.

use std::path::PathBuf;
use std::sync::Arc;

use crate::Result;
use crate::input::{Block, Budget, FileReader, ReadOptions, Reader, Record, json};
use crate::store::{Manifest, Receipt, first_lines};

/// The sample is spread over at most this many units.
const MAX_UNITS: usize = 16;
const MAX_RECORD_BYTES: usize = 16 << 20;

/// A record's file, line and text.
pub type SourceText = (PathBuf, u64, String);

/// Up to about `count` texts, from the starts of evenly spaced units. None for a store of chats or from a stream.
pub fn source_texts(manifest: &Manifest, count: usize) -> Result<Vec<SourceText>> {
    let (Some(field), Some("text")) = (manifest.recipe.get("field").as_str(), manifest.recipe.get("shape").as_str())
    else {
        return Ok(Vec::new());
    };
    let units = manifest.units.iter().zip(first_lines(manifest));
    let units: Vec<_> = units.filter(|(unit, _)| unit.parts.iter().all(|part| part.stamp.is_some())).collect();
    let chosen = units.iter().step_by(units.len().div_ceil(MAX_UNITS).max(1));
    let share = count.div_ceil(chosen.len().max(1));
    Ok(chosen.map(|(unit, starts)| head_of(unit, starts, field, share)).collect::<Result<Vec<_>>>()?.concat())
}

/// `starts` has each part's path and first line. Records without a text are passed over, as they are in no document.
fn head_of(unit: &Receipt, starts: &[(PathBuf, u64)], field: &str, count: usize) -> Result<Vec<SourceText>> {
    let mut parts = unit.parts.clone();
    parts.iter_mut().try_for_each(|part| part.stamp_here())?;
    let options = ReadOptions::new(vec![field.into()], MAX_RECORD_BYTES, true, u64::MAX);
    let mut reader = FileReader::new(parts, Arc::new(options));
    let budget = Budget::new(usize::MAX);
    let lease = budget.lease();
    let (mut block, mut buffer, mut texts) = (Block::default(), json::Text::default(), Vec::new());
    let mut lines_read = vec![0; starts.len()];
    while texts.len() < count && reader.next(&mut block, &lease)? {
        block.load(&lease)?;
        let (path, first_line) = &starts[block.part];
        for record in block.records() {
            let text = str::from_utf8(record.bytes()).ok().and_then(|content| match record {
                Record::Text(_) => Some(content),
                _ => json::read_text(content, field, usize::MAX, &mut buffer).ok().map(|()| buffer.as_str()),
            });
            texts.extend(text.map(|text| (path.clone(), first_line + lines_read[block.part], text.into())));
            lines_read[block.part] += 1;
        }
        block.clear();
    }
    texts.truncate(count);
    Ok(texts)
}
