//! A store's folder while a job writes to it.
//!
//! There are no locks. Published files are named by their contents, so runs cannot spoil each other's.
//! Every draft lies in the job's own folder, the manifest's too, so removing that folder stops a
//! run from publishing anything more. Files are swept only when no job folder is left.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::manifest::{Kind, MANIFEST, VERSION, is_hex};
use super::{Dtype, Manifest, Receipt, Recipe};
use crate::digest::fingerprint;
use crate::files::{self, Draft};
use crate::input::Part;
use crate::{Error, Result, parallel};

const JOBS: &str = "unfinished";
const JOB_FILE: &str = "job.json";
const TOKENIZERS: &str = "tokenizer";

/// The tokenizer's files, by their paths inside its folder.
pub type TokenizerFiles = Vec<(String, Vec<u8>)>;

#[derive(Serialize, Deserialize)]
struct JobFile {
    version: u64,
    recipe: Recipe,
    date: i64,
    units: Vec<Vec<Part>>,
}

/// How far a job has come.
#[derive(Serialize)]
pub struct Unfinished {
    pub recipe: Recipe,
    /// None are planned for a stream.
    pub units: usize,
    pub units_done: usize,
    pub missing_units: Vec<usize>,
    pub bytes_left: u64,
    pub replaces_a_store: bool,
}

pub struct Folder {
    root: PathBuf,
    job: PathBuf,
    overwrite: bool,
    pub date: i64,
}

impl Folder {
    /// The finished store in `root`, if there is one. Refuses a folder that holds anything else.
    pub fn inspect(root: &Path, overwrite: bool) -> Result<Option<Manifest>> {
        if root.is_file() {
            return Err(Error::Store(format!("{} is a file. Name a folder as the output", root.display())));
        }
        // A job makes its own folder first and removes it last, so the order of these looks leaves no gap.
        let visible =
            files::list(root)?.into_iter().find(|path| !name_of(path).starts_with('.') && name_of(path) != JOBS);
        let has_job = !jobs(root)?.is_empty();
        match (Manifest::read(root), visible) {
            (Err(_), _) if overwrite && is_ours(root) => Ok(None),
            (Ok(None), Some(other)) if !has_job && !is_ours(root) => Err(Error::Store(format!(
                "{} holds {:?} and is not a tokpack store, so it is left alone. Name a new or empty folder",
                root.display(),
                name_of(&other)
            ))),
            (manifest, _) => manifest,
        }
    }

    /// Starts a job, or joins the unfinished one with that recipe and takes its date.
    pub fn begin(root: &Path, recipe: &Recipe, units: &[Vec<Part>], overwrite: bool, mut date: i64) -> Result<Self> {
        let job = root.join(JOBS).join(recipe.key());
        let (mut adopted, mut others) = (Vec::new(), jobs(root)?);
        others.retain(|other| *other != job);
        for other in &others {
            let (Some(earlier), receipts @ [_, ..]) = (read_job(other)?, &receipt_paths(other)?[..]) else { continue };
            if recipe.accepts_units_of(&earlier.recipe) {
                date = earlier.date;
                adopted.extend_from_slice(receipts);
            } else if !overwrite {
                return Err(Self::mismatch(
                    root,
                    "holds an unfinished job with other options",
                    &recipe.differences(&earlier.recipe),
                ));
            }
        }
        files::make_folder(&job)?;
        let draft = |date| {
            let file = JobFile { version: VERSION, recipe: recipe.clone(), date, units: units.into() };
            Draft::with(&job, |out| Ok(serde_json::to_writer(out, &file)?))
        };
        let mut earlier = read_job(&job)?;
        // Of tasks that start together, the first one's date holds for all.
        if earlier.is_none() && !draft(date)?.publish_new(&job.join(JOB_FILE))? {
            earlier = read_job(&job)?;
        }
        if let Some(earlier) = earlier {
            date = earlier.date;
            if earlier.units != units {
                draft(date)?.publish(&job.join(JOB_FILE))?;
            }
        }
        for receipt in adopted {
            files::duplicate(&receipt, &job.join(name_of(&receipt)), &job)?;
        }
        others.iter().try_for_each(|other| files::remove(other))?;
        Ok(Self { root: root.into(), job, overwrite, date })
    }

    pub fn mismatch(root: &Path, what: &str, differences: &[String]) -> Error {
        const MOST_SHOWN: usize = 5;
        let mut shown = differences[..differences.len().min(MOST_SHOWN)].join("; ");
        if differences.len() > MOST_SHOWN {
            shown += &format!("; and {} more", differences.len() - MOST_SHOWN);
        }
        let cure = "Pass overwrite=True (--overwrite) to replace it, or name another folder";
        Error::Mismatch(format!("{} {what}: {shown}. {cure}", root.display()))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn job_path(&self) -> &Path {
        &self.job
    }

    /// Whether another run has finished or replaced this job.
    pub fn was_taken(&self) -> bool {
        files::size(&self.job.join(JOB_FILE)).is_ok_and(|size| size.is_none())
    }

    /// The job's receipts whose files are all there. With `only`, those of these units, which must be in order.
    pub fn receipts(&self, dtype: Dtype, only: Option<&[usize]>) -> Result<Vec<Receipt>> {
        let is_wanted = |index| only.is_none_or(|only| only.binary_search(&index).is_ok());
        let receipts = read_receipts(&self.job, is_wanted)?.into_iter();
        let checked = parallel::try_map(receipts, files::concurrency(&self.root), |receipt| {
            match receipt.check_files(&self.root, dtype) {
                Err(Error::Store(_)) => Ok(None),
                checked => checked.map(|()| Some(receipt)),
            }
        });
        Ok(checked?.into_iter().flatten().collect())
    }

    pub(super) fn publish_receipt(&self, index: usize, receipt: &Receipt) -> Result<()> {
        let path = self.job.join(format!("{index:06}-{}.json", &receipt.input.fingerprint()[..16]));
        Draft::with(&self.job, |out| Ok(serde_json::to_writer(out, receipt)?))?.publish(&path)
    }

    /// Makes a finished unit the one at `index`, read from `parts`. Its old names stay until the sweep.
    pub fn reuse(&self, earlier: &Receipt, index: usize, parts: &[Part], dtype: Dtype) -> Result<Receipt> {
        let receipt = Receipt { name: earlier.name_for(index, dtype), parts: parts.into(), ..earlier.clone() };
        for kind in
            Kind::ALL.into_iter().filter(|&kind| receipt.name != earlier.name && receipt.size(kind, dtype).is_some())
        {
            let (from, to) = (earlier.path(&self.root, kind), receipt.path(&self.root, kind));
            files::duplicate(&from, &to, &self.job)?;
            files::sync_folder(&files::folder_of(&to))?;
        }
        if receipt != *earlier {
            self.publish_receipt(index, &receipt)?;
        }
        Ok(receipt)
    }

    /// Returns the name of the folder that the files are in.
    pub fn write_tokenizer(&self, tokenizer: &TokenizerFiles) -> Result<String> {
        let listing: String =
            tokenizer.iter().map(|(name, bytes)| format!("{name} {}\n", fingerprint(bytes))).collect();
        let name = fingerprint(listing.as_bytes())[..16].to_string();
        let folder = tokenizer_path(&self.root, &name);
        for (file, bytes) in tokenizer {
            let path = folder.join(file);
            if files::read_if_present(&path)?.as_ref() != Some(bytes) {
                files::make_folder(&files::folder_of(&path))?;
                Draft::with(&self.job, |out| out.write_all(bytes))?.publish(&path)?;
            }
        }
        [&folder, &self.root.join(TOKENIZERS)].into_iter().try_for_each(|folder| files::sync_folder(folder))?;
        Ok(name)
    }

    /// Publishes the manifest, which finishes the store.
    pub fn finish(&self, manifest: &Manifest) -> Result<()> {
        manifest.check_files(&self.root)?;
        // In object storage, a draft does not vanish with the job's folder.
        if self.was_taken() {
            return Err(Error::Store("the job is gone".into()));
        }
        let (draft, path) = (manifest_draft(&self.job, manifest)?, self.root.join(MANIFEST));
        if self.overwrite {
            draft.publish(&path)?;
        } else {
            draft.publish_new(&path)?;
        }
        files::sync_folder(&self.root)?;
        let published = Self::tidy(&self.root, &manifest.recipe)?;
        if published
            .is_none_or(|found| (&found.fingerprint, &found.recipe) != (&manifest.fingerprint, &manifest.recipe))
        {
            return Err(self.taken());
        }
        Ok(())
    }

    /// Ends a job whose result is of no use.
    pub fn abandon(&self) {
        let _ = files::remove(&self.job);
        let _ = fs::remove_dir(self.root.join(JOBS));
    }

    pub fn taken(&self) -> Error {
        Self::mismatch(
            &self.root,
            "was taken by another run",
            &["it had other inputs or options, or removed the job".into()],
        )
    }

    /// For a finished store that is used again: clears up after a run that was killed as it ended, and records the new
    /// paths and stamps of inputs that `have_moved`. A job that began later is replacing the store, and is left alone.
    pub fn refresh(root: &Path, manifest: &Manifest, have_moved: bool) -> Result<()> {
        let written = |path: PathBuf| files::modified(&path);
        if jobs(root)?.into_iter().any(|job| written(job.join(JOB_FILE)) > written(root.join(MANIFEST))) {
            return Ok(());
        }
        Self::tidy(root, &manifest.recipe)?;
        // A read-only store serves as well without the new stamps.
        if have_moved && let Ok(folder) = Self::begin(root, &manifest.recipe, &[], false, 0) {
            let _ = Self { overwrite: true, ..folder }.finish(manifest);
        }
        Ok(())
    }

    /// Removes a finished job's folder, and the files that the manifest does not name. Returns that manifest.
    fn tidy(root: &Path, recipe: &Recipe) -> Result<Option<Manifest>> {
        let job = root.join(JOBS).join(recipe.key());
        // A twin run may be adding drafts meanwhile. Whatever is left over goes with the next run.
        let _ = files::remove(&job.join(JOB_FILE));
        let _ = files::remove(&job);
        let _ = fs::remove_dir(root.join(JOBS));
        let ours = our_files(root)?;
        let no_job_is_left = jobs(root)?.is_empty();
        let Some(manifest) = Manifest::read(root)? else { return Ok(None) };
        if no_job_is_left {
            let named = |unit| Kind::ALL.map(|kind| Receipt::path(unit, root, kind));
            let mut kept: HashSet<_> = manifest.units.iter().flat_map(named).collect();
            kept.extend(manifest.tokenizer_folder.iter().map(|name| tokenizer_path(root, name)));
            for path in ours.iter().filter(|path| !kept.contains(*path)) {
                let _ = files::remove(path);
                let _ = fs::remove_dir(files::folder_of(path));
            }
        }
        Ok(Some(manifest))
    }
}

fn manifest_draft(job: &Path, manifest: &Manifest) -> Result<Draft> {
    Draft::with(job, |out| {
        serde_json::to_writer(&mut *out, manifest).map_err(Into::into).and_then(|()| out.write_all(b"\n"))
    })
}

/// The progress of the job in `root`, if one has begun and not finished.
pub fn unfinished(root: &Path) -> Result<Option<Unfinished>> {
    for path in jobs(root)? {
        let Some(job) = read_job(&path)? else { continue };
        let receipts = read_receipts(&path, |_| true)?;
        let done: HashSet<_> = receipts.iter().map(|receipt| &receipt.parts).collect();
        let missing_units: Vec<_> = (0..job.units.len()).filter(|&unit| !done.contains(&job.units[unit])).collect();
        let left = missing_units.iter().flat_map(|&unit| &job.units[unit]);
        return Ok(Some(Unfinished {
            bytes_left: left.map(|part| part.end.saturating_sub(part.start)).fold(0, u64::saturating_add),
            units_done: if job.units.is_empty() { receipts.len() } else { job.units.len() - missing_units.len() },
            units: job.units.len(),
            replaces_a_store: files::size(&root.join(MANIFEST))?.is_some(),
            recipe: job.recipe,
            missing_units,
        }));
    }
    Ok(None)
}

pub(super) fn tokenizer_path(root: &Path, name: &str) -> PathBuf {
    root.join(TOKENIZERS).join(name)
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or("?")
}

fn jobs(root: &Path) -> Result<Vec<PathBuf>> {
    Ok(files::list(&root.join(JOBS))?.into_iter().filter(|path| is_hex(name_of(path), 32)).collect())
}

fn read_job(job: &Path) -> Result<Option<JobFile>> {
    let path = job.join(JOB_FILE);
    let Some(bytes) = files::read_if_present(&path)? else { return Ok(None) };
    let file: serde_json::Value = serde_json::from_slice(&bytes).map_err(|error| Error::damaged(&path, error))?;
    match file["version"].as_u64() {
        Some(found) if found > VERSION => Err(Error::Store(Error::newer_format(&path, found, VERSION))),
        _ => serde_json::from_value(file).map(Some).map_err(|error| Error::damaged(&path, error)),
    }
}

fn has_unit_name(path: &Path) -> bool {
    name_of(path).split_once('.').is_some_and(|(stem, _)| Receipt::is_name(stem))
}

fn receipt_paths(job: &Path) -> Result<Vec<PathBuf>> {
    Ok(files::list(job)?.into_iter().filter(|path| has_unit_name(path)).collect())
}

/// A receipt that cannot be understood counts as missing, so its unit is done again.
fn read_receipts(job: &Path, is_wanted: impl Fn(usize) -> bool) -> Result<Vec<Receipt>> {
    let mut paths = receipt_paths(job)?;
    paths.retain(|path| name_of(path).split('-').next().and_then(|index| index.parse().ok()).is_some_and(&is_wanted));
    let read = |path: &PathBuf| Ok(files::read_if_present(path)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()));
    let receipts: Result<Vec<Option<Receipt>>> = parallel::try_map(paths.iter(), files::concurrency(job), read);
    Ok(receipts?.into_iter().flatten().filter(Receipt::is_consistent).collect())
}

/// The files and tokenizer folders in `root` that have tokpack's names.
fn our_files(root: &Path) -> Result<Vec<PathBuf>> {
    let mut paths: Vec<_> =
        files::list(&root.join(TOKENIZERS))?.into_iter().filter(|path| is_hex(name_of(path), 16)).collect();
    for (folder, extension) in Kind::ALL.map(Kind::folder_and_extension) {
        let is_ours = |path: &PathBuf| has_unit_name(path) && path.extension() == Some(extension.as_ref());
        paths.extend(files::list(&root.join(folder))?.into_iter().filter(is_ours));
    }
    Ok(paths)
}

fn is_ours(root: &Path) -> bool {
    our_files(root).is_ok_and(|paths| !paths.is_empty())
}
