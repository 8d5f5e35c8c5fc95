//! A store's folder while a job writes to it.
//!
//! There are no locks. Published files are named by their contents, so runs cannot spoil each other's.
//! Every draft lies in the job's own folder, the manifest's too, so removing that folder stops a
//! run from publishing anything more. Files are swept only when no job folder is left.

use std::borrow::Cow;
use std::collections::HashSet;
use std::path::Path;

use tokpack_io::{AtomicFile, Error, ErrorKind, Location, Part, Reason, Result, parallel};

use super::jobs::{JOB_FILE, JOBS, JobFile, jobs, read_job, read_receipts, receipt_paths, remove_job};
use super::manifest::{FileKind, MANIFEST, SideFile, is_hex, version_for};
use super::saved_view::INDICES;
use super::tokenizer_copy::TOKENIZERS;
use super::{Access, Blob, Dtype, Manifest, Receipt, Recipe, Sources, assign_sources, open, sealed};

pub struct Folder {
    root: Location,
    pub(super) job: Location,
    overwrite: bool,
    pub date: i64,
}

impl Folder {
    /// The finished store in `root`, if there is one. Refuses a folder that holds anything else.
    pub fn inspect(root: &Location, overwrite: bool) -> Result<Option<Manifest>> {
        if root.on_disk().is_some_and(Path::is_file) {
            return Err(
                Error::store(Reason::Exists, format!("{root} is a file. Name a folder as the output")).about(root)
            );
        }
        // A job makes its own folder first and removes it last, so the order of these looks leaves no gap.
        let visible = root.list()?.into_iter().find(|path| !path.name().starts_with('.') && path.name() != JOBS);
        let has_job = !jobs(root)?.is_empty();
        match (Manifest::read(root), visible) {
            (Err(error), _) if overwrite && error.kind() == ErrorKind::Store && is_ours(root) => Ok(None),
            (Ok(None), Some(other)) if !has_job && !is_ours(root) => {
                let what = format!("{root} holds {:?} and is not a tokpack store, so it is left alone", other.name());
                Err(Error::store(Reason::Exists, format!("{what}. Name a new or empty folder")).about(root))
            }
            (Ok(None), Some(_)) if !has_job && !overwrite && has_shards_from(root, 0)? => {
                let cure = "Copy it again, or name another folder. Its tokens folder can still be opened by itself";
                Err(Error::damaged(root.join(MANIFEST), "it is missing, though the store has shards").with_cure(cure))
            }
            (manifest, _) => manifest,
        }
    }

    /// Starts a job, or joins the unfinished one with that recipe and takes its date. With `overwrite` it ends any
    /// other job, and [`Self::finish`] replaces a store.
    pub fn begin(root: &Location, recipe: &Recipe, units: &[Vec<Part>], overwrite: bool, date: i64) -> Result<Self> {
        if let Some(link) = own_folders(root).find(is_link) {
            let text = format!("{link} is a link, and writing there could delete the files of another store");
            let cure = "Name another folder, or copy the store without links (cp -rL)";
            return Err(Error::store(Reason::Exists, text).about(link).with_cure(cure));
        }
        Self::start_or_join(root, recipe, units, overwrite, date).map_err(|error| {
            if !is_concurrent_write_error(&error, root) {
                return error;
            }
            let text = format!("another run was writing to {root} as this one began. Run this one again");
            Error::mismatch(Reason::Changed, text).about(root)
        })
    }

    /// Opens the job of this recipe, and takes over the finished shards of a compatible one, so that work resumes.
    fn start_or_join(
        root: &Location,
        recipe: &Recipe,
        units: &[Vec<Part>],
        overwrite: bool,
        mut date: i64,
    ) -> Result<Self> {
        let job = root.join(JOBS).join(&recipe.key());
        let mut adopted = Vec::new();
        let mut others = jobs(root)?;
        others.retain(|other| *other != job);
        for other in &others {
            let (Some(earlier), receipts @ [_, ..]) = (read_job(other)?, &receipt_paths(other)?[..]) else { continue };
            if recipe.accepts_units_of(&earlier.recipe) {
                date = earlier.date;
                adopted.extend_from_slice(receipts);
            } else if !overwrite {
                let what = "holds an unfinished job with other options";
                let fix = "Pass overwrite=True (--overwrite) to replace it, or name another folder";
                let differences = recipe.differences(&earlier.recipe);
                return Err(Self::mismatch_with_fix(root, Reason::OtherOptions, what, &differences, fix));
            }
        }
        job.make_folder()?;
        let draft = |date| {
            let file = JobFile { version: version_for(recipe), recipe: recipe.clone(), date, units: units.into() };
            AtomicFile::with(&job, |out| Ok(serde_json::to_writer(out, &file)?))
        };
        let mut earlier = read_job(&job)?;
        // Of tasks that start together, the first one's date holds for all.
        if earlier.is_none() && !draft(date)?.commit_if_absent(&job.join(JOB_FILE))? {
            earlier = read_job(&job)?;
        }
        if let Some(earlier) = earlier {
            date = earlier.date;
            if earlier.units != units {
                draft(date)?.publish(&job.join(JOB_FILE))?;
            }
        }
        for receipt in adopted {
            receipt.duplicate(&job.join(receipt.name()), &job)?;
        }
        others.iter().try_for_each(remove_job)?;
        Ok(Self { root: root.clone(), job, overwrite, date })
    }

    /// The error for a call that is not the one that made `store`. Its cure loses nothing that it does not name.
    pub fn mismatch(root: &Location, store: &Manifest, reason: Reason, what: &str, differences: &[String]) -> Error {
        Self::mismatch_with_fix(root, reason, what, differences, &format!("Name {}", Self::other_place(store)))
    }

    /// Ends the advice for a call that `store` is in the way of. No one call makes a store with appends again.
    pub fn other_place(store: &Manifest) -> String {
        let documents = store.counts.documents;
        match store.appends[..] {
            [] => format!("another folder or, to replace its {documents} documents, pass overwrite=True (--overwrite)"),
            _ => "another folder".into(),
        }
    }

    pub fn mismatch_with_fix(root: &Location, reason: Reason, what: &str, differences: &[String], fix: &str) -> Error {
        const MAX_SHOWN: usize = 5;
        let mut shown = differences[..differences.len().min(MAX_SHOWN)].join("; ");
        if differences.len() > MAX_SHOWN {
            shown += &format!("; and {} more", differences.len() - MAX_SHOWN);
        }
        Error::mismatch(reason, format!("{root} {what}: {shown}. {fix}")).about(root)
    }

    pub fn root(&self) -> &Location {
        &self.root
    }

    /// Whether `error` only means that another run finished or replaced this job, so that a retry can succeed.
    pub fn is_superseded_error(&self, error: &Error) -> bool {
        match (error.kind(), error.reason()) {
            // `manifest_draft` found the job gone.
            (ErrorKind::Store, Reason::Changed) if error.path() == Some(self.job.as_ref()) => true,
            // One of its files went with the store that it was to replace.
            (ErrorKind::Mismatch, Reason::Changed) if error.path() != Some(self.root.as_ref()) => self.was_superseded(),
            (ErrorKind::Io | ErrorKind::Store, _) => {
                self.was_superseded() || is_concurrent_write_error(error, &self.root)
            }
            _ => false,
        }
    }

    /// Whether another run has finished or replaced this job.
    fn was_superseded(&self) -> bool {
        self.job.join(JOB_FILE).size().is_ok_and(|size| size.is_none())
    }

    /// The job's receipts whose files are all there. With `only`, those of these units, which must be in order.
    pub fn receipts(&self, dtype: Dtype, only: Option<&[usize]>) -> Result<Vec<Receipt>> {
        let is_wanted = |index| only.is_none_or(|only| only.binary_search(&index).is_ok());
        let receipts = read_receipts(&self.job, is_wanted)?.into_iter();
        let checked = parallel::try_map(receipts, self.root.concurrency(), |receipt| {
            match receipt.check_files(&self.root, dtype) {
                Err(error) if error.kind() == ErrorKind::Store => Ok(None),
                checked => checked.map(|()| Some(receipt)),
            }
        });
        Ok(checked?.into_iter().flatten().collect())
    }

    pub(super) fn publish_receipt(&self, index: usize, receipt: &Receipt) -> Result<()> {
        let shard = receipt.shard.map(|place| format!("{:08}-", place.number)).unwrap_or_default();
        let path = self.job.join(&format!("{index:06}-{shard}{}.json", &receipt.input.fingerprint()[..16]));
        AtomicFile::with(&self.job, |out| out.write_all(&sealed::to_json(receipt)))?.publish(&path)
    }

    /// Makes a finished unit the one at `index`, read from `parts`. Its old names stay until the sweep.
    /// If it lacks checksums, it must have been found intact.
    pub fn reuse(&self, earlier: &Receipt, index: usize, parts: &[Part], dtype: Dtype) -> Result<Receipt> {
        let mut receipt = Receipt { name: earlier.name_for(index, dtype), parts: parts.into(), ..earlier.clone() };
        for kind in FileKind::ALL
            .into_iter()
            .filter(|&kind| receipt.name != earlier.name && receipt.size(kind, dtype).is_some())
        {
            let from = earlier.path(&self.root, kind);
            let to = receipt.path(&self.root, kind);
            from.duplicate(&to, &self.job)?;
            to.parent().sync_folder()?;
        }
        self.add_checksums(&mut receipt, dtype)?;
        if receipt != *earlier {
            self.publish_receipt(index, &receipt)?;
        }
        Ok(receipt)
    }

    /// Writes the checksums of an older shard's blocks. It must have been found intact.
    pub fn add_checksums(&self, receipt: &mut Receipt, dtype: Dtype) -> Result<()> {
        if !receipt.lacks_checksums() {
            return Ok(());
        }
        let shard = open::shard(&self.root, receipt, Vec::new(), dtype, &Access::default());
        let sums = shard.blobs().map(Blob::block_sums).collect::<Result<Vec<_>>>()?.concat();
        receipt.checksums = Some(SideFile::of(&sums));
        self.publish_bytes(&receipt.path(&self.root, FileKind::Checksums), &sums)?;

        let file = open::side_file(&self.root, receipt, FileKind::Columns, &Access::default());
        let Some(columns) = &mut receipt.columns else { return Ok(()) };
        let sums = file.block_sums()?;
        columns.checksums = Some(SideFile::of(&sums));
        self.publish_bytes(&receipt.path(&self.root, FileKind::ColumnChecksums), &sums)
    }

    /// Writes one more file of the store.
    pub(super) fn publish_bytes(&self, path: &Location, bytes: &[u8]) -> Result<()> {
        path.parent().make_folder()?;
        AtomicFile::with(&self.job, |out| out.write_all(bytes))?.publish(path)?;
        path.parent().sync_folder()
    }

    /// Publishes the manifest, which finishes the store.
    pub fn finish(&self, manifest: &Manifest) -> Result<()> {
        let (draft, bytes) = self.manifest_draft(manifest)?;
        let path = self.root.join(MANIFEST);
        if self.overwrite {
            draft.publish(&path)?;
        } else if !draft.commit_if_absent(&path)? && path.size()?.is_none() {
            // The job's receipts stay, so that its work is not lost.
            let text = format!("the server refuses to write {path}, though it has no such object");
            return Err(Error::store(Reason::Unfinished, text).about(path).with_cure("Run the same command again"));
        }
        if self.clean_up_and_confirm(manifest, &bytes)? { Ok(()) } else { Err(self.taken()) }
    }

    /// Publishes `manifest` in place of `base`, unless another run has replaced that meanwhile.
    pub fn finish_over(&self, base: &Manifest, manifest: &Manifest) -> Result<()> {
        // The draft is made before `base` is looked for. So on a disk, a run that publishes after that look either
        // removes this draft with the job's folder, or finds this manifest and is refused itself.
        let (draft, bytes) = self.manifest_draft(manifest)?;
        let path = self.root.join(MANIFEST);
        let is_base = |bytes: &[u8]| Manifest::parse(bytes, &path).is_ok_and(|found| found.is_same_store(base));
        // A twin of this run may have published the same.
        let is_published = draft.commit_if_unchanged(&path, is_base)?
            || Manifest::read(&self.root)?.is_some_and(|found| found.is_same_store(manifest));
        if is_published && self.clean_up_and_confirm(manifest, &bytes)? { Ok(()) } else { Err(self.append_conflict()) }
    }

    /// A draft of the manifest, and its bytes. Fails unless its files and this job are still there.
    fn manifest_draft(&self, manifest: &Manifest) -> Result<(AtomicFile, Vec<u8>)> {
        manifest.check_files(&self.root)?;
        // In object storage, a draft does not vanish with the job's folder.
        if self.was_superseded() {
            return Err(Error::store(Reason::Changed, "the job is gone").about(&self.job));
        }
        let bytes = sealed::to_json(manifest);
        Ok((AtomicFile::with(&self.job, |out| out.write_all(&bytes))?, bytes))
    }

    /// Ends the job, and returns whether the store then has the documents and the recipe of `manifest`, which was
    /// written as `bytes`.
    fn clean_up_and_confirm(&self, manifest: &Manifest, bytes: &[u8]) -> Result<bool> {
        self.root.sync_folder()?;
        let path = self.root.join(MANIFEST);
        // With many input files, parsing takes far longer than comparing.
        let parsed = |found: Vec<u8>| match found == bytes {
            true => Ok(Cow::Borrowed(manifest)),
            false => Manifest::parse(&found, &path).map(Cow::Owned),
        };
        let published = Self::sweep(&self.root, &manifest.recipe, || path.read_if_present()?.map(parsed).transpose())?;
        Ok(published.is_some_and(|found| found.fingerprint == manifest.fingerprint && found.recipe == manifest.recipe))
    }

    /// Ends a job whose result is of no use.
    pub fn abandon(&self) {
        let _ = self.job.remove();
        self.root.join(JOBS).remove_folder_if_empty();
    }

    pub fn append_conflict(&self) -> Error {
        let text = format!("another run has changed {} during this append. Run this append again", self.root);
        Error::mismatch(Reason::Changed, text).about(&self.root)
    }

    pub fn taken(&self) -> Error {
        let cause = "it had other inputs or options, or removed the job".into();
        Self::mismatch_with_fix(
            &self.root,
            Reason::Changed,
            "was taken by another run",
            &[cause],
            "Name another folder",
        )
    }

    /// Updates a store that is reused: deletes what a killed run left, and records where the inputs are now. It leaves
    /// alone a store that a later job is replacing.
    pub fn refresh(root: &Location, manifest: &Manifest, have_moved: bool, sources: Option<&Sources>) -> Result<()> {
        let written = |path: Location| path.modified();
        let jobs = jobs(root)?;
        if jobs.iter().any(|job| written(job.join(JOB_FILE)) > written(root.join(MANIFEST))) {
            return Ok(());
        }
        // The manifest may be an older copy, and the further shards those of an append.
        if jobs.is_empty() && has_shards_from(root, manifest.units.len())? {
            return Ok(());
        }
        Self::collect_garbage(root, &manifest.recipe)?;
        let new_sources = sources.filter(|sources| manifest.appends.is_empty() && !sources.are_those_of(manifest));
        let record = |folder: &Self| {
            let mut updated = manifest.clone();
            new_sources.map_or(Ok(()), |sources| assign_sources(&mut updated, Some(sources), folder))?;
            folder.finish_over(manifest, &updated)
        };
        // A store that is read-only, or that another run has changed meanwhile, serves as well without the new stamps.
        if (have_moved || new_sources.is_some())
            && let Ok(folder) = Self::begin(root, &manifest.recipe, &[], false, 0)
            && record(&folder).is_err()
        {
            folder.abandon();
        }
        Ok(())
    }

    /// Removes a finished job's folder, and the files that the manifest does not name.
    pub fn collect_garbage(root: &Location, recipe: &Recipe) -> Result<()> {
        Self::sweep(root, recipe, || Ok(Manifest::read(root)?.map(Cow::Owned))).map(drop)
    }

    /// Does the work of [`Self::collect_garbage`], and returns the manifest, which it gets from `read_manifest`.
    fn sweep<'a>(
        root: &Location,
        recipe: &Recipe,
        read_manifest: impl FnOnce() -> Result<Option<Cow<'a, Manifest>>>,
    ) -> Result<Option<Cow<'a, Manifest>>> {
        if is_link(&root.join(JOBS)) {
            return read_manifest();
        }
        let job = root.join(JOBS).join(&recipe.key());
        // A twin run may be adding drafts meanwhile. Whatever is left over goes with the next run.
        let _ = job.join(JOB_FILE).remove();
        let _ = job.remove();
        root.join(JOBS).remove_folder_if_empty();
        let ours = our_files(root)?;
        let no_job_is_left = jobs(root)?.is_empty();
        let Some(manifest) = read_manifest()? else { return Ok(None) };
        if no_job_is_left {
            let mut kept: HashSet<_> = manifest.paths(root).collect();
            kept.extend(manifest.tokenizer_path(root));
            for path in ours.iter().filter(|path| !kept.contains(*path)) {
                let _ = path.remove();
                path.parent().remove_folder_if_empty();
            }
        }
        Ok(Some(manifest))
    }
}

/// Whether a folder in `root` vanished as a job filled it, or was filled as a job removed it.
fn is_concurrent_write_error(error: &Error, root: &Location) -> bool {
    let (Some(root), Some(path)) = (root.on_disk(), error.path()) else { return false };
    let path = Path::new(path);
    let is_a_clash = match error.errno() {
        Some(libc::ENOENT | libc::ENOTEMPTY) => true,
        // Making a folder fails so if it vanishes just then, but also if a file or a link is in the way.
        Some(libc::EEXIST) => !path.is_file() && !path.is_symlink(),
        _ => false,
    };
    is_a_clash && path.starts_with(root) && root.is_dir()
}

pub(super) fn has_unit_name(path: &Location) -> bool {
    path.name().split_once('.').is_some_and(|(stem, _)| Receipt::is_name(stem))
}

/// The folders in `root` that a store's files go in.
fn own_folders(root: &Location) -> impl Iterator<Item = Location> {
    let of_units = FileKind::ALL.map(|kind| kind.folder_and_extension().0);
    of_units.into_iter().chain([TOKENIZERS, JOBS]).map(|name| root.join(name))
}

/// Whether it is a link, behind which another store may keep its files.
fn is_link(folder: &Location) -> bool {
    folder.on_disk().is_some_and(Path::is_symlink)
}

/// The files and tokenizer folders in `root` that have tokpack's names, apart from those behind a link.
fn our_files(root: &Location) -> Result<Vec<Location>> {
    let list = |name| if is_link(&root.join(name)) { Ok(Vec::new()) } else { root.join(name).list() };
    let mut paths: Vec<_> = list(TOKENIZERS)?.into_iter().filter(|path| is_hex(path.name(), 16)).collect();
    let of_units = FileKind::ALL.map(FileKind::folder_and_extension);
    for (folder, extension) in of_units.into_iter().chain([INDICES]) {
        let is_ours = |path: &Location| has_unit_name(path) && path.name().ends_with(&format!(".{extension}"));
        paths.extend(list(folder)?.into_iter().filter(is_ours));
    }
    Ok(paths)
}

/// Whether `root` has the tokens of a unit with that number, or a higher one.
fn has_shards_from(root: &Location, first_unit: usize) -> Result<bool> {
    let files = root.join(FileKind::Tokens.folder_and_extension().0).list()?;
    let unit_number = |path: &Location| path.name().split_once('-')?.0.parse::<usize>().ok();
    Ok(files.iter().filter(|path| has_unit_name(path)).filter_map(unit_number).any(|number| number >= first_unit))
}

fn is_ours(root: &Location) -> bool {
    our_files(root).is_ok_and(|paths| !paths.is_empty())
}
