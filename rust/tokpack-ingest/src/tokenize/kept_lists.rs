//! Makes token columns of the fields that `keep` names, where a record of ids has a list with a value for each id.

use tokpack_store::{TokenColumn, ValueType, interleave};

use super::keep::LOOK_AHEAD_BYTES;
use super::{RecordOptions, Shape};
use crate::input::{Preview, Record, RecordError, json};

/// Finds the kept fields that are lists. One holds integers or booleans only if it has nothing else in the first records.
pub(super) fn infer_token_columns(preview: &mut Preview, options: &RecordOptions, shape: &Shape) -> Vec<TokenColumn> {
    if !matches!(shape, Shape::Tokens { .. }) || options.keep.is_empty() {
        return Vec::new();
    }
    let mut columns: Vec<Option<TokenColumn>> = vec![None; options.keep.len()];
    let places: foldhash::HashMap<&String, usize> = options.keep.iter().zip(0..).collect();
    let mut is_settled = vec![false; options.keep.len()];
    let mut bytes_read = 0;
    preview.scan(options.reading(std::slice::from_ref(shape), 1 << 16), |_, record| {
        bytes_read += record.bytes().len() + 1;
        let (Record::Line(bytes) | Record::Json(bytes)) = record else { return bytes_read < LOOK_AHEAD_BYTES };
        let members = str::from_utf8(bytes).ok().and_then(|text| json::members(text, options.max_depth).ok());
        for (name, value) in members.into_iter().flatten().filter(|(_, value)| *value != "null") {
            let Some(kept) = places.get(&name).copied() else { continue };
            if !value.starts_with('[') {
                is_settled[kept] |= columns[kept].is_none();
            } else if let Some(dtype) = type_of(value).filter(|_| !is_settled[kept]) {
                let column = columns[kept].get_or_insert_with(|| TokenColumn { name, dtype, shape: shape_of(value) });
                if column.dtype == ValueType::Bool || dtype == ValueType::Float32 {
                    column.dtype = dtype;
                }
                is_settled[kept] = column.dtype == ValueType::Float32;
            }
        }
        bytes_read < LOOK_AHEAD_BYTES && is_settled.contains(&false)
    });
    columns.into_iter().flatten().collect()
}

fn numbers(list: &str) -> impl Iterator<Item = &str> {
    list.split(['[', ']', ',']).map(str::trim_ascii).filter(|item| !item.is_empty())
}

/// The narrowest type that holds a list's numbers. None if it has none.
fn type_of(list: &str) -> Option<ValueType> {
    let is_a_boolean = |item: &str| matches!(item, "true" | "false");
    numbers(list).next()?;
    Some(match () {
        () if numbers(list).all(is_a_boolean) => ValueType::Bool,
        () if numbers(list).all(|item| is_a_boolean(item) || item.parse::<i64>().is_ok()) => ValueType::Int32,
        () => ValueType::Float32,
    })
}

/// The shape of a list's first entry.
fn shape_of(list: &str) -> Vec<u32> {
    let mut entry = serde_json::Deserializer::from_str(&list[1..].replace("NaN", "0").replace("Infinity", "0"))
        .into_iter::<serde_json::Value>()
        .next()
        .and_then(Result::ok);
    let mut shape = Vec::new();
    while let Some(serde_json::Value::Array(inner)) = entry {
        shape.push(inner.len().max(1) as u32);
        entry = inner.into_iter().next();
    }
    shape
}

/// Sets `records` to the values of a record with that many ids, as a store has them.
pub(super) fn read(
    record: &str,
    columns: &[TokenColumn],
    ids: usize,
    max_depth: usize,
    records: &mut Vec<u8>,
) -> Result<(), RecordError> {
    let members = json::members(record, max_depth)?;
    let values_of = |column: &TokenColumn| {
        let given = members.iter().rfind(|(name, _)| *name == column.name).map_or("null", |(_, value)| value);
        let shape = [&[ids as u32][..], &column.shape].concat();
        let mut values = Vec::with_capacity(given.len());
        let refusal = |fault| RecordError::BadColumn(format!("the kept field {:?} {fault}", column.name));
        parse(&mut &*given, &shape, column.dtype, &mut values).map(|()| values).map_err(|fault| match fault {
            Fault::Shape if column.shape.is_empty() => refusal(format!("is not a list of {ids} numbers, one for each id")),
            Fault::Shape => refusal(format!("is not a list of the shape {shape:?}, with an entry for each id")),
            Fault::Number(number) if column.dtype == ValueType::Float32 => refusal(format!("has {number}, which is no number")),
            Fault::Number(number) => refusal(format!(
                "has {number}, and its first records have only booleans or 32-bit integers. To keep floats, write 0.0 for 0"
            )),
        })
    };
    interleave(columns, &columns.iter().map(values_of).collect::<Result<Vec<_>, _>>()?, records);
    Ok(())
}

enum Fault {
    Shape,
    Number(String),
}

/// Takes nested lists of that shape off the start of `json`, and appends their numbers to `values`.
fn parse(json: &mut &str, shape: &[u32], dtype: ValueType, values: &mut Vec<u8>) -> Result<(), Fault> {
    let expect = |json: &mut &str, mark: char| {
        *json = json.trim_ascii_start().strip_prefix(mark).ok_or(Fault::Shape)?;
        Ok(())
    };
    let Some((&count, inner)) = shape.split_first() else {
        let (number, rest) = json.split_at(json.find([',', ']', '[']).unwrap_or(0));
        *json = rest;
        return push_number(number.trim_ascii(), dtype, values);
    };
    expect(json, '[')?;
    for entry in 0..count {
        if entry > 0 {
            expect(json, ',')?;
        }
        parse(json, inner, dtype, values)?;
    }
    expect(json, ']')
}

fn push_number(text: &str, dtype: ValueType, values: &mut Vec<u8>) -> Result<(), Fault> {
    let number = match text {
        "" => return Err(Fault::Shape),
        "true" | "false" => Some(f64::from(text == "true")),
        // An inference server gives the first token of a prompt no log-probability.
        "null" => Some(f64::NAN),
        _ => text.parse().ok(),
    };
    match (dtype, number) {
        (ValueType::Float32, Some(number)) => values.extend((number as f32).to_le_bytes()),
        (ValueType::Int32, Some(number)) if f64::from(number as i32) == number => {
            values.extend((number as i32).to_le_bytes())
        }
        (ValueType::Bool, Some(number @ (0.0 | 1.0))) => values.push(number as u8),
        _ => return Err(Fault::Number(text.chars().take(40).collect())),
    }
    Ok(())
}
