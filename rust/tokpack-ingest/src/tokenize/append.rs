//! Adds new input to a finished store. Its units stay as they are, and a new manifest lists further ones after them.

use std::collections::{HashMap, HashSet};

use tokpack_io::{Digest, Error, Location, Reason, Result, parallel};
use tokpack_store::{Access, ColumnType, Folder, Manifest, Receipt, Recipe, documents_of, unify_types};

use super::known_files::{KnownFiles, Verdict, notice_of_copies, remove_copies};
use super::partitions::Partition;
use super::{Job, Outcome, Progress, Shape};
use crate::input::{COMPRESSION_ENDINGS, FileStamp, Part};

pub(super) struct Append<'a> {
    job: &'a Job,
    pub base: Manifest,
    /// The shape of the store's records.
    pub shape: Shape,
    /// Whether `base` has newer stamps than the manifest on disk.
    has_new_stamps: bool,
    warnings: Vec<String>,
}

/// A file's name without the extension of a compression.
fn plain_name(path: &Location) -> &str {
    let name = path.name();
    COMPRESSION_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

fn is_there(path: &Location) -> bool {
    path.size().is_ok_and(|size| size.is_some())
}

impl<'a> Append<'a> {
    /// Fails unless the store can take further records.
    pub fn new(job: &'a Job, base: Manifest) -> Result<Self> {
        let refuse = |text: &str| {
            Err(Error::mismatch(Reason::OtherOptions, format!("nothing can be appended to {}: {text}", job.output))
                .about(&job.output))
        };
        let Some(shape) = Shape::in_recipe(&base.recipe) else {
            return refuse(
                "it was saved from other documents, and does not say how records become those. \
                 Append to the store that they came from, or join a second store to it with TokenStore.concat",
            );
        };
        if base.recipe.is_for_chats() && base.recipe.has_older_rules() {
            return refuse(
                "the rules for chats have changed since it was made, and a store never has both kinds. \
                 Tokenize the new input into a second store, and join the two with tokpack.open([first, second])",
            );
        }
        if !base.recipe.get("max_tokens").is_null() {
            return refuse("max_tokens may have left some of its input out. Tokenize the new input into another store");
        }
        Ok(Self { job, base, shape, has_new_stamps: false, warnings: Vec::new() })
    }

    /// The store's recipe after an append under `own`.
    pub fn recipe(&self, own: &Recipe) -> Result<Recipe> {
        Self::shared_recipe(&self.base.recipe, own).map_err(|differences| {
            let fix = "Append with the store's own options, or name another folder";
            let what = "was made with other options";
            Folder::mismatch_with_fix(&self.job.output, Reason::OtherOptions, what, &differences, fix)
        })
    }

    /// Returns the wider of two recipes that differ only in what would have stopped the other, or else their differences.
    pub fn shared_recipe(base: &Recipe, own: &Recipe) -> std::result::Result<Recipe, Vec<String>> {
        let own = own.with_values_of(base, &["unit_bytes", Recipe::KEEP_TYPES, Recipe::TOKEN_COLUMNS]);
        if base.accepts_units_of(&own) {
            Ok(base.clone())
        } else if own.accepts_units_of(base) {
            Ok(own)
        } else {
            Err(own.differences(base))
        }
    }

    /// The type that each column has in the store or, where it has only nulls, in `first_new`.
    pub fn column_types(&self, first_new: &[ColumnType]) -> Vec<ColumnType> {
        let or_new = |(own, &new)| if own == ColumnType::Null { new } else { own };
        self.base.column_types().into_iter().zip(first_new).map(or_new).collect()
    }

    /// Those of `paths` whose records the store does not have. Fails if it has some of a file's.
    pub fn new_files(&mut self, paths: &[Location], progress: &Progress) -> Result<Vec<Location>> {
        // With other options the old files would hash differently, and be blamed for it.
        self.recipe(&self.job.recipe(&self.shape, &[]))?;
        let hasher = self.job.hasher(std::slice::from_ref(&self.shape), progress);
        let known = KnownFiles::new(&self.base.units, &hasher);
        let threads = self.job.threads_to_read(paths);
        let judged = parallel::try_map(paths.iter(), threads, |path| {
            progress.check()?;
            let file = Part::whole(path)?;
            known.judge(&file, &hasher).map(|verdict| (file, verdict))
        })?;

        let mut new = Vec::new();
        let mut changes = Vec::new();
        let mut copies = Vec::new();
        let mut stamps = HashMap::new();
        for (file, verdict) in judged {
            match verdict {
                Verdict::Known => drop(stamps.insert(file.path, file.stamp)),
                Verdict::Changed(how) => changes.push(how),
                Verdict::New => new.push(file.path),
                Verdict::CopyOf(original) if plain_name(original) != plain_name(&file.path) && is_there(original) => {
                    copies.push(format!("{} equals {original}", file.path));
                }
                Verdict::CopyOf(_) | Verdict::Empty => {}
            }
        }
        if !changes.is_empty() {
            let fix =
                "Put only the new records in a file, under a name that the store has not had, and leave this one out";
            let what = "cannot take a file that it has in another form";
            return Err(Folder::mismatch_with_fix(&self.job.output, Reason::Changed, what, &changes, fix));
        }
        copies.extend(remove_copies(&mut new, &hasher, threads, progress)?);
        self.warnings.extend(notice_of_copies(&copies));
        // With their new stamps, files that were only touched are not read by the next append.
        for part in self.base.units.iter_mut().flat_map(|unit| &mut unit.parts) {
            // A file that was compressed again has another size, which its parts would not fit.
            let size = |stamp: Option<FileStamp>| stamp.map(|stamp| stamp.size);
            let stamp = stamps.get(&part.path).copied().filter(|&new| size(new) == size(part.stamp));
            let stamp = stamp.unwrap_or(part.stamp);
            self.has_new_stamps |= std::mem::replace(&mut part.stamp, stamp) != stamp;
        }
        Ok(new)
    }

    pub fn nothing_to_add(&self, progress: &Progress) -> Result<Outcome> {
        self.job.check_files(&self.base)?;
        // Tasks may run side by side, and leave the manifest to the call that finishes.
        if self.job.options.task.is_none() {
            Folder::refresh(&self.job.output, &self.base, self.has_new_stamps, None)?;
        }
        progress.units_reused.add(self.base.units.len() as u64);
        Ok(self.outcome_of(&self.base))
    }

    fn outcome_of(&self, manifest: &Manifest) -> Outcome {
        let mut outcome = Outcome::of(manifest);
        outcome.warnings.extend_from_slice(&self.warnings);
        outcome
    }

    /// Publishes the store with the units of `added` after its own.
    pub fn finish(&self, added: Manifest, folder: &Folder) -> Result<Outcome> {
        let is_a_stream =
            |units: &[Receipt]| units.iter().flat_map(|unit| &unit.parts).all(|part| part.stamp.is_none());
        let input = |units: &[Receipt]| units.iter().map(|unit| unit.input).collect::<Digest>();
        // A stream has no name to be known by, so it is compared only once it has been read.
        // So are files whose bytes differ from the old ones, as after a change of line ends or of format.
        let content = |units: &[Receipt]| units.iter().map(|unit| unit.content).collect::<Digest>();
        let mut comparable: Vec<_> =
            (0..=self.base.appends.len()).map(|number| self.base.units_of_revision(number)).collect();
        comparable.retain(|units| {
            let earlier = &self.base.units[units.clone()];
            is_a_stream(&added.units) || is_a_stream(earlier) || content(earlier) == content(&added.units)
        });
        let (added_input, documents) = (input(&added.units), added.counts.documents);
        // Equal documents with other kept values are other records. Older rules hashed the input otherwise.
        let may_differ_in_columns =
            !self.base.recipe.get(Recipe::KEEP).is_null() && !self.base.recipe.has_older_rules();
        let names = self.base.column_names();
        let partitions = |units: &[Receipt]| -> HashSet<_> {
            units.iter().flat_map(|unit| &unit.parts).map(|part| Partition::of(&part.path, &names)).collect()
        };
        for units in comparable {
            let earlier = &self.base.units[units];
            let is_same_input = input(earlier) == added_input && partitions(earlier) == partitions(&added.units);
            let repeated = if is_same_input { documents } else { self.repeated_start(&added, earlier)? };
            let has_other_columns = !is_same_input && may_differ_in_columns && repeated == documents;
            if repeated > 0 && !has_other_columns {
                Folder::collect_garbage(folder.root(), &added.recipe)?;
                return self.outcome_of_a_repeat(repeated, documents);
            }
        }

        let mut manifest = self.base.with_appended(added.recipe.clone(), added.units.clone());
        unify_types(&mut manifest, self.base.units.len(), folder)?;
        folder.finish_over(&self.base, &manifest)?;
        Ok(self.outcome_of(&manifest))
    }

    /// How many documents `earlier` has, if `added` begins with all of them, as a data set that has grown would. Else 0.
    fn repeated_start(&self, added: &Manifest, earlier: &[Receipt]) -> Result<u64> {
        let earlier: Digest = earlier.iter().map(|unit| unit.content).collect();
        let count = earlier.items();
        if count > added.counts.documents {
            return Ok(0);
        }
        let indices: Vec<_> = (0..count as i64).collect();
        let start = documents_of(&self.job.output, added, &Access::on_disk(true)).select(&indices)?.fingerprint()?;
        Ok(if start == earlier.fingerprint() { count } else { 0 })
    }

    /// For new input of so many `documents`, of which the store has the first `repeated`.
    fn outcome_of_a_repeat(&self, repeated: u64, documents: u64) -> Result<Outcome> {
        let output = &self.job.output;
        if repeated < documents {
            let message = format!(
                "{output} already has the first {repeated} of these {documents} documents, so nothing is appended. \
                 Records that are in no file are appended whole, so pass only the new ones"
            );
            return Err(Error::mismatch(Reason::OtherData, message).about(output));
        }
        let mut outcome = Outcome::of(&self.base);
        outcome.warnings.push("the store has exactly these records already, so nothing is appended".into());
        Ok(outcome)
    }
}
