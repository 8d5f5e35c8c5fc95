//! One pass over all documents, for what a person should know before training on them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tokpack_io::{Location, Result, cancel, memory};

use super::Documents;

/// A chat template may write this many tokens after the last EOS.
const TOKENS_AFTER_EOS: usize = 2;

#[derive(Deserialize)]
pub struct SpecialIds {
    pub bos: Option<u32>,
    pub all: Vec<u32>,
}

#[derive(Default, Serialize)]
pub struct Survey {
    pub trained_tokens: u64,
    pub without_eos: Finding,
    pub double_bos: Finding,
    /// With a special token that is neither the first nor the last.
    pub control_strings: Finding,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Finding {
    pub documents: u64,
    pub first: Option<usize>,
}

impl Finding {
    fn note(&mut self, applies: bool, index: usize) {
        if applies {
            self.join(Self { documents: 1, first: Some(index) });
        }
    }

    /// Adds what another thread found of the same fault: its number of documents, and its first if that is earlier.
    fn join(&mut self, other: Self) {
        self.documents += other.documents;
        self.first = self.first.into_iter().chain(other.first).min();
    }
}

pub fn survey(documents: &Documents, special: &SpecialIds) -> Result<Survey> {
    let mut is_special = vec![false; special.all.iter().max().map_or(0, |&id| id as usize + 1)];
    for &id in special.all.iter() {
        is_special[id as usize] = true;
    }
    cancel::begin_pass(documents.count());
    let chunks = documents.visit(|found: &mut Survey, index, _, contents| {
        let ids = &contents.ids;
        let ending = if contents.mask().is_some() { 1 + TOKENS_AFTER_EOS } else { 1 };
        found.trained_tokens +=
            contents.mask().map_or(ids.len() as u64, |mask| mask.iter().map(|&trained| u64::from(trained)).sum());
        found.without_eos.note(
            documents.eos_of(index).is_some_and(|eos| !ids[ids.len().saturating_sub(ending)..].contains(&eos)),
            index,
        );
        found.double_bos.note(special.bos.is_some_and(|bos| ids.len() > 2 && ids.starts_with(&[bos, bos])), index);
        let inner = ids.get(1..ids.len().saturating_sub(1)).unwrap_or_default();
        found.control_strings.note(inner.iter().any(|&id| is_special.get(id as usize) == Some(&true)), index);
    })?;
    let mut whole = Survey::default();
    for found in chunks {
        whole.trained_tokens += found.trained_tokens;
        whole.without_eos.join(found.without_eos);
        whole.double_bos.join(found.double_bos);
        whole.control_strings.join(found.control_strings);
    }
    Ok(whole)
}

/// The files that the documents came from, and each document's index among them. It is -1 where none is known.
pub fn input_files(documents: &Documents) -> Result<(Vec<&Location>, Vec<i32>)> {
    let mut files = Vec::new();
    let mut numbers = HashMap::new();
    let mut of_each = memory::zeroed(documents.count())?;
    for (index, own) in of_each.iter_mut().enumerate() {
        cancel::check()?;
        *own = match documents.get(index)?.origin()? {
            Some((file, _)) => *numbers.entry(file).or_insert_with(|| {
                files.push(file);
                files.len() as i32 - 1
            }),
            None => -1,
        };
    }
    Ok((files, of_each))
}
