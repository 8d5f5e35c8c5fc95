//! Counts how much of some documents reaches rows of one length, without packing them.

use tokpack_io::Result;
use tokpack_store::Documents;

use super::pieces::Cutter;
use super::trees::Trees;
use super::{Options, Usage};

/// Counts the tokens that rows would hold and drop. Fails as packing would, for a document that is too long under `overflow="error"`.
pub fn usable(documents: &Documents, options: Options) -> Result<Usage> {
    if options.has_trees(documents) {
        let Trees { branches, stats } = Trees::of(documents, options)?;
        let tokens = branches.iter().map(|branch| u64::from(branch.end - branch.start)).sum();
        return Ok(Usage { tokens, dropped: stats.tokens_in - stats.tokens_saved - tokens, saved: stats.tokens_saved });
    }
    let mut usable = Usage::default();
    let mut first = 0;
    documents.lengths_in_parts(|lengths| {
        let end = first + lengths.len() as i64;
        let masked = documents.has_masks().then(|| documents.select(&Vec::from_iter(first..end))).transpose()?;
        let cutter = Cutter::numbered_from(first as usize, lengths, masked.as_ref(), options)?;
        let kept: u64 = (0..lengths.len()).map(|index| u64::from(cutter.kept(index))).sum();
        let tokens = kept - cutter.stats.tokens_untrained;
        usable.tokens += tokens;
        usable.dropped += cutter.stats.tokens_in - tokens;
        first = end;
        Ok(())
    })?;
    Ok(usable)
}
