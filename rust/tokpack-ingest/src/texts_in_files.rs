//! Reads the texts to look for from data files: each line of a text file, and each field and message of a record.

use std::sync::Arc;

use tokpack_encode::chat::Value;
use tokpack_encode::chat::values::{entry, items, pairs};
use tokpack_io::{Location, Result, cancel};
use tokpack_store::compare::Needles;

use crate::input::chat::Row;
use crate::input::{
    Block, Budget, FileReader, Part, ReadOptions, Reader, Record, RecordError, SampleBy, json, position_of,
};

const MAX_RECORD_BYTES: usize = 500_000_000;
const MAX_DEPTH: usize = 1000;

/// Adds the texts in `fields` of every record, or in all its fields if none is named.
/// Returns those of `fields` that some record has.
pub fn add_files(needles: &mut Needles, paths: &[Location], fields: &[String]) -> Result<Vec<String>> {
    let wanted = if fields.is_empty() { &["text".into()] } else { fields };
    let mut options = ReadOptions::new(wanted.into(), MAX_RECORD_BYTES, false, u64::MAX);
    options.takes_all_columns = fields.is_empty();
    options.files.own_names = fields.into();
    let mut is_found = vec![false; wanted.len()];
    for path in paths {
        let file = Part::whole(path)?;
        let is_named =
            |extensions: &[&str]| path.name().to_lowercase().split('.').skip(1).any(|own| extensions.contains(&own));
        let is_text_file = is_named(&["txt"]);
        // With no field to go by, the row that is taken for a table's header may be its first question.
        let mut needs_header = fields.is_empty() && is_named(&["csv", "tsv", "xlsx", "xlsm"]);
        options.files.sample_by = is_text_file.then_some(SampleBy::Document);
        let mut reader = FileReader::new(vec![file.clone()], Arc::new(options.clone()));
        let mut block = Block::default();
        let budget = Budget::new(usize::MAX);
        let mut line = 0;
        while reader.load_next(&mut block, &budget)? {
            cancel::check()?;
            for record in block.records() {
                line += 1;
                let texts = match texts_of(record, fields, &mut is_found) {
                    Ok(texts) => texts,
                    Err(fault) => {
                        return Err(fault.unskippable_error(record, &wanted[0]).at_record(position_of(
                            &file,
                            line,
                            &options.files,
                        )?));
                    }
                };
                if !record.is_blank() && std::mem::take(&mut needs_header) {
                    add_header(needles, record)?;
                }
                let (used, left_out) = (needles.count(), needles.left_out);
                for text in texts {
                    if is_text_file { add_lines(needles, &text)? } else { needles.add(&text)? }
                }
                // Beside its question, a record's ids and one-word answers are nothing to tell of.
                if !is_text_file && fields.is_empty() && needles.count() > used {
                    needles.left_out = left_out;
                }
            }
        }
    }
    Ok(fields.iter().zip(is_found).filter(|(_, is_found)| *is_found).map(|(name, _)| name.clone()).collect())
}

/// Adds the names of a record's fields. Those that are too short to be questions are not counted as left out.
fn add_header(needles: &mut Needles, record: Record) -> Result<()> {
    let left_out = needles.left_out;
    let names = json::field_names(&String::from_utf8_lossy(record.bytes())).unwrap_or_default();
    names.iter().try_for_each(|name| needles.add(name))?;
    needles.left_out = left_out;
    Ok(())
}

/// A line may be a question of its own, or a part of a paragraph. So the whole text counts too, if any line does.
fn add_lines(needles: &mut Needles, text: &str) -> Result<()> {
    let before = needles.count();
    let lines: Vec<&str> = text.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).collect();
    lines.iter().try_for_each(|line| needles.add(line))?;
    if lines.len() > 1 && needles.count() > before { needles.add(text) } else { Ok(()) }
}

/// Marks each of the `fields` that the record has in `is_found`.
fn texts_of(record: Record, fields: &[String], is_found: &mut [bool]) -> std::result::Result<Vec<String>, RecordError> {
    if record.is_blank() || matches!(record, Record::Null) {
        return Ok(Vec::new());
    }
    let content = str::from_utf8(record.bytes()).map_err(|_| RecordError::InvalidUtf8)?;
    let mut texts = Vec::new();
    if let Record::BadRow(_) = record {
        return Err(RecordError::BadRow(content.into()));
    } else if let Record::Text(_) = record {
        is_found[0] = true;
        collect(&content.into(), &mut texts);
    } else if json::is_list(content) {
        collect(&json::read_list(content, MAX_DEPTH, &mut json::Text::default())?, &mut texts);
    } else {
        let members = json::read_values(content, MAX_DEPTH, |_| true, &mut json::Text::default())?;
        if fields.is_empty() {
            collect(&members, &mut texts);
            return Ok(texts);
        }
        let row = Row::as_it_is(members, content.len());
        let values: Vec<_> = fields.iter().map(|field| row.get(field)).collect();
        let has_a_null =
            || json::field_names(content).is_ok_and(|names| names.iter().any(|name| fields.contains(name)));
        if values.iter().all(Option::is_none) && !has_a_null() {
            return Err(RecordError::MissingField);
        }
        for (value, is_found) in values.iter().zip(is_found) {
            *is_found |= value.is_some();
            value.iter().for_each(|value| collect(value, &mut texts));
        }
    }
    Ok(texts)
}

/// Gathers the strings within a value. A system message is left out, since unrelated chats often share theirs.
fn collect(value: &Value, texts: &mut Vec<String>) {
    const ROLE_KEYS: [&str; 2] = ["role", "from"];
    const SHARED_KEYS: [&str; 9] =
        ["role", "from", "type", "name", "id", "tool_call_id", "system", "system_prompt", "license"];
    let is_for_the_system =
        |key| entry(value, key).is_some_and(|role| matches!(role.as_str(), Some("system" | "developer")));
    if let Some(text) = value.as_str() {
        // Tables hold messages as JSON in strings.
        match json::is_list_of_objects(text).then(|| json::read_value(text)) {
            Some(Ok(messages)) => collect(&messages, texts),
            _ => texts.extend((!text.trim().is_empty()).then(|| text.into())),
        }
    } else if !ROLE_KEYS.into_iter().any(is_for_the_system) {
        let members = pairs(value).filter(|(key, _)| !key.as_str().is_some_and(|key| SHARED_KEYS.contains(&key)));
        items(value).chain(members.map(|(_, member)| member)).for_each(|inner| collect(&inner, texts));
    }
}
