//! A template's own text, in which a call's name or id and any number may vary.

use super::python::is_space;
use super::samples::LABEL;

/// A neighbour's outer white space lies next to the template's text, unless it is trimmed, and may have been quoted.
const QUOTED_SPACES: [&str; 3] = ["\\n", "\\r", "\\t"];

enum Part {
    Literal(String),
    Label,
    Number,
}

pub(super) struct Pattern(Vec<Part>);

impl Pattern {
    /// From what the template wrote for a sample.
    pub fn new(text: &str) -> Self {
        let mut parts = Vec::new();
        for (index, between) in text.split(LABEL).enumerate() {
            parts.extend((index > 0).then_some(Part::Label));
            for run in between.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
                let literal = || Part::Literal(String::from_utf8_lossy(run).into());
                parts.push(if run[0].is_ascii_digit() { Part::Number } else { literal() });
            }
        }
        Self(parts)
    }

    pub fn strip_from_start<'t>(&self, text: &'t str, labels: &[String]) -> Option<&'t str> {
        strip_start(&self.0, text, labels)
    }

    pub fn strip_from_end<'t>(&self, text: &'t str, labels: &[String]) -> Option<&'t str> {
        strip_end(&self.0, text, labels)
    }
}

fn strip_start<'t>(parts: &[Part], text: &'t str, labels: &[String]) -> Option<&'t str> {
    let Some((first, later)) = parts.split_first() else { return Some(text) };
    let go_on = |rest| strip_start(later, rest, labels);
    match first {
        Part::Literal(literal) => go_on(text.strip_prefix(literal.as_str())?),
        Part::Label => labels.iter().find_map(|label| go_on(text.strip_prefix(label.as_str())?)),
        Part::Number => go_on(text.trim_start_matches(|character: char| character.is_ascii_digit())),
    }
}

fn strip_end<'t>(parts: &[Part], text: &'t str, labels: &[String]) -> Option<&'t str> {
    let Some((last, earlier)) = parts.split_last() else { return Some(text) };
    let go_on = |rest| strip_end(earlier, rest, labels);
    match last {
        Part::Literal(literal) => go_on(text.strip_suffix(literal.as_str())?),
        Part::Label => labels.iter().find_map(|label| go_on(text.strip_suffix(label.as_str())?)),
        Part::Number => go_on(text.trim_end_matches(|character: char| character.is_ascii_digit())),
    }
}

pub(super) fn trim_start(text: &str) -> &str {
    let mut text = text.trim_start_matches(is_space);
    while let Some(rest) = QUOTED_SPACES.iter().find_map(|space| text.strip_prefix(space)) {
        text = rest.trim_start_matches(is_space);
    }
    text
}

pub(super) fn trim_end(text: &str) -> &str {
    let mut text = text.trim_end_matches(is_space);
    while let Some(rest) = QUOTED_SPACES.iter().find_map(|space| text.strip_suffix(space)) {
        text = rest.trim_end_matches(is_space);
    }
    text
}
