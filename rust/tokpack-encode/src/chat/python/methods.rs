//! The methods of Python's strings and lists.

use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{State, Value};

use super::{Result, invalid, is_space};

pub(super) fn strip(text: &str, method: &str, characters: Option<&str>) -> Value {
    let goes = |character| characters.map_or(is_space(character), |characters| characters.contains(character));
    match method {
        "lstrip" => text.trim_start_matches(goes).into(),
        "rstrip" => text.trim_end_matches(goes).into(),
        _ => text.trim_matches(goes).into(),
    }
}

/// Calls a method of Python's strings or lists for a template, where minijinja lacks it or differs from Python.
pub(super) fn call(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value> {
    let one = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from).to_vec()));
    Ok(match (value.as_str(), name) {
        (Some(text), "strip" | "lstrip" | "rstrip") => strip(text, name, from_args::<(Option<&str>,)>(arguments)?.0),
        (Some(text), "split") if arguments.is_empty() => text.split(is_space).filter(|word| !word.is_empty()).collect(),
        (Some(text), "removeprefix") => text.strip_prefix(one()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(one()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let separator = one()?;
            triple(text.split_once(separator).map_or([text, "", ""], |(before, after)| [before, separator, after]))
        }
        (Some(text), "rpartition") => {
            let separator = one()?;
            triple(text.rsplit_once(separator).map_or(["", "", text], |(before, after)| [before, separator, after]))
        }
        (Some(text), "rsplit") => {
            let (separator, max): (&str, Option<i64>) = from_args(arguments)?;
            let parts: Vec<_> = text.rsplitn((max.unwrap_or(-1) as usize).saturating_add(1), separator).collect();
            parts.into_iter().rev().collect()
        }
        (Some(text), "index" | "rindex") => {
            let (part, start): (&str, Option<usize>) = from_args(arguments)?;
            let from = text.char_indices().nth(start.unwrap_or(0)).map_or(text.len(), |(at, _)| at);
            let found = if name == "index" { text[from..].find(part) } else { text[from..].rfind(part) };
            text[..from + found.ok_or_else(|| invalid("substring not found"))?].chars().count().into()
        }
        (Some(text), "center" | "ljust" | "rjust") => {
            let (width, fill): (usize, Option<char>) = from_args(arguments)?;
            padded(state, text, name, width, fill.unwrap_or(' '))?.into()
        }
        (Some(text), "zfill") => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            let width = from_args::<(usize,)>(arguments)?.0.saturating_sub(sign.len());
            format!("{sign}{}", padded(state, digits, "rjust", width, '0')?).into()
        }
        (Some(text), "splitlines") if arguments.is_empty() => lines(text).collect(),
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted, start): (&Value, Option<usize>) = from_args(arguments)?;
            let mut candidates = value.try_iter()?.enumerate().skip(start.unwrap_or(0));
            candidates.find(|(_, item)| item == wanted).ok_or_else(|| invalid("the item is not in the list"))?.0.into()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    })
}

/// `str.center`, `str.ljust` or `str.rjust`.
pub(super) fn padded(state: &State, text: &str, method: &str, width: usize, fill: char) -> Result<String> {
    state.consume_fuel(width as u64 / 8)?;
    let missing = width.saturating_sub(text.chars().count());
    let left = match method {
        "ljust" => 0,
        "rjust" => missing,
        // Python puts an odd one on the left only if the width is odd too.
        _ => missing / 2 + usize::from(missing % 2 == 1 && width % 2 == 1),
    };
    let filling = |count| fill.to_string().repeat(count);
    Ok(format!("{}{text}{}", filling(left), filling(missing - left)))
}

/// `str.splitlines`.
pub(super) fn lines(mut text: &str) -> impl Iterator<Item = &str> {
    let ends_a_line =
        |character| matches!(character, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let (line, rest) = text.split_at(text.find(ends_a_line).unwrap_or(text.len()));
        text = rest.strip_prefix("\r\n").or(rest.strip_prefix(ends_a_line)).unwrap_or(rest);
        Some(line)
    })
}
