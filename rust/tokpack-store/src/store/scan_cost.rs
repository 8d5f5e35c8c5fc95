//! Compares stored boundaries with those that a trainer would find by a scan for EOS.

use serde::Serialize;
use tokpack_io::Result;

use super::Vocabulary;
use super::foreign::scan_array;
use super::shard::Shard;

/// What a trainer would get wrong if it searched each file for EOS.
#[derive(Default, Serialize)]
pub struct ScanCost {
    /// Documents at whose end the scan finds no boundary.
    pub documents_unterminated: u64,
    /// Documents inside which it finds one.
    pub documents_cut: u64,
    /// Documents that it joins to the one before, and their tokens.
    pub documents_fused: u64,
    pub tokens_fused: u64,
    /// What follows a file's last boundary. With a `seq_len`, also what is lost when each document
    /// that the scan finds is cut to it, and would have been kept on the stored boundaries.
    pub documents_lost: u64,
    pub tokens_lost: u64,
    /// The first few unterminated documents.
    pub examples: Vec<u64>,
}

/// Adds to `cost` what a trainer would cut, fuse or lose if it found this shard's documents by their EOS.
pub(super) fn compare_with_scan(
    shard: &Shard,
    lengths: &[i64],
    vocabulary: &Vocabulary,
    seq_len: u64,
    first: u64,
    cost: &mut ScanCost,
) -> Result<()> {
    const MAX_EXAMPLES: usize = 20;
    let tokens = &shard.tokens;
    let mut last = [-1];
    let mut found = scan_array(tokens, vocabulary)?;
    if let Some(at) = tokens.count().checked_sub(1) {
        tokens.dtype.widen(&tokens.bytes(at..at + 1)?, &mut last);
        // Trainers drop an unterminated tail.
        found.truncate(found.len() - usize::from(Some(last[0]) != vocabulary.eos_id.map(i64::from)));
    }
    // The scanned document that the current token is in.
    let mut current = 0;
    let mut span = 0..0;
    for (&length, number) in lengths.iter().zip(0..) {
        span = span.end..span.end + length as u64;
        if span.is_empty() {
            continue;
        }
        let is_fused = found[current] < span.start;
        let kept_end = span.end.min(span.start.saturating_add(seq_len));
        let mut kept = 0;
        let mut inner_ends = 0;
        while let Some(&end) = found.get(current + 1) {
            let survives =
                found[current].max(span.start)..end.min(found[current].saturating_add(seq_len)).min(kept_end);
            kept += survives.end.saturating_sub(survives.start);
            inner_ends += u64::from(end < span.end);
            current += usize::from(end <= span.end);
            if end >= span.end {
                break;
            }
        }
        if found[current] != span.end {
            cost.documents_unterminated += 1;
            if cost.examples.len() < MAX_EXAMPLES {
                cost.examples.push(first + number);
            }
        }
        cost.documents_cut += u64::from(inner_ends > 0);
        cost.documents_fused += u64::from(is_fused);
        cost.tokens_fused += if is_fused { span.end - span.start } else { 0 };
        cost.documents_lost += u64::from(kept == 0);
        cost.tokens_lost += kept_end - span.start - kept;
    }
    Ok(())
}
