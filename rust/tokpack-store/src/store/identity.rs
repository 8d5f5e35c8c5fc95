//! What some documents are known again by: in a loader's state, in a pickle, and in a saved store's recipe.

use std::hash::Hasher;
use std::sync::Arc;

use serde::Serialize;
use tokpack_io::{Digest, Result, cancel, fingerprint};

use super::shard::Shard;
use super::{CHAT_RULES, Documents, TEXT_RULES};

/// States hold these keys, so they never change. None of them takes a pass over the tokens.
#[derive(Serialize)]
pub struct Identity {
    documents: usize,
    tokens: u64,
    /// The fingerprint, where the receipts give it. Views and other tools' files have `lengths` instead.
    content: Option<String>,
    /// For a view: stands for which documents of which shards it takes.
    selection: Option<String>,
    /// The same for a join of views with common shards. Its states from before those were merged have `selection`.
    #[serde(skip_serializing_if = "Option::is_none")]
    merged_selection: Option<String>,
    lengths: Option<String>,
    /// The fingerprint of a few documents. For a `JsonlDataset`, the rules that made them follow after a slash.
    sample: String,
    /// Stands for which documents belong together.
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<String>,
}

impl Documents {
    /// Describes these documents for a saved state, so that a resume on other data is refused. It reads `sample_size`
    /// of them, spread evenly, and the groups if `with_groups`.
    pub fn identity(&self, sample_size: usize, with_groups: bool) -> Result<Identity> {
        let content = self.known_fingerprint();
        let step = self.count() / sample_size.max(1) + 1;
        let sampled: Vec<i64> = (0..self.count() as i64).step_by(step).take(sample_size).collect();
        let number = if self.provenance.history.chats.is_empty() { TEXT_RULES } else { CHAT_RULES };
        let rules = if self.is_cached() { format!("/{number}") } else { String::new() };
        let groups = with_groups.then(|| self.group_offsets()).transpose()?;
        let selection = self.selection_fingerprint();
        let (selection, merged_selection) = if self.has_merged_shards { (None, selection) } else { (selection, None) };
        Ok(Identity {
            documents: self.count(),
            tokens: self.tokens()?,
            selection,
            merged_selection,
            lengths: if content.is_none() { Some(self.summarize_lengths()?.1) } else { None },
            content,
            sample: self.select(&sampled)?.fingerprint()? + &rules,
            groups: groups.map(|offsets| fingerprint(bytemuck::cast_slice(&offsets))),
        })
    }

    /// Counts the tokens. Whole stores know their number, and of anything else all lengths are read.
    pub fn tokens(&self) -> Result<u64> {
        match self.known_fingerprint() {
            Some(_) => Ok(self.shards.iter().map(|shard| shard.tokens.count()).sum()),
            None => Ok(self.summarize_lengths()?.0),
        }
    }

    /// The number of tokens, and a hash of all lengths that does not depend on the shards.
    fn summarize_lengths(&self) -> Result<(u64, String)> {
        if let Some(known) = self.lengths_summary.get() {
            return Ok(known.clone());
        }
        let mut tokens = 0;
        let mut hash = twox_hash::XxHash3_64::new();
        self.lengths_in_parts(|lengths| {
            tokens += lengths.iter().sum::<i64>() as u64;
            hash.write(bytemuck::cast_slice(lengths));
            Ok(())
        })?;
        Ok(self.lengths_summary.get_or_init(|| (tokens, format!("{:016x}", hash.finish()))).clone())
    }

    /// The digest of all documents in the shards. Other tools' files have none.
    fn digest_from_receipts(&self) -> Option<Digest> {
        self.shards.iter().map(|shard| shard.content).collect()
    }

    /// For each shard, a name that the same shard has in every store and view, and its number of documents. The name
    /// begins with `content` only if it stands for the shard's ids and masks.
    pub fn shard_names(&self) -> Vec<(String, u64)> {
        let name = |shard: &Arc<Shard>| match (shard.content, shard.tokens.blob.path()) {
            (_, path) if path.name() == "<memory>" => format!("memory {:p}", Arc::as_ptr(shard)),
            // Two shards of one store are different ones even if they are equal, or its sharding would matter.
            (Some(digest), path) => format!("content {} {}", digest.fingerprint(), path.name()),
            (None, path) => format!("file {path} {}", shard.documents()),
        };
        self.shards.iter().map(|shard| (name(shard), shard.documents())).collect()
    }

    /// For a view, the index of each of its documents among those of all its shards.
    pub fn stored_indices(&self) -> Option<&[u64]> {
        self.selection.as_deref().map(Vec::as_slice)
    }

    /// The content fingerprint, where the shards' receipts give it.
    pub fn known_fingerprint(&self) -> Option<String> {
        self.digest_from_receipts().filter(|_| !self.is_view()).map(Digest::fingerprint)
    }

    fn selection_fingerprint(&self) -> Option<String> {
        let taken = fingerprint(bytemuck::cast_slice(self.selection.as_ref()?));
        Some(fingerprint(serde_json::json!([self.digest_from_receipts(), taken]).to_string().as_bytes()))
    }

    /// Hashes all ids, lengths and masks, unless the receipts or an earlier call have done so.
    pub fn fingerprint(&self) -> Result<String> {
        if let Some(known) = self.fingerprint.get().cloned().or_else(|| self.known_fingerprint()) {
            return Ok(known);
        }
        cancel::begin_pass(self.count());
        let digests =
            self.visit(|digest: &mut Digest, _, _, contents| digest.push_document(&contents.ids, contents.mask()))?;
        let found = Digest::from_iter(digests).fingerprint();
        Ok(self.fingerprint.get_or_init(|| found).clone())
    }
}
