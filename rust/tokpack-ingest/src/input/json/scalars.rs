//! Takes the fields that `keep` names from a JSON object.

use foldhash::HashMap;
use tokpack_encode::chat::values::type_with_no_json_form;
use tokpack_store::{Scalar, Values};

use super::{Result, Scanner, Text, kind_of};
use crate::input::RecordError;

/// Dotted paths, indexed so that a key is found in one step however many they are.
#[derive(Default)]
pub struct Paths {
    names: Vec<String>,
    top: Level,
}

/// What the keys of one object stand for. A key may itself have dots, and then goes down several parts at once.
#[derive(Default)]
struct Level(HashMap<Box<str>, Member>);

#[derive(Default)]
struct Member {
    column: Option<usize>,
    inner: Level,
}

impl Level {
    fn find(&self, key: &str) -> Option<&Member> {
        let mut parts = key.split('.');
        let first = self.0.get(parts.next()?)?;
        parts.try_fold(first, |member, part| member.inner.0.get(part))
    }
}

impl Paths {
    pub fn new(names: &[String]) -> Self {
        let mut root = Member::default();
        for (column, name) in names.iter().enumerate() {
            let member = name.split('.').fold(&mut root, |outer, part| outer.inner.0.entry(part.into()).or_default());
            member.column.get_or_insert(column);
        }
        Self { names: names.into(), top: root.inner }
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }
}

/// Sets `row` to the values at the `paths`, with null for each that is missing. Of two equal keys the last counts.
pub fn read_scalars(record: &str, paths: &Paths, max_depth: usize, text: &mut Text, row: &mut Values) -> Result<()> {
    row.clear();
    paths.names.iter().for_each(|_| row.push(Scalar::Null));
    let mut scanner = Scanner::new(record, max_depth);
    // A chat may be a bare list.
    if scanner.peek() != b'{' {
        return Ok(());
    }
    scanner.scalars(&paths.names, &paths.top, 1, text, row)
}

impl Scanner<'_> {
    /// Reads an object whose keys are those of `level`.
    fn scalars(
        &mut self,
        names: &[String],
        level: &Level,
        depth: usize,
        text: &mut Text,
        row: &mut Values,
    ) -> Result<()> {
        self.object(depth, |scanner, key| match level.find(key) {
            Some(&Member { column: Some(column), .. }) => {
                scanner.scalar(&names[column], depth, text).map(|value| row.set(column, value))
            }
            Some(Member { inner, .. }) if scanner.peek() == b'{' => scanner.scalars(names, inner, depth + 1, text, row),
            _ => scanner.skip_value(depth),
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
