//! Takes the fields that `keep` names from a JSON object.

use tokpack_encode::chat::values::type_with_no_json_form;
use tokpack_store::{Scalar, Values};

use super::{Result, Scanner, Text, kind_of};
use crate::input::RecordError;

/// Sets `row` to the values at the dotted `paths`, with null for each that is missing. Of two equal keys the last counts.
pub fn read_scalars(record: &str, paths: &[String], max_depth: usize, text: &mut Text, row: &mut Values) -> Result<()> {
    row.clear();
    paths.iter().for_each(|_| row.push(Scalar::Null));
    let mut scanner = Scanner::new(record, max_depth);
    // A chat may be a bare list.
    if scanner.peek() != b'{' {
        return Ok(());
    }
    scanner.scalars(paths, "", 1, text, row)
}

impl Scanner<'_> {
    /// Reads the object whose keys come after `outer` in a path.
    fn scalars(
        &mut self,
        paths: &[String],
        outer: &str,
        depth: usize,
        text: &mut Text,
        row: &mut Values,
    ) -> Result<()> {
        self.object(depth, |scanner, key| {
            let mut inner = None;
            for (column, path) in paths.iter().enumerate() {
                match path.strip_prefix(outer).and_then(|rest| rest.strip_prefix(key)) {
                    Some("") => return scanner.scalar(path, depth, text).map(|value| row.set(column, value)),
                    Some(rest) if rest.starts_with('.') => inner = Some(&path[..=path.len() - rest.len()]),
                    _ => {}
                }
            }
            match inner {
                Some(inner) if scanner.peek() == b'{' => scanner.scalars(paths, inner, depth + 1, text, row),
                _ => scanner.skip_value(depth),
            }
        })
    }

    fn scalar<'t>(&mut self, path: &str, depth: usize, text: &'t mut Text) -> Result<Scalar<'t>> {
        let refuse = |what: &str| RecordError::BadColumn(format!("the kept field {path:?} holds {what}"));
        let start = self.at;
        if self.byte() == b'"' {
            self.at = text.read(self.record, start + 1)?;
            let is_too_long = text.as_str().len() > Values::LONGEST_TEXT;
            return if is_too_long { Err(refuse("a string of over 256 MiB")) } else { Ok(Scalar::Text(text.as_str())) };
        }
        self.skip_value(depth)?;
        match &self.record[start..self.at] {
            "null" => Ok(Scalar::Null),
            word @ ("true" | "false") => Ok(Scalar::Boolean(word == "true")),
            nested if nested.starts_with(['{', '[']) => {
                let foreign = type_with_no_json_form(nested).map(|name| format!("a value of the type {name}"));
                let what = foreign.unwrap_or_else(|| kind_of(nested.as_bytes()[0]).into());
                Err(refuse(&format!("{what}, and not a string, a number or a boolean")))
            }
            integer if integer.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') => {
                let too_large = |_| refuse("an integer beyond 64 signed bits, which must be a string to be kept");
                integer.parse().map(Scalar::Integer).map_err(too_large)
            }
            float => Ok(Scalar::Float(float.parse().unwrap_or(f64::NAN))),
        }
    }
}
