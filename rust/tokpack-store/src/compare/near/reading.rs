//! Reads an item as the parts that are compared: what is trained, and the prompts that lead to it.

use std::ops::Range;

use tokpack_io::Result;

use super::minhash::{self, Signature, add_shingles};
use crate::store::read_ahead::Scan;
use crate::store::{Contents, common_length};

/// A signature has this many ids from the end of each prompt. That is where the question is, and not the system prompt.
const SIGNED_PROMPT_IDS: usize = 64;

/// One thread's buffers, with the last item that it has read.
#[derive(Default)]
pub(super) struct Reading {
    /// The shingles of each stretch that is trained, back to back, and where each ends. A text is one such reply.
    shingles: Vec<u32>,
    reply_ends: Vec<usize>,
    /// For a pair, how many of those are of its chosen side.
    pub chosen_replies: Option<usize>,
    /// The ids of its prompts, back to back, and where each ends.
    prompt_ids: Vec<u32>,
    prompt_ends: Vec<usize>,
    signed_prompts: Vec<u32>,
    contents: [Contents; 2],
}

impl Reading {
    /// Reads the documents at `indices`, and shows each to `visit` with its place among them.
    /// If that returns true, all of the document counts as a prompt too.
    pub fn read(
        &mut self,
        scan: &mut Scan,
        indices: Range<usize>,
        is_a_pair: bool,
        mut visit: impl FnMut(&Contents, usize) -> Result<bool>,
    ) -> Result<()> {
        self.shingles.clear();
        self.reply_ends.clear();
        self.prompt_ids.clear();
        self.prompt_ends.clear();
        let mut contents = std::mem::take(&mut self.contents);
        for (place, index) in indices.enumerate() {
            let own = &mut contents[if is_a_pair { place } else { 0 }];
            own.load(&scan.get(index)?)?;
            if visit(own, place)? {
                self.add_prompt(&own.ids);
            }
            if !is_a_pair {
                self.add_stretch(own, 0..own.ids.len());
            }
        }
        if is_a_pair {
            self.add_pair(&contents);
        }
        self.contents = contents;
        Ok(())
    }

    /// A pair teaches the difference between its sides. What both begin and end with counts as its prompt.
    fn add_pair(&mut self, [chosen, rejected]: &[Contents; 2]) {
        let start = common_length(&chosen.ids, &rejected.ids);
        let from_the_end = chosen.ids[start..].iter().rev().zip(rejected.ids[start..].iter().rev());
        let end = from_the_end.take_while(|(one, other)| one == other).count();
        self.add_prompt(&chosen.ids[..start]);
        self.add_stretch(chosen, start..chosen.ids.len() - end);
        self.chosen_replies = Some(self.reply_ends.len());
        self.add_stretch(rejected, start..rejected.ids.len() - end);
        self.add_prompt(&chosen.ids[chosen.ids.len() - end..]);
    }

    fn add_stretch(&mut self, contents: &Contents, stretch: Range<usize>) {
        let mut ids = &contents.ids[stretch.clone()];
        let Some(mask) = contents.mask() else { return self.add_reply(ids) };
        for run in mask[stretch].chunk_by(u8::eq) {
            let own = ids.split_off(..run.len()).unwrap_or_default();
            if run[0] == 0 { self.add_prompt(own) } else { self.add_reply(own) }
        }
    }

    fn add_reply(&mut self, ids: &[u32]) {
        if !ids.is_empty() {
            add_shingles(ids, &mut self.shingles);
            self.reply_ends.push(self.shingles.len());
        }
    }

    fn add_prompt(&mut self, ids: &[u32]) {
        if !ids.is_empty() {
            self.prompt_ids.extend_from_slice(ids);
            self.prompt_ends.push(self.prompt_ids.len());
        }
    }

    /// Each stretch of ids that is not trained.
    pub fn prompts(&self) -> impl Iterator<Item = &[u32]> {
        parts_of(&self.prompt_ids, &self.prompt_ends)
    }

    /// The shingles of each reply.
    pub fn replies(&self) -> impl Iterator<Item = &[u32]> {
        parts_of(&self.shingles, &self.reply_ends)
    }

    /// For a pair, all shingles of its chosen replies and of its rejected ones.
    pub fn sides(&self) -> Option<(&[u32], &[u32])> {
        let chosen = &self.reply_ends[..self.chosen_replies?];
        Some(self.shingles.split_at(chosen.last().copied().unwrap_or(0)))
    }

    pub fn signature(&mut self) -> Result<Signature> {
        let mut signed = std::mem::take(&mut self.signed_prompts);
        signed.clear();
        for prompt in self.prompts() {
            add_shingles(&prompt[prompt.len().saturating_sub(SIGNED_PROMPT_IDS)..], &mut signed);
        }
        self.signed_prompts = signed;
        minhash::signature(&[&self.shingles, &self.signed_prompts])
    }
}

fn parts_of<'a>(all: &'a [u32], ends: &'a [usize]) -> impl Iterator<Item = &'a [u32]> {
    [&0].into_iter().chain(ends).zip(ends).map(|(&start, &end)| &all[start..end])
}
