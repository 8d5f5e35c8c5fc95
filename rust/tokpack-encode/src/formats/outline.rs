//! Finds a `tokenizer.json`'s `vocab` and `merges` without parsing them, and cuts them into stretches for threads.
//!
//! It only follows quotes and brackets, 64 bytes at a time. A JSON parser then checks every byte: the stretches and
//! the rest of the file.

use crate::kernel::vectors::{Backend, Vectors, Work, escapers};

/// Small enough to stay in the processor's cache with all that is made of it.
const CHUNK_BYTES: usize = 32 << 10;

/// A JSON list or object.
pub(crate) struct Section<'a> {
    text: &'a str,
    /// The positions of its brackets and, between those, of some of the commas that part its items.
    cuts: Vec<usize>,
}

impl Section<'_> {
    pub fn chunk_count(&self) -> usize {
        self.cuts.len() - 1
    }

    /// Writes one stretch as a list or object of its own.
    pub fn write_chunk(&self, index: usize, json: &mut String) {
        let items = &self.text[self.cuts[index] + 1..self.cuts[index + 1]];
        json.clear();
        json.push_str(&self.text[..1]);
        // A comma with no item on one side must stay an error.
        json.push_str(if self.chunk_count() > 1 && items.trim_ascii().is_empty() { "," } else { items });
        json.push_str(&self.text[self.text.len() - 1..]);
    }
}

#[derive(Default)]
pub(super) struct Outline<'a> {
    pub vocab: Option<Section<'a>>,
    pub merges: Option<Section<'a>>,
    /// The file with `null` in place of those.
    pub rest: String,
}

impl<'a> Outline<'a> {
    pub fn of(json: &'a str) -> Self {
        let mut walk = Walk { json, depth: 0, is_in_model: false, open: None, copied: 0, outline: Self::default() };
        Backend::best().run(&mut walk);
        walk.outline.rest.push_str(&json[walk.copied..]);
        walk.outline
    }
}

/// The file's own object is at depth 1, and the model at 2.
const SECTION_DEPTH: isize = 3;

struct Walk<'a> {
    json: &'a str,
    depth: isize,
    is_in_model: bool,
    /// The cuts so far of the section that has begun, as positions in the file.
    open: Option<Vec<usize>>,
    /// How much of the file is accounted for in the outline.
    copied: usize,
    outline: Outline<'a>,
}

impl Work for &mut Walk<'_> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        let (blocks, tail) = self.json.as_bytes().as_chunks::<64>();
        let mut last_block = [b' '; 64];
        last_block[..tail.len()].copy_from_slice(tail);
        let mut first_is_escaped = 0;
        let mut starts_in_string = false;
        for (block, start) in blocks.iter().chain([&last_block]).zip((0..).step_by(64)) {
            let escapers = escapers(vectors.within(block, b'\\', b'\\') & !first_is_escaped);
            let quotes = vectors.within(block, b'"', b'"') & !(escapers << 1 | first_is_escaped);
            let in_string = odd_so_far(quotes) ^ if starts_in_string { u64::MAX } else { 0 };
            first_is_escaped = escapers >> 63;
            starts_in_string = in_string >> 63 != 0;

            let openers = (vectors.within(block, b'[', b'[') | vectors.within(block, b'{', b'{')) & !in_string;
            let closers = (vectors.within(block, b']', b']') | vectors.within(block, b'}', b'}')) & !in_string;
            let wants_cut = self.open.as_ref().is_some_and(|cuts| start > cuts[cuts.len() - 1] + CHUNK_BYTES);
            let commas = if wants_cut { vectors.within(block, b',', b',') & !in_string } else { 0 };
            let mut marks = openers | closers | commas;
            while marks != 0 {
                let offset = marks.trailing_zeros() as usize;
                marks &= marks - 1;
                let before = self.depth;
                self.depth += (openers >> offset & 1) as isize - (closers >> offset & 1) as isize;
                if before.max(self.depth) <= SECTION_DEPTH {
                    self.visit(start + offset);
                }
            }
        }
    }
}

impl Walk<'_> {
    /// Takes a bracket or comma that is not within a section's items. `depth` is that after it.
    fn visit(&mut self, at: usize) {
        let json = self.json;
        match (json.as_bytes()[at], self.depth) {
            (b'[' | b'{', 2) => self.is_in_model = is_value_of("model", &json[..at]),
            (b'[' | b'{', SECTION_DEPTH) if self.is_in_model => {
                let is_wanted = is_value_of("vocab", &json[..at]) || is_value_of("merges", &json[..at]);
                self.open = is_wanted.then(|| vec![at]);
            }
            (b',', SECTION_DEPTH) => {
                if let Some(cuts) = self.open.as_mut().filter(|cuts| at > cuts[cuts.len() - 1] + CHUNK_BYTES) {
                    cuts.push(at);
                }
            }
            (b']' | b'}', 2) => {
                if let Some(cuts) = self.open.take() {
                    self.cut_out(cuts, at);
                }
            }
            _ => {}
        }
    }

    fn cut_out(&mut self, cuts: Vec<usize>, last: usize) {
        let first = cuts[0];
        let cuts = cuts.into_iter().chain([last]).map(|cut| cut - first).collect();
        let Outline { vocab, merges, rest } = &mut self.outline;
        let section = if is_value_of("vocab", &self.json[..first]) { vocab } else { merges };
        *section = Some(Section { text: &self.json[first..=last], cuts });
        rest.push_str(&self.json[self.copied..first]);
        rest.push_str("null");
        self.copied = last + 1;
    }
}

/// Whether the JSON that comes before a value ends with this key.
fn is_value_of(key: &str, before: &str) -> bool {
    let before_key = || {
        let with_key = before.trim_ascii_end().strip_suffix(':')?.trim_ascii_end();
        with_key.strip_suffix('"')?.strip_suffix(key)?.strip_suffix('"')
    };
    before_key().is_some_and(|text| text.trim_ascii_end().ends_with([',', '{']))
}

/// Bit `i` is set if an odd number of the bits up to `i` are.
#[inline(always)]
fn odd_so_far(bits: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(bits, |odd, distance| odd ^ odd << distance)
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;

    /// Parses a file by way of its outline.
    fn parse(file: &str) -> Option<Value> {
        let Outline { vocab, merges, rest } = Outline::of(file);
        let mut value: Value = serde_json::from_str(&rest).ok()?;
        for (key, section) in [("vocab", vocab), ("merges", merges)] {
            let Some(section) = section else { continue };
            let mut chunk = String::new();
            for index in 0..section.chunk_count() {
                section.write_chunk(index, &mut chunk);
                match (&mut value["model"][key], serde_json::from_str(&chunk).ok()?) {
                    (Value::Array(items), Value::Array(more)) => items.extend(more),
                    (Value::Object(members), Value::Object(more)) => members.extend(more),
                    (whole, first) => *whole = first,
                }
            }
        }
        Some(value)
    }

    #[test]
    fn its_parts_parse_exactly_where_the_whole_does() {
        let mut random = fastrand::Rng::with_seed(7);
        let marks = ["\"", "\\", "\\\\", "{", "}", "[", "]", ",", ":", " ", "", "é", "\"vocab\":"];
        for round in 0..200 {
            let mut token =
                || -> String { (0..random.usize(..9)).map(|_| marks[random.usize(..marks.len())]).collect() };
            let size = if round % 10 == 0 { 4000 } else { 5 };
            let vocab: Map<String, Value> = (0..size).map(|id| (token(), id.into())).collect();
            let merges: Vec<_> = (0..size).map(|_| [token(), token()]).collect();
            let decoy = json!({"vocab": {"a": 1}});
            let model = json!({"x,\"vocab": [1], "vocab": vocab, "inner": decoy, "merges": merges});
            let whole = json!({"normalizer": decoy, "model": model, "x,\"model": decoy});
            let file = if round % 3 == 0 { format!("{whole:#}") } else { whole.to_string() };

            let outline = Outline::of(&file);
            assert!(outline.vocab.is_some() && outline.rest.len() < 400);
            assert_eq!(outline.merges.unwrap().chunk_count() > 1, size > 5);
            assert_eq!(parse(&file), Some(whole));
            for _ in 0..10 {
                let mut damaged = file.clone();
                let at = file.floor_char_boundary(random.usize(..file.len()));
                damaged.replace_range(
                    at..file.ceil_char_boundary(at + random.usize(..2)),
                    marks[random.usize(..marks.len())],
                );
                assert_eq!(parse(&damaged), serde_json::from_str(&damaged).ok());
            }
        }
    }

    #[test]
    fn a_last_comma_is_an_error_where_a_stretch_ends_at_it() {
        let file = format!(r#"{{"model": {{"merges": ["{}", ]}}}}"#, "a".repeat(2 * CHUNK_BYTES));
        assert_eq!(Outline::of(&file).merges.unwrap().chunk_count(), 2);
        assert_eq!(parse(&file), None);
    }
}
