//! What templates inherit from Python and from Jinja, where minijinja lacks it or differs. This file has how values print.

mod filters;
mod float;
mod json;
mod methods;

use std::fmt::{self, Write};

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use unicode_general_category::{GeneralCategory, get_general_category};

use self::float::float_of;
pub(super) use self::float::with_python_floats;
pub(super) use self::json::{Layout, dumps};
use super::values::pairs;

type Result<T> = std::result::Result<T, Error>;

/// A template can build a value that holds itself, or that doubles at every level.
const MAX_DEPTH: usize = 256;
const MAX_BYTES: usize = 1 << 29;

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&text_of(value)?)?));
    environment.add_filter("string", |value: &Value| text_of(value).map(Value::from));
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| {
        text_of(value).map(|text| methods::strip(&text, "strip", characters))
    });
    environment.add_filter("tojson", json::tojson);
    filters::install(environment);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::Seq | ValueKind::Map | ValueKind::String)
    });
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool) || float_of(value).is_some()
    });
    environment.add_test("float", |value: &Value| float_of(value).is_some());
}

pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Python's `str`.
pub(super) fn text_of(value: &Value) -> Result<std::borrow::Cow<'_, str>> {
    let mut out = String::new();
    match value.as_str() {
        Some(text) => return Ok(text.into()),
        None if value.is_undefined() => {}
        None => write_repr(&mut out, value, 0)?,
    }
    Ok(out.into())
}

fn check_size(out: &str, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH || out.len() > MAX_BYTES {
        Err(invalid("a value is too deep or too large to write"))
    } else {
        Ok(())
    }
}

/// Writes `value` as Python's `repr` would.
fn write_repr(out: &mut String, value: &Value, depth: usize) -> Result<()> {
    check_size(out, depth)?;
    let separator = |index| if index == 0 { "" } else { ", " };
    match (value.kind(), value.as_str(), float_of(value)) {
        (_, Some(text), _) => write_quoted(out, text)?,
        (_, _, Some(float)) => write_float(out, float, ["nan", "inf"])?,
        (ValueKind::Map, ..) => {
            out.push('{');
            for (index, (key, item)) in pairs(value).enumerate() {
                *out += separator(index);
                write_repr(out, &key, depth + 1)?;
                *out += ": ";
                write_repr(out, &item, depth + 1)?;
            }
            out.push('}');
        }
        (ValueKind::Seq | ValueKind::Iterable, ..) => {
            out.push(if value.is_tuple() { '(' } else { '[' });
            for (index, item) in value.try_iter()?.enumerate() {
                *out += separator(index);
                write_repr(out, &item, depth + 1)?;
            }
            *out += match (value.is_tuple(), value.len()) {
                (false, _) => "]",
                (true, Some(1)) => ",)",
                (true, _) => ")",
            };
        }
        (ValueKind::Undefined, ..) => *out += "Undefined",
        _ => write!(out, "{value}")?,
    }
    Ok(())
}

fn write_quoted(out: &mut String, text: &str) -> fmt::Result {
    use GeneralCategory::*;
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for character in text.chars() {
        let is_printable = !matches!(
            get_general_category(character),
            Control | Format | PrivateUse | Unassigned | LineSeparator | ParagraphSeparator | SpaceSeparator
        );
        match (character, character as u32) {
            ('\\' | '\n' | '\r' | '\t', _) => out.extend(character.escape_default()),
            _ if character == quote => out.extend(['\\', quote]),
            _ if is_printable || character == ' ' => out.push(character),
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..0x1_0000) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    out.write_char(quote)
}

/// Rust's debug form switches to an exponent where Python does, but writes it without sign and padding.
fn write_float(out: &mut String, float: f64, [nan, infinity]: [&str; 2]) -> fmt::Result {
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
        None => out.write_str(&text.replace("inf", infinity).replace("NaN", nan)),
    }
}
