//! Every back end against the patterns themselves, run by a backtracking regex engine.

use tokenizers_legacy::utils::SysRegex;

use super::*;
use crate::definition::GPT2_PATTERN;
use crate::kernel::{LLAMA3_PATTERN, QWEN_PATTERN};

const FRAGMENTS: [&str; 40] = [
    " ", " ", "  ", "\n", "\n", "\r\n", "\t", "\u{b}", "\u{a0}", "\u{3000}", "\u{85}", "a", "Zebra", "é", "ſ", "中文",
    "𝒜", "1", "1234", "٣", "²", "𝟘", "'", "'s", "'T", "'re", "'LL", "'v", ".", "->", "。", "€", "😀", "\u{301}", "\0",
    "\u{1c}", "e", "l", "_", "@[`{",
];

struct Oracle {
    pattern: Pattern,
    regex: SysRegex,
}

impl Oracle {
    fn all() -> [Self; 4] {
        [
            (Pattern::Gpt2, GPT2_PATTERN),
            (Pattern::Gpt2Digits, GPT2_PATTERN),
            (Pattern::Llama3, LLAMA3_PATTERN),
            (Pattern::Qwen, QWEN_PATTERN),
        ]
        .map(|(pattern, regex)| Self { pattern, regex: SysRegex::new(regex).unwrap() })
    }

    fn pieces<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let mut cuts = vec![0, text.len()];
        if self.pattern == Pattern::Gpt2Digits {
            cuts.splice(1..1, text.match_indices(char::is_numeric).flat_map(|(at, digit)| [at, at + digit.len()]));
        }
        let stretches = cuts.windows(2).map(|cut| &text[cut[0]..cut[1]]);
        stretches.flat_map(|text| self.regex.find_iter(text).map(|(start, end)| &text[start..end])).collect()
    }

    fn check(&self, text: &str, slice_bytes: usize) {
        let expected = self.pieces(text);
        for backend in [Backend::Portable, Backend::default()] {
            let mut splitter = Splitter { backend, ..Default::default() };
            let mut pieces = Vec::new();
            for slice in slices(text, slice_bytes) {
                let (_, bounds) = splitter.split(slice, self.pattern);
                pieces.extend(bounds.windows(2).map(|piece| &slice[piece[0] as usize..piece[1] as usize]));
            }
            assert_eq!(pieces, expected, "{:?} on {backend:?}", self.pattern);
        }
    }
}

#[test]
fn random_text_splits_like_the_regex() {
    let mut random = fastrand::Rng::with_seed(1);
    let oracles = Oracle::all();
    for _ in 0..20_000 {
        // A small alphabet each time makes long runs and rare neighbours likely.
        let alphabet: Vec<_> = (0..random.usize(1..8)).map(|_| FRAGMENTS[random.usize(..FRAGMENTS.len())]).collect();
        let text: String = (0..random.usize(..150)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
        let slice_bytes = if random.bool() { usize::MAX } else { random.usize(1..80) };
        oracles.iter().for_each(|oracle| oracle.check(&text, slice_bytes));
    }
}

#[test]
fn every_code_point_splits_like_the_regex() {
    let characters: Vec<char> = ('\0'..=char::MAX).collect();
    // The digits step follows newer tables than the regexes; the Python tests sweep it against the library.
    for oracle in Oracle::all().iter().filter(|oracle| oracle.pattern != Pattern::Gpt2Digits) {
        for group in characters.chunks(64) {
            oracle.check(&group.iter().map(|c| format!("a{c}1{c}{c}. {c}'{c}\n")).collect::<String>(), usize::MAX);
        }
    }
}
