//! How a saved view knows one of its sources again, also after both have been moved or that has been appended to.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokpack_io::{Error, Location, Reason, Result, fingerprint};

use crate::store::{Manifest, Recipe, Store};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Source {
    /// Where it was when the view was saved.
    path: Location,
    /// The same from the view's folder, if both are on a file system or in one bucket.
    relative: Option<Location>,
    /// How many appends it had had.
    revision: usize,
    contents: String,
}

/// Stands for a store's shards and for the values of its columns. A repair or an append of others changes none of it.
pub(super) fn contents_of(manifest: &Manifest) -> String {
    let units: Vec<_> = manifest.units.iter().map(|unit| [unit.content, unit.input]).collect();
    let of_the_recipe = [Recipe::KEEP, "columns", "token_values", "groups"].map(|name| manifest.recipe.get(name));
    fingerprint(json!([units, of_the_recipe, manifest.vocabulary.tokenizer]).to_string().as_bytes())
}

/// A folder with no links on the way to it, so that `..` means the same to the system and here.
fn resolved(folder: &Location) -> Location {
    folder
        .on_disk()
        .and_then(|path| path.canonicalize().ok())
        .map_or_else(|| folder.clone(), |path| Location::from(&*path))
}

fn relative_path(from: &Location, to: &Location) -> Option<PathBuf> {
    let [from_parts, to_parts] = [from, to].map(|place| Vec::from_iter(Path::new(place.as_ref()).components()));
    let common = from_parts.iter().zip(&to_parts).take_while(|(one, other)| one == other).count();
    // A URL's first two parts are its scheme and its bucket.
    let needed = if from.on_disk().is_some() { 1 } else { 2 };
    let upwards = std::iter::repeat_n(&Component::ParentDir, from_parts.len() - common);
    (common >= needed).then(|| upwards.chain(&to_parts[common..]).collect())
}

fn follow(from: Location, relative: &Path) -> Location {
    relative.components().fold(from, |place, part| match place {
        _ if part == Component::ParentDir => place.parent(),
        Location::Disk(path) => Location::Disk(path.join(part).into()),
        url => url.join(&part.as_os_str().to_string_lossy()),
    })
}

impl Source {
    /// Describes a store for the view in the folder `view`, which must be there.
    pub fn of(store: &Store, view: &Location) -> Self {
        Self {
            path: store.root.clone(),
            relative: relative_path(&resolved(view), &resolved(&store.root)).map(|path| Location::from(&*path)),
            revision: store.manifest.appends.len(),
            contents: contents_of(&store.manifest),
        }
    }

    /// Returns the store as it was, from beside the view or else from where it was.
    pub fn find(&self, view: &Location) -> Result<Store> {
        let beside = self.relative.as_ref().map(|relative| follow(resolved(view), Path::new(relative.as_ref())));
        let mut places: Vec<_> = beside.into_iter().chain([self.path.clone()]).collect();
        places.dedup_by(|one, other| one.is_same_place(other));
        let mut failure = None;
        for root in &places {
            match self.read_at(root, view) {
                Ok(Some(store)) => return Ok(store),
                Ok(None) => {}
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| {
            let earlier = places.get(1).map(|place| format!(", and not at {place} either")).unwrap_or_default();
            let text =
                format!("the view {view} has its tokens in the store {}, which is not there{earlier}", places[0]);
            let cure = "Put that store back. A view must be moved along with its sources, or be saved with copy=True";
            Error::store(Reason::NotFound, text).about(&places[0]).with_cure(cure)
        }))
    }

    /// None if no store is at `root`. It fails if another one is.
    fn read_at(&self, root: &Location, view: &Location) -> Result<Option<Store>> {
        let Some(found) = Manifest::read(root)? else { return Ok(None) };
        let then = (self.revision <= found.appends.len()).then(|| found.revision(self.revision));
        let Some(manifest) = then.filter(|then| contents_of(then) == self.contents) else {
            let text = format!("the view {view} has its tokens in the store {root}, which has been replaced since");
            let cure = "Put that store back as it was, or select the documents from the new one and save them again";
            return Err(Error::mismatch(Reason::Changed, text).about(root).with_cure(cure));
        };
        Ok(Some(Store { is_pinned: true, ..Store::new(root.clone(), manifest) }))
    }
}
