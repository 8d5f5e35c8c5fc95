//! Takes one field from a JSON object, and checks the syntax of all the rest without building it.
//!
//! It accepts what Python's `json` does, which is more than the standard and than the fast
//! libraries allow: `NaN`, `Infinity`, numbers of any size and lone surrogates.

mod integers;
mod scalars;
mod simple_escapes;
mod string;
#[cfg(test)]
mod tests;
mod value;

pub use self::integers::{leading_integers, write_integers};
pub use self::scalars::{Paths, read_scalars};
pub use self::string::Text;
pub use self::value::{read_list, read_value, read_values};
use super::RecordError;
use super::ambiguity::competes_with_text;

/// Where the syntax breaks, in bytes from the start of the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed {
    pub at: usize,
    pub expected: &'static str,
}

impl From<Malformed> for RecordError {
    fn from(malformed: Malformed) -> Self {
        Self::InvalidJson(malformed)
    }
}

type Result<T> = std::result::Result<T, RecordError>;

/// Puts the string at the dotted `path` in `text`. Of two equal keys the last counts.
pub fn read_text(record: &str, path: &str, max_depth: usize, text: &mut Text) -> Result<()> {
    read_text_among(record, path, &[], max_depth, text).map(drop)
}

/// Like [`read_text`]. Returns one of the keys in `rivals`, if the record has a value for it that competes with the text.
pub fn read_text_among(
    record: &str,
    path: &str,
    rivals: &[&'static str],
    max_depth: usize,
    text: &mut Text,
) -> Result<Option<&'static str>> {
    let mut scanner = Scanner::new(record, max_depth);
    let mut rival = None;
    let mut note_rival = |key: &str, value: &str| {
        let is_rival = |name: &&str| name.eq_ignore_ascii_case(key.trim_ascii()) && competes_with_text(name, value);
        rival = rival.or_else(|| rivals.iter().copied().find(is_rival));
    };
    let found = scanner.find(path, 1, text, &mut note_rival)?;
    scanner.end()?;
    found.map(|()| rival)
}

/// The keys of the record, each with its value as JSON.
pub fn members(record: &str, max_depth: usize) -> Result<Vec<(String, &str)>> {
    let mut scanner = Scanner::new(record, max_depth);
    let mut members = Vec::new();
    scanner.object(1, |scanner, key| {
        let start = scanner.at;
        scanner.skip_value(1)?;
        members.push((key.into(), &record[start..scanner.at]));
        Ok(())
    })?;
    scanner.end()?;
    Ok(members)
}

/// The keys of the object that `start` begins with, each with the byte at which its value begins, for as far as they
/// can be read. Also returns whether anything follows the object.
pub fn first_members(start: &str) -> (Vec<(String, usize)>, bool) {
    let mut scanner = Scanner::new(start, usize::MAX);
    let mut members = Vec::new();
    let whole = scanner.object(1, |scanner, key| {
        members.push((key.into(), scanner.at));
        scanner.skip_value(1)
    });
    (members, whole.is_ok() && scanner.end().is_err())
}

/// Whether `start` begins with an object that has a known key, or with a list of such, or with two objects.
pub fn begins_with_a_record(start: &str, is_known: impl Fn(&str) -> bool) -> bool {
    let (members, _) = first_members(start.strip_prefix('[').unwrap_or(start));
    let are_lines = start.lines().take(2).filter(|line| line.starts_with("{\"") && is_one_value(line)).count() == 2;
    are_lines || members.iter().any(|(key, _)| is_known(key))
}

/// Whether the record begins as a list does.
pub fn is_list(record: &str) -> bool {
    Scanner::new(record, 0).peek() == b'['
}

pub fn is_list_of_objects(record: &str) -> bool {
    let mut scanner = Scanner::new(record, 0);
    scanner.eat(b'[') && scanner.peek() == b'{'
}

pub fn is_one_value(json: &str) -> bool {
    let mut scanner = Scanner::new(json, usize::MAX);
    scanner.skip_value(0).and_then(|()| scanner.end()).is_ok()
}

pub fn field_names(record: &str) -> Result<Vec<String>> {
    Ok(members(record, usize::MAX)?.into_iter().map(|(name, _)| name).collect())
}

struct Scanner<'a> {
    record: &'a str,
    at: usize,
    max_depth: usize,
}

impl<'a> Scanner<'a> {
    fn new(record: &'a str, max_depth: usize) -> Self {
        // Joining files leaves a byte order mark at the start of any line.
        Self { record, at: record.len() - record.strip_prefix('\u{feff}').unwrap_or(record).len(), max_depth }
    }

    /// The outer error is about the syntax, the inner one about the field. `passed_over` sees each other member.
    fn find(
        &mut self,
        path: &str,
        depth: usize,
        text: &mut Text,
        passed_over: &mut dyn FnMut(&str, &str),
    ) -> Result<Result<()>> {
        let mut found = Err(RecordError::MissingField);
        self.object(depth, |scanner, key| {
            let first = scanner.peek();
            match path.strip_prefix(key).map(|rest| (rest, rest.strip_prefix('.'))) {
                Some(("", _)) if first == b'"' => {
                    scanner.at = text.read(scanner.record, scanner.at + 1)?;
                    found = Ok(());
                    return Ok(());
                }
                Some((_, Some(rest))) if first == b'{' => {
                    found = scanner.find(rest, depth + 1, text, &mut |_, _| {})?;
                    return Ok(());
                }
                Some(("", _) | (_, Some(_))) if first == b'n' => found = Err(RecordError::Null),
                Some(("", _)) => found = Err(RecordError::NotText(kind_of(first))),
                _ => {}
            }
            let start = scanner.at;
            scanner.skip_value(depth)?;
            passed_over(key, &scanner.record[start..scanner.at]);
            Ok(())
        })?;
        Ok(found)
    }

    /// Calls `member` at the start of each value, which it must pass over.
    #[inline]
    fn object(&mut self, depth: usize, mut member: impl FnMut(&mut Self, &str) -> Result<()>) -> Result<()> {
        self.expect(b'{', "an object")?;
        self.check_depth(depth)?;
        if self.eat(b'}') {
            return Ok(());
        }
        let mut escaped_key = Text::default();
        loop {
            let key = self.key(&mut escaped_key)?;
            self.peek();
            member(self, key)?;
            if !self.eat(b',') {
                return self.expect(b'}', "a comma or `}`");
            }
        }
    }

    /// Reads a key and its colon.
    #[inline]
    fn key<'k>(&mut self, escaped: &'k mut Text) -> Result<&'k str>
    where
        'a: 'k,
    {
        self.expect(b'"', "a key in double quotes")?;
        let start = self.at;
        self.skip_while(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
        let key = if self.byte() == b'"' {
            self.at += 1;
            &self.record[start..self.at - 1]
        } else {
            self.at = escaped.read(self.record, start)?;
            escaped.as_str()
        };
        self.expect(b':', "a colon")?;
        Ok(key)
    }

    /// Passes over a value inside `depth` containers. It keeps its own stack, so any depth is safe.
    fn skip_value(&mut self, depth: usize) -> Result<()> {
        let mut closers = Vec::new();
        loop {
            let mut value_follows = match self.peek() {
                opener @ (b'{' | b'[') => {
                    self.check_depth(depth + closers.len() + 1)?;
                    self.at += 1;
                    let closer = if opener == b'{' { b'}' } else { b']' };
                    let is_empty = self.eat(closer);
                    if !is_empty {
                        closers.push(closer);
                    }
                    if !is_empty && opener == b'[' {
                        self.at += leading_integers(&self.record.as_bytes()[self.at..], drop);
                    }
                    !is_empty
                }
                b'"' => {
                    self.at = string::skip(self.record, self.at + 1)?;
                    false
                }
                _ => self.skip_scalar().map(|()| false)?,
            };
            while !value_follows {
                let Some(&closer) = closers.last() else { return Ok(()) };
                value_follows = self.eat(b',');
                if !value_follows {
                    self.expect(closer, "a comma or a closing bracket")?;
                    closers.pop();
                }
            }
            if closers.last() == Some(&b'}') {
                self.key(&mut Text::default())?;
            }
        }
    }

    fn skip_scalar(&mut self) -> Result<()> {
        if !self.byte().is_ascii_digit() {
            let rest = &self.record.as_bytes()[self.at..];
            let words = ["null", "true", "false", "NaN", "Infinity", "-Infinity"];
            if let Some(word) = words.iter().find(|word| rest.starts_with(word.as_bytes())) {
                self.at += word.len();
                return Ok(());
            }
        }
        self.skip_one_of(b"-");
        if !self.skip_one_of(b"0") {
            self.skip_digits("a value")?;
        }
        if self.skip_one_of(b".") {
            self.skip_digits("a digit")?;
        }
        if self.skip_one_of(b"eE") {
            self.skip_one_of(b"+-");
            self.skip_digits("a digit")?;
        }
        Ok(())
    }

    fn skip_digits(&mut self, expected: &'static str) -> Result<()> {
        if self.skip_while(|byte| byte.is_ascii_digit()) { Ok(()) } else { Err(self.malformed(expected)) }
    }

    fn end(&mut self) -> Result<()> {
        self.peek();
        if self.at == self.record.len() { Ok(()) } else { Err(self.malformed("the end of the record")) }
    }

    fn check_depth(&self, depth: usize) -> Result<()> {
        if depth <= self.max_depth { Ok(()) } else { Err(RecordError::TooDeep { limit: self.max_depth }) }
    }

    #[inline]
    fn expect(&mut self, byte: u8, expected: &'static str) -> Result<()> {
        if self.eat(byte) { Ok(()) } else { Err(self.malformed(expected)) }
    }

    #[inline]
    fn eat(&mut self, byte: u8) -> bool {
        self.peek();
        self.skip_one_of(&[byte])
    }

    /// The next byte that is not white space.
    #[inline]
    fn peek(&mut self) -> u8 {
        self.skip_while(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n'));
        self.byte()
    }

    #[inline]
    fn skip_one_of(&mut self, bytes: &[u8]) -> bool {
        if !bytes.contains(&self.byte()) {
            return false;
        }
        self.at += 1;
        true
    }

    #[inline]
    fn skip_while(&mut self, wanted: impl Fn(u8) -> bool) -> bool {
        let start = self.at;
        while wanted(self.byte()) {
            self.at += 1;
        }
        self.at > start
    }

    /// Zero past the end, which nothing accepts.
    #[inline]
    fn byte(&self) -> u8 {
        self.record.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    #[cold]
    fn malformed(&self, expected: &'static str) -> RecordError {
        Malformed { at: self.at, expected }.into()
    }
}

/// How [`RecordError::NotText`] names a list.
pub const A_LIST: &str = "a list";

fn kind_of(first_byte: u8) -> &'static str {
    match first_byte {
        b'{' => "an object",
        b'[' => A_LIST,
        b't' | b'f' => "a boolean",
        _ => "a number",
    }
}
