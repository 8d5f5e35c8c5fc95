//! Python's `json.dumps`, which is transformers' `tojson`.

use std::fmt::Write;

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::filters::bind;
use super::{Result, check_size, float_of, invalid, write_float};
use crate::chat::values::pairs;

/// The arguments of `json.dumps`.
#[derive(Default)]
pub(in crate::chat) struct Layout {
    ensure_ascii: bool,
    indent: Option<String>,
    separators: Option<(String, String)>,
    sort_keys: bool,
}

pub(super) fn tojson(state: &State, value: &Value, rest: Rest<ValueOrKwargs>) -> Result<String> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(rest, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let separator = |pair: &Value, at| pair.get_item_by_index(at).map(|separator| separator.to_string());
    let layout = Layout {
        ensure_ascii: ensure_ascii.is_some_and(|flag| flag.is_true()),
        indent: indent.map(|indent| indent.as_usize().map_or(indent.to_string(), |width| " ".repeat(width.min(1024)))),
        separators: separators.map(|pair| Ok::<_, Error>((separator(&pair, 0)?, separator(&pair, 1)?))).transpose()?,
        sort_keys: sort_keys.is_some_and(|flag| flag.is_true()),
    };
    let json = dumps(value, &layout)?;
    state.consume_fuel(json.len() as u64 / 8)?;
    Ok(json)
}

pub(in crate::chat) fn dumps(value: &Value, layout: &Layout) -> Result<String> {
    let mut out = String::new();
    layout.write(&mut out, value, 0)?;
    Ok(out)
}

impl Layout {
    /// Writes `value` as Python's `json.dumps` would.
    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<()> {
        check_size(out, depth)?;
        let (brackets, mut entries): (_, Vec<(Option<Value>, Value)>) =
            match (value.kind(), value.as_str(), float_of(value)) {
                (_, Some(text), _) => return self.write_string(out, text),
                (_, _, Some(float)) => return Ok(write_float(out, float, ["NaN", "Infinity"])?),
                (ValueKind::None, ..) => return Ok(out.write_str("null")?),
                (ValueKind::Bool, ..) => return Ok(write!(out, "{}", value.is_true())?),
                (ValueKind::Number, ..) => return Ok(write!(out, "{value}")?),
                (ValueKind::Map, ..) => (['{', '}'], pairs(value).map(|(key, item)| (Some(key), item)).collect()),
                (ValueKind::Seq | ValueKind::Iterable, ..) => {
                    (['[', ']'], value.try_iter()?.map(|item| (None, item)).collect())
                }
                (kind, ..) => return Err(invalid(format!("a value of the type {kind} has no form in JSON"))),
            };
        if self.sort_keys {
            entries.sort_by(|a, b| a.0.cmp(&b.0));
        }
        let usual = (if self.indent.is_some() { "," } else { ", " }, ": ");
        let (comma, colon) = self.separators.as_ref().map_or(usual, |(comma, colon)| (comma, colon));
        let new_line = |out: &mut String, depth| {
            if let Some(indent) = &self.indent {
                out.extend(["\n", &indent.repeat(depth)]);
            }
        };
        out.push(brackets[0]);
        for (index, (key, item)) in entries.iter().enumerate() {
            *out += if index == 0 { "" } else { comma };
            new_line(out, depth + 1);
            if let Some(key) = key {
                match key.as_str() {
                    Some(key) => self.write_string(out, key)?,
                    None => self.write_string(out, &dumps(key, self)?)?,
                }
                *out += colon;
            }
            self.write(out, item, depth + 1)?;
        }
        if !entries.is_empty() {
            new_line(out, depth);
        }
        out.push(brackets[1]);
        Ok(())
    }

    fn write_string(&self, out: &mut String, text: &str) -> Result<()> {
        let quoted = serde_json::to_string(text).map_err(|error| invalid(error.to_string()))?;
        if !self.ensure_ascii {
            return Ok(out.write_str(&quoted)?);
        }
        for unit in quoted.encode_utf16() {
            if unit < 0x7F { out.push(unit as u8 as char) } else { write!(out, "\\u{unit:04x}")? }
        }
        Ok(())
    }
}
