//! Builds training rows from a plan and its documents.

use std::sync::Arc;

use serde::Deserialize;

use super::{Plan, Terminator, is_cut};
use crate::store::Documents;
use crate::{Result, parallel};

/// The label of a token that is not trained.
pub const IGNORED: i64 = -100;
/// Attention over padding costs the square of its length, so padding comes in short segments.
const PADDING_SEGMENT: usize = 256;
/// Less than this is not worth a thread.
const TASK_TOKENS: usize = 1 << 18;

#[derive(Clone, Copy, Deserialize)]
pub struct RowOptions {
    pub pad_id: i64,
    pub separate_documents: bool,
}

/// Fills rows from a plan and its documents.
pub struct RowBuilder {
    pub documents: Arc<Documents>,
    pub plan: Arc<Plan>,
    options: RowOptions,
    terminator: Option<Terminator>,
}

/// One piece of one document, as it lies in a row.
pub struct Segment {
    pub document: usize,
    /// Where in the row it starts.
    pub start: usize,
    /// Its tokens, without the padding that aligns the next.
    pub length: usize,
    /// How many of its labels are trained.
    pub targets: usize,
}

/// The three arrays of one row, or of several rows back to back.
pub struct RowBuffers<'a> {
    pub input_ids: &'a mut [i64],
    pub labels: &'a mut [i64],
    pub position_ids: &'a mut [i64],
}

impl<'a> RowBuffers<'a> {
    pub fn thirds(whole: &'a mut [i64]) -> Self {
        let (input_ids, rest) = whole.split_at_mut(whole.len() / 3);
        let (labels, position_ids) = rest.split_at_mut(input_ids.len());
        Self { input_ids, labels, position_ids }
    }

    pub fn chunks(self, tokens: usize) -> impl ExactSizeIterator<Item = RowBuffers<'a>> + Send {
        let chunks = self
            .input_ids
            .chunks_mut(tokens)
            .zip(self.labels.chunks_mut(tokens))
            .zip(self.position_ids.chunks_mut(tokens));
        chunks.map(|((input_ids, labels), position_ids)| RowBuffers { input_ids, labels, position_ids })
    }
}

impl RowBuilder {
    pub fn new(documents: Arc<Documents>, plan: Arc<Plan>, options: RowOptions) -> Result<Self> {
        let terminator = plan.header.options.overflow.terminator(documents.vocabulary.eos_id)?;
        Ok(Self { documents, plan, options, terminator })
    }

    pub fn seq_len(&self) -> usize {
        self.plan.header.options.seq_len as usize
    }

    pub fn count(&self) -> usize {
        self.plan.header.stats.packs as usize
    }

    /// Fills a row for each of `packs`, on all cores if there are many.
    pub fn fill_many(&self, packs: &[i64], buffers: RowBuffers) -> Result<()> {
        let rows = TASK_TOKENS.div_ceil(self.seq_len());
        let threads = if packs.len() > rows { parallel::available_threads() } else { 1 };
        let tasks = packs.chunks(rows).zip(buffers.chunks(rows * self.seq_len()));
        parallel::try_map(tasks, threads, |(packs, buffers)| {
            packs
                .iter()
                .zip(buffers.chunks(self.seq_len()))
                .try_for_each(|(&pack, row)| self.fill(pack as usize, row).map(drop))
        })?;
        Ok(())
    }

    /// Returns where the row's last piece ends, alignment included.
    #[allow(unsafe_code)]
    pub fn fill(&self, pack: usize, row: RowBuffers) -> Result<usize> {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
            fn with_avx512(rows: &RowBuilder, pack: usize, row: RowBuffers) -> Result<usize> {
                rows.fill_portable(pack, row)
            }
            #[target_feature(enable = "avx2")]
            fn with_avx2(rows: &RowBuilder, pack: usize, row: RowBuffers) -> Result<usize> {
                rows.fill_portable(pack, row)
            }
            if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
                // SAFETY: the processor has these parts of AVX-512, as checked above, and they imply the foundation.
                return unsafe { with_avx512(self, pack, row) };
            }
            if is_x86_feature_detected!("avx2") {
                // SAFETY: the processor has AVX2, as checked above.
                return unsafe { with_avx2(self, pack, row) };
            }
        }
        self.fill_portable(pack, row)
    }

    /// The work is almost all stores, so wider vectors are what makes it faster.
    #[inline(always)]
    fn fill_portable(&self, pack: usize, row: RowBuffers) -> Result<usize> {
        let align = self.plan.header.options.align as usize;
        let separate = self.options.separate_documents;
        let share_prefix = self.plan.header.options.share_prefix;
        let mut at = 0;
        for (index, piece) in self.plan.pack(pack)? {
            let document = self.documents.get(index)?;
            let end = at + piece.len();
            let ids = &mut row.input_ids[at..end];
            let labels = &mut row.labels[at..end];
            document.read(piece.start, ids)?;
            let mask = document.mask(piece.clone())?;
            if let Some(terminator) = self.terminator
                && self.is_cut(piece.end, document.length())
            {
                terminator.of(&self.documents, index).end(ids, mask.as_deref().unwrap_or_default());
            }
            match mask {
                None => labels.copy_from_slice(ids),
                Some(mask) => {
                    let labelled =
                        ids.iter().zip(&*mask).map(|(&id, &trained)| if trained != 0 { id } else { IGNORED });
                    for (label, value) in labels.iter_mut().zip(labelled) {
                        *label = value;
                    }
                }
            }
            if separate || at == 0 {
                labels[0] = IGNORED;
            }
            let aligned = if align == 1 { end } else { end.next_multiple_of(align) };
            row.input_ids[end..aligned].fill(self.options.pad_id);
            row.labels[end..aligned].fill(IGNORED);
            let first_position = match (share_prefix, separate) {
                (true, _) => piece.start,
                (false, true) => 0,
                (false, false) => at,
            };
            count_up(&mut row.position_ids[at..aligned], first_position);
            at = aligned;
        }
        let rest = RowBuffers {
            input_ids: &mut row.input_ids[at..],
            labels: &mut row.labels[at..],
            position_ids: &mut row.position_ids[at..],
        };
        self.pad(rest, at);
        Ok(at)
    }

    /// The two sides of a pair are cut to fit one row together, so either may end anywhere.
    #[inline]
    fn is_cut(&self, end: usize, length: usize) -> bool {
        if self.plan.header.binding.has_trees() { end < length } else { is_cut(end, length, self.seq_len()) }
    }

    /// Fills what follows the first `at` tokens of a row with padding.
    pub fn pad(&self, rest: RowBuffers, at: usize) {
        rest.input_ids.fill(self.options.pad_id);
        rest.labels.fill(IGNORED);
        if self.options.separate_documents {
            let segment = PADDING_SEGMENT.max(self.plan.header.options.align as usize);
            for positions in rest.position_ids.chunks_mut(segment) {
                count_up(positions, 0);
            }
        } else {
            count_up(rest.position_ids, at)
        }
    }

    /// Appends the lengths of a row's pieces, alignment included, and then of its stretches of padding.
    /// With no `pack`, the row is all padding.
    pub fn attention_lengths(&self, pack: Option<usize>, lengths: &mut Vec<i32>) -> Result<()> {
        let align = self.plan.header.options.align as usize;
        let mut rest = self.seq_len();
        if !self.options.separate_documents {
            lengths.push(rest as i32);
            return Ok(());
        }
        for (_, piece) in pack.map(|pack| self.plan.pack(pack)).transpose()?.into_iter().flatten() {
            lengths.push(piece.len().next_multiple_of(align) as i32);
            rest -= piece.len().next_multiple_of(align);
        }
        lengths.extend(parallel::ranges(rest, PADDING_SEGMENT.max(align)).map(|padding| padding.len() as i32));
        Ok(())
    }

    /// Shows `take` each piece of a row, in order. It reads no tokens.
    pub fn pieces(&self, pack: usize, mut take: impl FnMut(Segment)) -> Result<()> {
        let align = self.plan.header.options.align as usize;
        let has_masks = self.documents.has_masks();
        let mut start = 0;
        for (document, piece) in self.plan.pack(pack)? {
            let predicted = piece.start + usize::from(self.options.separate_documents || start == 0)..piece.end;
            let mask = if has_masks { self.documents.get(document)?.mask(predicted.clone())? } else { None };
            let targets = mask.map_or(predicted.len(), |mask| mask.iter().filter(|&&trained| trained != 0).count());
            take(Segment { document, start, length: piece.len(), targets });
            start += piece.len().next_multiple_of(align);
        }
        Ok(())
    }

    /// Appends six numbers for each piece: `row`, `source`, and then the fields of its [`Segment`].
    pub fn describe(&self, pack: usize, row: usize, source: usize, table: &mut Vec<i64>) -> Result<()> {
        self.pieces(pack, |Segment { document, start, length, targets }| {
            table.extend([row, source, document, start, length, targets].map(|number| number as i64));
        })
    }
}

#[inline(always)]
fn count_up(positions: &mut [i64], first: usize) {
    for (index, position) in positions.iter_mut().enumerate() {
        *position = (first + index) as i64;
    }
}
