//! Builds one training row from its pieces.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use tokpack_io::{Result, parallel};
use tokpack_store::Documents;
use tokpack_store::read_ahead::Excerpt;

use super::{Arrays, Excluded, Options, Passage, Terminator, is_cut};

/// The label of a token that is not trained.
pub const IGNORED: i64 = -100;
/// Attention over padding costs the square of its length, so padding comes in short segments.
const PADDING_SEGMENT: usize = 256;
/// What a token costs apart from attention, counted in pairs of tokens that attend. It is that of Llama 3 8B.
pub const TOKEN_COST: u64 = 57_000;

#[derive(Clone, Copy, Deserialize)]
pub struct RowOptions {
    pub pad_id: i64,
    pub separate_documents: bool,
}

/// One passage of one document, as it lies in a row.
pub struct Segment {
    pub passage: Passage,
    /// Where in the row it starts.
    pub start: usize,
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

/// What the rows of some documents have in common.
pub struct RowFiller {
    pub documents: Arc<Documents>,
    pub layout: Options,
    options: RowOptions,
    has_trees: bool,
    terminator: Option<Terminator>,
}

impl RowFiller {
    pub fn new(documents: Arc<Documents>, layout: Options, options: RowOptions) -> Result<Self> {
        let terminator = layout.overflow.terminator(documents.vocabulary.eos_id)?;
        let has_trees = layout.has_trees(&documents);
        Ok(Self { documents, layout, options, has_trees, terminator })
    }

    pub fn seq_len(&self) -> usize {
        self.layout.seq_len as usize
    }

    #[inline]
    pub fn row<'a>(&'a self, arrays: Arrays<'a>, pack: usize) -> Row<'a> {
        Row { filler: self, arrays, pack, excluded: None }
    }

    /// A row that is all padding.
    pub fn empty_row(&self) -> Row<'_> {
        self.row(Arrays { offsets: &[0, 0], documents: &[], starts: &[], lengths: &[] }, 0)
    }

    /// Whether a piece that ends at `end` was truncated. Documents that share a row may be cut before `seq_len`.
    #[inline]
    fn is_cut(&self, end: usize, length: usize) -> bool {
        if self.has_trees { end < length } else { is_cut(end, length, self.seq_len()) }
    }

    /// The BOS for a piece that begins with the last token of the piece before it.
    #[inline]
    fn repeated_bos(&self, passage: &Passage) -> Option<u32> {
        self.layout.repeat_bos.filter(|_| passage.start > 0 && !self.has_trees)
    }

    /// Fills what follows the first `at` tokens of a row with padding.
    fn pad(&self, rest: RowBuffers, at: usize) {
        rest.input_ids.fill(self.options.pad_id);
        rest.labels.fill(IGNORED);
        if self.options.separate_documents {
            let segment = PADDING_SEGMENT.max(self.layout.align as usize);
            for positions in rest.position_ids.chunks_mut(segment) {
                count_up(positions, 0);
            }
        } else {
            count_up(rest.position_ids, at)
        }
    }
}

/// One pack, with the documents that it draws on.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    filler: &'a RowFiller,
    arrays: Arrays<'a>,
    pack: usize,
    /// What it leaves out, and its position in the run.
    excluded: Option<(&'a Excluded, u64)>,
}

impl<'a> Row<'a> {
    /// What it has of each document.
    #[inline]
    pub fn passages(self) -> impl Iterator<Item = Passage> + 'a {
        let layout = &self.filler.layout;
        // A branch takes over the tokens that it had left to a document which is now excluded.
        let mut lowest_excluded = u32::MAX;
        self.arrays.passages(self.pack, layout.may_have_gaps()).filter_map(move |mut passage| {
            if self.excluded.is_some_and(|(excluded, row)| excluded.has(passage.document, row)) {
                lowest_excluded = lowest_excluded.min(if layout.share_prefix { passage.start } else { u32::MAX });
                return None;
            }
            passage.start = passage.start.min(std::mem::replace(&mut lowest_excluded, u32::MAX));
            Some(passage)
        })
    }

    /// Each piece's document and tokens, as a plan lists them.
    pub fn pieces(self) -> impl Iterator<Item = (usize, Range<usize>)> + 'a {
        self.passages().flat_map(|passage| passage.pieces().map(move |piece| (passage.document, piece)))
    }

    /// The row without the pieces that are excluded at that position. Padding takes their room.
    pub fn without(self, excluded: &'a Excluded, position: u64) -> Self {
        Self { excluded: Some((excluded, position)), ..self }
    }

    /// Stands for the time that a model takes for the row.
    pub fn cost(self) -> u64 {
        let (mut tokens, mut attention) = (0, 0);
        for passage in self.passages() {
            let seen = match (self.filler.layout.share_prefix, self.filler.options.separate_documents) {
                (true, _) => passage.start.into(),
                (false, true) => 0,
                (false, false) => tokens,
            };
            attention += (seen + passage.length() as u64).pow(2) - seen.pow(2);
            tokens += passage.length() as u64;
        }
        TOKEN_COST * tokens + attention
    }

    /// What the row reads.
    pub fn excerpts(self) -> impl Iterator<Item = Excerpt<'a>> {
        let later = self.passages().filter(move |passage| self.filler.repeated_bos(passage).is_some());
        let pieces = self.pieces().chain(later.map(|passage| (passage.document, 0..1)));
        pieces.map(move |(index, tokens)| Excerpt { documents: &self.filler.documents, index, tokens })
    }

    /// Returns where the row's last piece ends, alignment included.
    pub fn fill(self, row: RowBuffers) -> Result<usize> {
        tokpack_io::simd::vectorized(
            #[inline(always)]
            || self.fill_portable(row),
        )
    }

    /// The work is almost all stores, so wider vectors are what makes it faster.
    #[inline(always)]
    fn fill_portable(self, row: RowBuffers) -> Result<usize> {
        let filler = self.filler;
        let align = filler.layout.align as usize;
        let separate = filler.options.separate_documents;
        let share_prefix = filler.layout.share_prefix;
        let mut at = 0;
        for passage in self.passages() {
            let (index, piece) = (passage.document, passage.own());
            let document = filler.documents.get(index)?;
            let end = at + passage.length();
            let (context, ids) = row.input_ids[at..end].split_at_mut(passage.length() - piece.len());
            let labels = &mut row.labels[end - piece.len()..end];
            document.read(piece.start, ids)?;
            if !context.is_empty() {
                let (head, latest) = context.split_at_mut(passage.head().len());
                document.read(passage.head().start, head)?;
                document.read(passage.body().start, latest)?;
            }
            let repeated_bos = filler.repeated_bos(&passage);
            if let Some(bos) = repeated_bos {
                let mut first = [0];
                document.read(0, &mut first)?;
                if first == [i64::from(bos)] {
                    ids[0] = first[0];
                }
            }
            let mask = document.mask(piece.clone())?;
            if let Some(terminator) = filler.terminator
                && filler.is_cut(piece.end, document.length())
            {
                terminator.of(&filler.documents, index).end(ids, mask.as_deref().unwrap_or_default());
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
            row.labels[at..end - piece.len()].fill(IGNORED);
            if separate || at == 0 || repeated_bos.is_some() {
                row.labels[at] = IGNORED;
            }
            let aligned = if align == 1 { end } else { end.next_multiple_of(align) };
            row.input_ids[end..aligned].fill(filler.options.pad_id);
            row.labels[end..aligned].fill(IGNORED);
            let first_position = match (share_prefix, separate) {
                (true, _) => passage.start as usize,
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
        filler.pad(rest, at);
        Ok(at)
    }

    /// Appends the lengths of its pieces, alignment included, and then of its stretches of padding.
    pub fn attention_lengths(self, lengths: &mut Vec<i32>) {
        let align = self.filler.layout.align as usize;
        let mut rest = self.filler.seq_len();
        if !self.filler.options.separate_documents {
            lengths.push(rest as i32);
            return;
        }
        for passage in self.passages() {
            lengths.push(passage.length().next_multiple_of(align) as i32);
            rest -= passage.length().next_multiple_of(align);
        }
        lengths.extend(parallel::ranges(rest, PADDING_SEGMENT.max(align)).map(|padding| padding.len() as i32));
    }

    /// Shows `take` each segment, in order. It reads no tokens.
    pub fn segments(self, mut take: impl FnMut(Segment)) -> Result<()> {
        let RowFiller { documents, layout, options, .. } = self.filler;
        let has_masks = documents.has_masks();
        let mut start = 0;
        for passage in self.passages() {
            let own = passage.own();
            let hides_first = options.separate_documents || start == 0 || self.filler.repeated_bos(&passage).is_some();
            let predicted = own.start + usize::from(hides_first && own.len() == passage.length())..own.end;
            let mask = if has_masks { documents.get(passage.document)?.mask(predicted.clone())? } else { None };
            let targets = mask.map_or(predicted.len(), |mask| mask.iter().filter(|&&trained| trained != 0).count());
            take(Segment { passage, start, targets });
            start += passage.length().next_multiple_of(layout.align as usize);
        }
        Ok(())
    }

    /// How many of its labels are trained.
    pub fn targets(self) -> Result<u64> {
        let mut targets = 0;
        self.segments(|segment| targets += segment.targets as u64)?;
        Ok(targets)
    }

    /// Appends the numbers of each segment, as `tokpack._pack.segments.Segments` lists them.
    pub fn describe(self, row: usize, source: usize, table: &mut Vec<i64>) -> Result<()> {
        self.segments(|Segment { passage, start, targets }| {
            let (head, body) = (passage.head(), passage.body());
            let in_the_row = [row, source, passage.document, start, passage.length(), targets];
            table
                .extend(in_the_row.into_iter().chain([head.start, head.len(), body.start]).map(|number| number as i64));
        })
    }
}

#[inline(always)]
fn count_up(positions: &mut [i64], first: usize) {
    for (index, position) in positions.iter_mut().enumerate() {
        *position = (first + index) as i64;
    }
}
