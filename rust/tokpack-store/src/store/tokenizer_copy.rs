//! A store's copy of its tokenizer's files, in a folder that is named by their hash.

use tokpack_encode::{FileBytes, Format};
use tokpack_io::{Error, Location, Result, fingerprint};

use super::manifest::SideFile;
use super::open::read_checked;
use super::{Documents, Folder, Manifest};

pub(super) const TOKENIZERS: &str = "tokenizer";
/// An older store does not say in which order its files were hashed. Every order is tried for up to this many.
const MAX_FILES_TO_ORDER: usize = 8;

/// The tokenizer's files, by their paths inside its folder.
pub type TokenizerFiles = Vec<(String, FileBytes)>;

/// The name of a copy's folder, and its files.
pub struct TokenizerCopy {
    pub folder: String,
    files: Vec<(String, SideFile)>,
}

impl TokenizerCopy {
    /// Describes the copy that these files would make.
    pub fn of(tokenizer: &TokenizerFiles) -> Self {
        let describe = |(name, bytes): &(String, FileBytes)| (name.clone(), SideFile::of((**bytes).as_ref()));
        let files: Vec<_> = tokenizer.iter().map(describe).collect();
        let lines: Vec<_> = files.iter().map(|(name, file)| line_of(name, file)).collect();
        Self { folder: folder_name(&lines), files }
    }
}

fn line_of(name: &str, file: &SideFile) -> String {
    let checksum = if file.size == 0 { &fingerprint(&[]) } else { &file.checksum };
    format!("{name} {checksum}\n")
}

fn folder_name(lines: &[String]) -> String {
    fingerprint(lines.concat().as_bytes())[..16].into()
}

impl Folder {
    /// Writes those of the tokenizer's files that the store does not have as they should be.
    pub fn write_tokenizer(&self, tokenizer: &TokenizerFiles) -> Result<TokenizerCopy> {
        let copy = TokenizerCopy::of(tokenizer);
        let tokenizers = self.root().join(TOKENIZERS);
        for (name, bytes) in tokenizer {
            let (path, bytes) = (tokenizers.join(&copy.folder).join(name), (**bytes).as_ref());
            if path.read_if_present()?.as_deref() != Some(bytes) {
                self.publish_bytes(&path, bytes)?;
            }
        }
        tokenizers.sync_folder().map(|()| copy)
    }
}

impl Manifest {
    pub fn set_tokenizer(&mut self, copy: Option<TokenizerCopy>) {
        self.tokenizer_folder = copy.as_ref().map(|copy| copy.folder.clone());
        self.tokenizer_files = copy.map(|copy| copy.files).unwrap_or_default();
    }

    pub(super) fn tokenizer_path(&self, root: &Location) -> Option<Location> {
        self.tokenizer_folder.as_ref().map(|name| root.join(TOKENIZERS).join(name))
    }

    /// Reads the tokenizer's files, and checks them. Of an older store's, only the main one has a checksum.
    fn read_tokenizer(&self, root: &Location) -> Result<Vec<(String, Vec<u8>)>> {
        let Some(folder) = self.tokenizer_path(root) else { return Ok(Vec::new()) };
        if !self.tokenizer_files.is_empty() {
            let read = |(name, file): &(String, SideFile)| Ok((name.clone(), read_checked(&folder.join(name), file)?));
            return self.tokenizer_files.iter().map(read).collect();
        }
        let files = read_folder(&folder, "")?;
        let main = files.iter().find(|(name, _)| Format::ALL.iter().any(|format| format.file_name() == name));
        match (main, &self.vocabulary.tokenizer) {
            (None, _) => Err(Error::damaged(&folder, "the tokenizer's main file is missing")),
            (Some((name, bytes)), Some(expected)) if fingerprint(bytes) != *expected => {
                Err(Error::damaged(folder.join(name), "its checksum is not the one in the manifest"))
            }
            _ => Ok(files),
        }
    }

    /// Fails unless each of the tokenizer's files is as it was written.
    pub fn verify_tokenizer(&self, root: &Location) -> Result<()> {
        let files = self.read_tokenizer(root)?;
        let Some(folder) = self.tokenizer_path(root).filter(|_| self.tokenizer_files.is_empty()) else { return Ok(()) };
        let mut lines: Vec<_> = files.iter().map(|(name, bytes)| line_of(name, &SideFile::of(bytes))).collect();
        if lines.len() <= MAX_FILES_TO_ORDER && !has_an_order_for(folder.name(), &mut lines, 0) {
            return Err(Error::damaged(&folder, "its files do not have the checksum that is its name"));
        }
        Ok(())
    }
}

/// Whether some order of the lines, with the first `fixed` left in place, gives that name for their folder.
fn has_an_order_for(name: &str, lines: &mut [String], fixed: usize) -> bool {
    if fixed == lines.len() {
        return folder_name(lines) == name;
    }
    (fixed..lines.len()).any(|next| {
        lines.swap(fixed, next);
        let is_found = has_an_order_for(name, lines, fixed + 1);
        lines.swap(fixed, next);
        is_found
    })
}

/// Reads the files in a folder and in its folders, apart from hidden ones. Their names begin with `prefix`.
fn read_folder(folder: &Location, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    for entry in folder.list()?.iter().filter(|entry| !entry.name().starts_with('.')) {
        let name = format!("{prefix}{}", entry.name());
        // All of a tokenizer's files have an extension.
        if entry.name().contains('.') {
            files.push((name, entry.read()?));
        } else {
            files.extend(read_folder(entry, &format!("{name}/"))?);
        }
    }
    Ok(files)
}

impl Documents {
    /// The folder with the tokenizer's files, of the first store that has them.
    pub fn tokenizer_path(&self) -> Option<Location> {
        self.provenance.stores.iter().find_map(|store| store.manifest.tokenizer_path(&store.root))
    }

    /// Reads and checks the files in [`Self::tokenizer_path`].
    pub fn tokenizer_files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let store = self.provenance.stores.iter().find(|store| store.manifest.tokenizer_folder.is_some());
        store.map_or(Ok(Vec::new()), |store| store.manifest.read_tokenizer(&store.root))
    }
}
