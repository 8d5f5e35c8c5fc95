//! Reuses a finished store, if it is what a job would write.

use super::job::Input;
use super::reuse::{Earlier, Hasher, differences};
use super::{Job, Outcome, Progress};
use crate::digest::Digest;
use crate::store::{Folder, Manifest, Recipe};
use crate::{Error, Reason, Result, parallel};

impl Job {
    pub(super) fn reuse_store(
        &self,
        mut manifest: Manifest,
        recipe: &Recipe,
        input: &mut Input,
        hasher: &Hasher,
        progress: &Progress,
    ) -> Result<Outcome> {
        let has_older_rules = recipe.has_later_rules_than(&manifest.recipe);
        // The columns' types follow from the input, which is compared below.
        let recipe = recipe.with_rules_of(&manifest.recipe).with_values_of(&manifest.recipe, &[Recipe::KEEP_TYPES]);
        if manifest.recipe != recipe {
            let found = recipe.differences(&manifest.recipe);
            return Err(Folder::mismatch(&self.output, Reason::OtherOptions, "was made with other options", &found));
        }
        manifest.check_files(&self.output)?;
        let is_capped = self.options.max_tokens.is_some_and(|max| manifest.counts.tokens >= max);
        let mut has_moved = false;
        match input {
            Input::Stream(stream) => {
                let earlier: Digest = manifest.units.iter().map(|unit| unit.input).collect();
                stream.begin_unit(u64::MAX);
                if hasher.hash(stream, if is_capped { earlier.items() } else { u64::MAX })?.input != earlier {
                    let found = format!("{} gives other records", stream.name);
                    return Err(self.other_input("was made from other input", &[found]));
                }
            }
            Input::Units(units) => {
                let units = &units[..if is_capped { units.len().min(manifest.units.len()) } else { units.len() }];
                let pairs = units.iter().zip(&manifest.units);
                let same = parallel::try_map(pairs, self.options.threads, |(parts, receipt)| {
                    Earlier::new(std::slice::from_ref(receipt))
                        .find(parts, receipt.token_limit, hasher)
                        .map(|found| found.is_some())
                })?;
                let changed: Vec<_> = (0..same.len()).filter(|&unit| !same[unit]).collect();
                if !changed.is_empty() || units.len() != manifest.units.len() {
                    let found = differences(units, &manifest.units, &changed);
                    return Err(self.other_input("was made from other inputs", &found));
                }
                for (parts, receipt) in
                    units.iter().zip(&mut manifest.units).filter(|(parts, receipt)| **parts != receipt.parts)
                {
                    receipt.parts = parts.clone();
                    has_moved = true;
                }
            }
        }
        Folder::refresh(&self.output, &manifest, has_moved)?;
        progress.units_reused.add(manifest.units.len() as u64);
        Ok(Outcome { has_older_rules, ..Outcome::of(&manifest) })
    }

    fn other_input(&self, what: &str, differences: &[String]) -> Error {
        let fix = "Pass append=True (--append) to add new input to it, or overwrite=True (--overwrite) to replace it";
        Folder::mismatch_with_fix(&self.output, Reason::OtherData, what, differences, fix)
    }
}
