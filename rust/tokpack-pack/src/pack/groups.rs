//! Packs whole groups. Each tree is packed as if it were one document of its size, and then gives way to its branches.

use tokpack_io::{Error, Result};
use tokpack_store::Documents;

use super::builder::{Builder, Sink};
use super::spool::SpillDir;
use super::trees::{Branch, Trees};
use super::{Binding, Options, Overflow, Plan, Strategy};

impl Options {
    /// Whether these documents are packed in whole groups.
    pub fn has_trees(&self, documents: &Documents) -> bool {
        documents.has_pairs() || self.share_prefix
    }

    /// The options under which each tree is packed as one document.
    pub(super) fn for_trees(self) -> Self {
        let max_trees = self.max_documents.map(|documents| documents / 2);
        Self { share_prefix: false, overflow: Overflow::Error, max_documents: max_trees, ..self }
    }

    /// Fails for options that can never work, would part a pair, or have no meaning for a tree.
    pub fn check_for_groups(&self, has_pairs: bool, has_groups: bool) -> Result<()> {
        self.check()?;
        let groups = if has_pairs { "pairs" } else { "documents that share a prefix" };
        let fault = match self {
            _ if !has_pairs && !self.share_prefix => return Ok(()),
            _ if !has_groups => {
                "share_prefix needs documents in groups, from shape=\"preference\" or split_turns=True".into()
            }
            Self { strategy: Strategy::Concat, .. } => {
                format!("strategy=\"concat\" would part {groups}. Choose best-fit, tight or next-fit")
            }
            Self { overflow: Overflow::Split, .. } => {
                format!("overflow=\"split\" would part {groups}. Choose drop, truncate, terminate or error")
            }
            Self { share_prefix: true, align: 2.., .. } => "share_prefix leaves no gaps, so it takes no align".into(),
            Self { max_documents: Some(1), .. } if has_pairs => {
                "max_documents=1 would part pairs. With 2, each row has one pair".into()
            }
            Self { max_documents: Some(_), .. } if !has_pairs => {
                "a tree has any number of turns, so share_prefix takes no max_documents here".into()
            }
            _ => return Ok(()),
        };
        Err(Error::argument(fault))
    }
}

/// Packs pairs or turns that must share a row: each tree of them is packed as one item, and then expanded.
pub(super) fn pack(
    scratch: Option<SpillDir>,
    lengths: &[i64],
    documents: &Documents,
    options: Options,
) -> Result<Plan> {
    let Trees { branches, stats } = Trees::of(documents, options)?;
    let sizes: Vec<i64> = branches.iter().map(|branch| branch.tree_size.into()).collect();
    let packed_trees = super::pack_in(scratch, &sizes, None, options.for_trees())?;

    let arrays = packed_trees.arrays()?;
    if arrays.packs() == 0 && stats.tokens_in > 0 {
        return Err(stats.nothing_to_learn(stats.documents_dropped - stats.documents_untrained, options.seq_len));
    }
    let mut builder = Builder::new(stats.documents - stats.documents_dropped, scratch)?;
    for pack in 0..arrays.packs() {
        for (root, _) in arrays.pack(pack) {
            let tree = (root..branches.len()).take_while(|&index| index == root || branches[index].tree_size == 0);
            for index in tree.filter(|&index| branches[index].end > 0) {
                let Branch { start, end, .. } = branches[index];
                builder.push(index, start, end - start);
            }
        }
        builder.end_pack();
        builder.status()?;
    }
    let mut plan = Plan::new(builder.seal()?, options, Binding::of_trees(lengths, documents, &branches), stats);
    plan.header.stats.lower_bound = packed_trees.header.stats.lower_bound;
    Ok(plan)
}
