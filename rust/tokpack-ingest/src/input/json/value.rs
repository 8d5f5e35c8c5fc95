//! Builds the values that chat templates work on.

use tokpack_encode::chat::Value;
use tokpack_encode::chat::values::map_of;

use super::{Result, Scanner, Text};
use crate::input::RecordError;

/// Values are built, printed and dropped by recursion, so `max_depth` cannot lift this limit.
const MAX_DEPTH: usize = 200;

/// The record's members whose keys are `wanted`. `text.replaced_surrogates` then counts for all of them.
pub fn read_values(record: &str, max_depth: usize, wanted: impl Fn(&str) -> bool, text: &mut Text) -> Result<Value> {
    let mut scanner = Scanner::new(record, max_depth);
    let mut members = Vec::new();
    let mut replaced = 0;
    scanner.object(1, |scanner, key| {
        if wanted(key) {
            members.push((key.into(), scanner.value(1, text, &mut replaced)?))
        } else {
            scanner.skip_value(1)?
        }
        Ok(())
    })?;
    scanner.end()?;
    text.replaced_surrogates = replaced;
    Ok(map_of(members))
}

/// A record that is a list. `text.replaced_surrogates` then counts for all of it.
pub fn read_list(record: &str, max_depth: usize, text: &mut Text) -> Result<Value> {
    let mut scanner = Scanner::new(record, max_depth);
    let mut replaced = 0;
    let list = scanner.value(0, text, &mut replaced)?;
    text.replaced_surrogates = replaced;
    scanner.end().map(|()| list)
}

pub fn read_value(json: &str) -> Result<Value> {
    let mut scanner = Scanner::new(json, MAX_DEPTH);
    let value = scanner.value(0, &mut Text::default(), &mut 0)?;
    scanner.end().map(|()| value)
}

impl Scanner<'_> {
    fn value(&mut self, depth: usize, text: &mut Text, replaced: &mut u64) -> Result<Value> {
        if depth > MAX_DEPTH {
            return Err(RecordError::BadChat(format!("the chat is nested over {MAX_DEPTH} deep")));
        }
        Ok(match self.peek() {
            b'"' => {
                self.at = text.read(self.record, self.at + 1)?;
                *replaced += text.replaced_surrogates;
                text.as_str().into()
            }
            b'{' => {
                let mut members = Vec::new();
                self.object(depth + 1, |scanner, key| {
                    members.push((key.into(), scanner.value(depth + 1, text, replaced)?));
                    Ok(())
                })?;
                map_of(members)
            }
            b'[' => {
                self.check_depth(depth + 1)?;
                self.at += 1;
                let mut items = Vec::new();
                while !self.eat(b']') {
                    if !items.is_empty() {
                        self.expect(b',', "a comma or a closing bracket")?;
                    }
                    items.push(self.value(depth + 1, text, replaced)?);
                }
                items.into()
            }
            _ => {
                let start = self.at;
                self.skip_scalar()?;
                match &self.record[start..self.at] {
                    "null" => ().into(),
                    word @ ("true" | "false") => (word == "true").into(),
                    number => match (number.parse::<i64>(), number.parse::<i128>()) {
                        (Ok(integer), _) => integer.into(),
                        (_, Ok(integer)) => integer.into(),
                        _ => number.parse().unwrap_or(f64::NAN).into(),
                    },
                }
            }
        })
    }
}
