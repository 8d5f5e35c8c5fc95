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
    /// The shingles of what is trained. Only a pair has the second, for its rejected side.
    pub trained: [Vec<u32>; 2],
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
        self.trained.iter_mut().for_each(Vec::clear);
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
                self.add_document(own, 0, 0);
            }
        }
        if is_a_pair {
            let common = common_length(&contents[0].ids, &contents[1].ids);
            for (side, own) in contents.iter().enumerate() {
                // Where no mask marks a pair's prompt, it is what the sides begin with.
                self.add_document(own, side, if own.trains_all() { common } else { 0 });
            }
        }
        self.contents = contents;
        Ok(())
    }

    fn add_document(&mut self, contents: &Contents, side: usize, prompt_length: usize) {
        let Some(mask) = contents.mask().filter(|_| !contents.trains_all()) else {
            self.add_prompt(&contents.ids[..prompt_length]);
            return add_shingles(&contents.ids[prompt_length..], &mut self.trained[side]);
        };
        let mut start = 0;
        for run in mask.chunk_by(u8::eq) {
            let ids = &contents.ids[start..start + run.len()];
            start += run.len();
            match run[0] {
                0 => self.add_prompt(ids),
                _ => add_shingles(ids, &mut self.trained[side]),
            }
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
        let starts = [&0].into_iter().chain(&self.prompt_ends);
        starts.zip(&self.prompt_ends).map(|(&start, &end)| &self.prompt_ids[start..end])
    }

    pub fn signature(&mut self) -> Result<Signature> {
        let mut signed = std::mem::take(&mut self.signed_prompts);
        signed.clear();
        for prompt in self.prompts() {
            add_shingles(&prompt[prompt.len().saturating_sub(SIGNED_PROMPT_IDS)..], &mut signed);
        }
        self.signed_prompts = signed;
        minhash::signature(&[&self.trained[0], &self.trained[1], &self.signed_prompts])
    }
}
