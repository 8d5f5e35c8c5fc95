//! Finds the documents that share a run of words with some texts. Words are compared themselves, and not by hashes.

use foldhash::HashMap;
use tokpack_encode::Tokenizer;
use tokpack_io::{Error, Reason, Result, cancel, parallel};

use super::words::{CHECK_EVERY, for_each_word};
use crate::store::read_ahead::Need;
use crate::store::{Contents, Documents};

/// The index takes about 80 bytes for each word of the texts.
pub const MAX_WORDS: usize = 50_000_000;
/// A shorter text would match by chance.
const FEWEST_WORDS: usize = 5;

/// The texts to look for, with each word as a number.
pub struct Needles {
    run_length: usize,
    numbers: HashMap<Box<str>, u32>,
    words: Vec<u32>,
    /// Where each text ends in `words`, and the number of its evaluation.
    ends: Vec<(usize, u32)>,
    /// The evaluation that further texts belong to.
    evaluation: u32,
    /// How many texts were too short.
    pub left_out: usize,
}

impl Needles {
    pub fn new(run_length: usize) -> Self {
        Self {
            run_length,
            numbers: HashMap::default(),
            words: Vec::new(),
            ends: Vec::new(),
            evaluation: 0,
            left_out: 0,
        }
    }

    /// Ends an evaluation. Further texts belong to the next, whose overlaps are told apart.
    pub fn end_evaluation(&mut self) {
        self.evaluation += 1;
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// How many texts each evaluation has that has been ended.
    pub fn sizes(&self) -> Vec<usize> {
        let up_to = |evaluation: u32| self.ends.partition_point(|&(_, own)| own < evaluation);
        (0..self.evaluation).map(|evaluation| up_to(evaluation + 1) - up_to(evaluation)).collect()
    }

    /// The length of the shortest run that can match.
    fn shortest(&self) -> usize {
        FEWEST_WORDS.min(self.run_length)
    }

    pub fn add(&mut self, text: &str) -> Result<()> {
        let start = self.words.len();
        for_each_word(text, &mut String::new(), |word| {
            let unused = self.numbers.len() as u32;
            let number = self.numbers.get(word).copied();
            self.words.push(number.unwrap_or_else(|| *self.numbers.entry(word.into()).or_insert(unused)));
        })?;
        if self.words.len() > MAX_WORDS {
            return Err(Error::argument(format!(
                "the texts have over {MAX_WORDS} words. They should be the smaller side; or pass them in parts, and join the masks"
            )));
        }
        if self.words.len() - start < self.shortest() {
            self.words.truncate(start);
            self.left_out += 1;
        } else {
            self.ends.push((self.words.len(), self.evaluation));
        }
        Ok(())
    }

    /// Adds the text of each document.
    pub fn add_documents(&mut self, documents: &Documents, tokenizer: &Tokenizer) -> Result<()> {
        let decoder = Decoder::new(tokenizer);
        let mut contents = Contents::default();
        let mut scan = documents.scan(0..documents.count(), Need::IdsAndMask);
        for index in 0..documents.count() {
            contents.load(&scan.get(index)?)?;
            self.add(&decoder.text(&contents)?)?;
        }
        Ok(())
    }
}

/// Every run of words that counts as a match.
struct Index<'a> {
    needles: &'a Needles,
    /// With the evaluations that have it, as a place in `lists`.
    runs: HashMap<&'a [u32], usize>,
    /// Lists that share their tails. Each entry is an evaluation, and the place of the entry for those before it.
    lists: Vec<(u32, Option<usize>)>,
    /// The first words of the texts that must match whole, and the lengths of those that begin so.
    short_texts: HashMap<&'a [u32], Vec<usize>>,
}

impl<'a> Index<'a> {
    fn new(needles: &'a Needles) -> Result<Self> {
        let mut index = Self { needles, runs: HashMap::default(), lists: Vec::new(), short_texts: HashMap::default() };
        // Growing would hash every run again, and could not be cancelled.
        index.runs.reserve(needles.words.len());
        let mut start = 0;
        let mut places = HashMap::default();
        for &(end, evaluation) in &needles.ends {
            let text = &needles.words[std::mem::replace(&mut start, end)..end];
            for (number, run) in text.windows(needles.run_length.min(text.len())).enumerate() {
                if number % CHECK_EVERY == 0 {
                    cancel::check()?;
                }
                let earlier = index.runs.get(run).copied();
                if earlier.is_none_or(|place| index.lists[place].0 != evaluation) {
                    let place = *places.entry((evaluation, earlier)).or_insert_with(|| {
                        index.lists.push((evaluation, earlier));
                        index.lists.len() - 1
                    });
                    index.runs.insert(run, place);
                }
            }
            if text.len() < needles.run_length {
                let lengths = index.short_texts.entry(&text[..needles.shortest()]).or_default();
                if !lengths.contains(&text.len()) {
                    lengths.push(text.len());
                }
            }
        }
        Ok(index)
    }

    /// Adds to `found` the evaluations with a match that begins at the first of `words`.
    #[inline]
    fn add_matches(&self, words: &[u32], found: &mut Vec<u32>) {
        let short_lengths = self.short_texts.get(&words[..self.needles.shortest()]);
        for &length in short_lengths.into_iter().flatten().chain([&self.needles.run_length]) {
            let mut next = words.get(..length).and_then(|run| self.runs.get(run)).copied();
            while let Some((evaluation, earlier)) = next.map(|place| self.lists[place]) {
                if !found.contains(&evaluation) {
                    found.push(evaluation);
                }
                next = earlier;
            }
        }
    }

    /// Returns the evaluations that a text overlaps. `known` and `word` are buffers.
    fn evaluations_in(&self, text: &str, known: &mut Vec<u32>, word: &mut String) -> Result<Vec<u32>> {
        let mut found = Vec::new();
        // No match can span a word that the texts lack, so only the stretches between such words are searched.
        let mut search = |known: &mut Vec<u32>| {
            if found.len() < self.needles.evaluation as usize {
                let starts = (known.len() + 1).saturating_sub(self.needles.shortest());
                (0..starts).for_each(|start| self.add_matches(&known[start..], &mut found));
            }
            known.clear();
        };
        for_each_word(text, word, |word| match self.needles.numbers.get(word) {
            Some(&number) => known.push(number),
            None => search(known),
        })?;
        search(known);
        Ok(found)
    }
}

/// Gives a document's text, with a space for each special token, and where a prompt meets its completion.
struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    is_special: Vec<bool>,
}

impl<'a> Decoder<'a> {
    fn new(tokenizer: &'a Tokenizer) -> Self {
        let mut is_special = vec![false; tokenizer.vocab_size() as usize];
        for token in tokenizer.added_tokens().iter().filter(|token| token.special) {
            is_special[token.id as usize] = true;
        }
        Self { tokenizer, is_special }
    }

    fn text(&self, contents: &Contents) -> Result<String> {
        let mut text = String::new();
        let mut rest = &contents.ids[..];
        let runs = contents.mask().map_or(vec![rest.len()], |mask| mask.chunk_by(u8::eq).map(<[_]>::len).collect());
        let runs = runs.into_iter().filter_map(|length| rest.split_off(..length));
        // An id beyond the vocabulary has no text either.
        for stretch in runs.flat_map(|run| run.split(|&id| self.is_special.get(id as usize) != Some(&false))) {
            let decoded =
                self.tokenizer.decode(stretch).map_err(|error| Error::tokenizer(Reason::Unsupported, error))?;
            text.push_str(&decoded);
            text.push(' ');
        }
        Ok(text)
    }
}

/// For each evaluation that has been ended, the documents with a run of words of one of its texts, or the whole of a
/// short one.
pub fn overlaps(documents: &Documents, tokenizer: &Tokenizer, needles: &Needles) -> Result<Vec<Vec<i64>>> {
    let index = Index::new(needles)?;
    let decoder = Decoder::new(tokenizer);
    cancel::begin_pass(documents.count());
    let tasks = parallel::ranges(documents.count(), super::task_size(documents.count()));
    let found = parallel::try_map(tasks, parallel::available_threads(), |numbers| {
        cancel::check()?;
        let mut contents = Contents::default();
        let mut known = Vec::new();
        let mut word = String::new();
        let mut found = Vec::new();
        let mut scan = documents.scan(numbers.clone(), Need::IdsAndMask);
        for number in numbers {
            contents.load(&scan.get(number)?)?;
            let evaluations = index.evaluations_in(&decoder.text(&contents)?, &mut known, &mut word)?;
            found.extend(evaluations.into_iter().map(|evaluation| (evaluation, number)));
        }
        Ok::<_, Error>(found)
    })?;
    let mut by_evaluation = vec![Vec::new(); needles.evaluation as usize];
    for (evaluation, number) in found.into_iter().flatten() {
        by_evaluation[evaluation as usize].push(number as i64);
    }
    Ok(by_evaluation)
}
