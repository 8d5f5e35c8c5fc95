//! Finds near duplicates: MinHash signatures name candidates, and the exact similarity of each such pair decides.
//!
//! A cluster is all the items that are linked, directly or through others. `docs/duplicates.md` says what is alike.

mod bands;
mod jaccard;
mod judge;
mod linking;
mod minhash;
mod reading;
mod signing;
mod union_find;

use tokpack_encode::Tokenizer;
use tokpack_io::memory::{self, ScratchArray};
use tokpack_io::{Location, Result, cancel};

use self::judge::Criterion;
use self::linking::Linker;
use self::signing::{SignatureFiles, sign};
use self::union_find::UnionFind;
use super::duplicates::for_each_copy;
use super::items::Items;
use crate::store::Documents;

/// More items than this, which take 4 GB, have their signatures in a temporary file.
pub const MAX_SIGNATURES_IN_MEMORY: usize = 50_000_000;

pub struct Search<'a> {
    /// The least Jaccard similarity of two items that are alike, from 0.5 to 1.
    pub similarity: f64,
    /// It tells the lines of prompts.
    pub tokenizer: Option<&'a Tokenizer>,
    /// A folder that keeps the signatures, and may have some already.
    pub signatures: Option<Location>,
    pub max_in_memory: usize,
}

pub struct Clusters {
    /// For each document, the first one of its cluster.
    pub firsts: Vec<i64>,
    /// Whether each document, with its whole group, comes after the first of its cluster.
    pub is_duplicate: Vec<bool>,
}

pub fn clusters(documents: &Documents, search: &Search) -> Result<Clusters> {
    let items = Items::of(documents)?;
    let mut roots = roots_of(&items, search)?;
    let is_duplicate = roots.iter().zip(0..).map(|(&root, item)| root != item).collect();
    roots.iter_mut().for_each(|root| *root = items.first_index(*root as usize));
    Ok(Clusters { firsts: items.for_each_document(roots), is_duplicate: items.for_each_document(is_duplicate) })
}

/// The first item of each item's cluster.
fn roots_of(items: &Items, search: &Search) -> Result<Vec<i64>> {
    let criterion = Criterion::new(search.similarity, &items.documents, search.tokenizer)?;
    let is_in_a_file = items.count() > search.max_in_memory;
    let mut signatures = ScratchArray::new(items.count(), is_in_a_file)?;
    let mut entries = ScratchArray::new(items.count(), is_in_a_file)?;
    let files = search.signatures.as_ref().map(|folder| SignatureFiles::new(items, folder)).transpose()?;
    cancel::begin_pass(items.documents.count());
    match files {
        Some(files) => files.read_all(&mut entries, &mut signatures)?,
        None => sign(items, 0, &mut entries, &mut signatures)?,
    }

    let clusters = UnionFind::new(items.count());
    let mut is_copy = memory::zeroed(items.count())?;
    for_each_copy(&mut entries, |copy, earlier| {
        is_copy[copy] = true;
        clusters.join(copy, earlier);
    })?;
    drop(entries);
    Linker::new(items, &criterion, &signatures, &clusters).link(&is_copy, is_in_a_file)?;
    Ok(clusters.into_roots())
}

/// Writes share `task` of `tasks` of the signatures to `folder`, for a [`Search`] that names it.
pub fn save_signatures(documents: &Documents, folder: &Location, task: usize, tasks: usize) -> Result<()> {
    SignatureFiles::new(&Items::of(documents)?, folder)?.write_share(task, tasks)
}
