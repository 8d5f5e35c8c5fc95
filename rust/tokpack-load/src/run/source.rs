//! Goes through one source again and again, each time in a new order, and packs it a window at a time.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokpack_io::{Error, Result};
use tokpack_pack::random::RngKey;
use tokpack_pack::{Options, PackedSpans, Row, RowFiller, RowOptions, Span};
use tokpack_store::Documents;

/// A window has at least this many units, so that a batch draws on many.
const WINDOW_UNITS: u64 = 2048;
/// And at least about this many rows, since its last row is half empty.
const WINDOW_ROWS: u64 = 192;
/// In a source of fewer windows than this, the same documents often share one again.
const FEW_WINDOWS: u64 = 8;

/// What the streams of random numbers are for.
const ORDER: u64 = 0;
const PACKING: u64 = 1;

#[derive(Deserialize)]
pub struct SourceSettings {
    /// Keeps its order apart from that of other sources.
    stream: u64,
    tokens: u64,
    /// Their `seq_len` gives way to each stage's.
    packing: Options,
    rows: RowOptions,
}

/// What is shuffled as one.
enum Units {
    Documents,
    Pairs,
    /// Where each group starts, and where the last ends.
    Groups(Vec<usize>),
}

pub struct Source {
    documents: Arc<Documents>,
    settings: SourceSettings,
    key: RngKey,
    units: Units,
    /// How many things a pass shuffles: documents, or the pairs or groups that must stay together.
    pub(super) unit_count: u64,
}

/// Names a window.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WindowId {
    pub pass: u64,
    /// How many units of the pass the windows before it have.
    pub first: u64,
    /// The lengths at which it was packed before, each with the rows that were taken.
    pub earlier: Vec<(u32, u32)>,
    pub seq_len: u32,
}

impl WindowId {
    /// Whether it holds what `other` left when the length changed.
    fn follows_from(&self, other: &Self) -> bool {
        let before = self.earlier.split_last().map(|(&(seq_len, _), earlier)| (seq_len, earlier));
        (self.pass, self.first) == (other.pass, other.first) && before == Some((other.seq_len, &other.earlier))
    }
}

pub struct Window {
    pub place: WindowId,
    /// How many units of the pass it and the windows before it have.
    pub end: u64,
    pub packed: PackedSpans,
    pub filler: RowFiller,
}

impl Window {
    #[inline]
    pub fn row(&self, pack: usize) -> Row<'_> {
        self.filler.row(self.packed.arrays(), pack)
    }
}

impl Source {
    pub fn new(documents: Arc<Documents>, settings: SourceSettings, seed: u64) -> Result<Self> {
        settings.packing.check()?;
        settings.packing.check_for_groups(documents.has_pairs(), documents.has_groups())?;
        // What is wrong with the rows' options shows now, and not in the stage that first draws on it.
        RowFiller::new(documents.clone(), settings.packing, settings.rows)?;
        let (units, unit_count) = if documents.has_pairs() {
            (Units::Pairs, documents.count() / 2)
        } else if settings.packing.share_prefix {
            let offsets = documents.group_offsets()?;
            let count = offsets.len() - 1;
            (Units::Groups(offsets), count)
        } else {
            (Units::Documents, documents.count())
        };
        let key = RngKey::new(seed, &[settings.stream]);
        Ok(Self { documents, settings, key, units, unit_count: unit_count as u64 })
    }

    pub(super) fn is_remote(&self) -> bool {
        self.documents.is_remote()
    }

    fn window_units(&self, seq_len: u32) -> u64 {
        let room = u128::from(WINDOW_ROWS * u64::from(seq_len));
        let for_rows = (room * u128::from(self.unit_count)).div_ceil(self.settings.tokens.max(1).into());
        self.settings.packing.window.unwrap_or(WINDOW_UNITS.max(for_rows.min(u64::MAX.into()) as u64))
    }

    /// About how many rows a window has.
    pub(super) fn window_rows(&self, seq_len: u32) -> u64 {
        let share = (self.window_units(seq_len) as f64 / self.unit_count as f64).min(1.0);
        (share * self.settings.tokens as f64 / f64::from(seq_len)) as u64 + 1
    }

    /// The window that begins after `end` units of a pass.
    pub(super) fn place_after(&self, pass: u64, end: u64, seq_len: u32) -> WindowId {
        let (pass, first) = if end < self.unit_count { (pass, end) } else { (pass + 1, 0) };
        WindowId { pass, first, earlier: Vec::new(), seq_len }
    }

    /// The window after this one, if that is known before this one is packed.
    pub(super) fn next_place(&self, place: &WindowId) -> Option<WindowId> {
        let end = place.first.saturating_add(self.window_units(place.seq_len));
        place.earlier.is_empty().then(|| self.place_after(place.pass, end, place.seq_len))
    }

    /// Packs a window. `at_hand` is any other, which saves work if it is the same one before the length changed.
    pub(super) fn window(&self, place: &WindowId, at_hand: Option<&Window>) -> Result<Window> {
        if let Some(before) = at_hand.filter(|window| place.follows_from(&window.place)) {
            return self.pack(place.clone(), Some(before));
        }
        let mut before = None;
        for (depth, &(seq_len, _)) in place.earlier.iter().enumerate() {
            let earlier = WindowId { earlier: place.earlier[..depth].into(), seq_len, ..*place };
            before = Some(self.pack(earlier, before.as_ref())?);
        }
        self.pack(place.clone(), before.as_ref())
    }

    /// Packs what is left of the window `before`, with as many of the next units as make a window.
    fn pack(&self, place: WindowId, before: Option<&Window>) -> Result<Window> {
        let (mut spans, first) = match before.zip(place.earlier.last()) {
            Some((before, &(_, taken))) => (before.packed.left_after(taken as usize), before.end),
            None => (Vec::new(), place.first),
        };
        let size = self.window_units(place.seq_len);
        let end = self.unit_count.min(first.saturating_add(size.saturating_sub(spans.len() as u64)));
        let units = self.key.with(ORDER).with(place.pass).permute_on_grid(first..end, self.unit_count);
        let mut documents = Vec::with_capacity(units.len());
        units.into_iter().for_each(|unit| documents.extend(self.documents_of(unit as usize)));
        spans.reserve(documents.len());
        for (length, document) in self.documents.lengths_at(&documents)?.into_iter().zip(documents) {
            if length > i32::MAX as usize {
                return Err(Error::argument(format!("document {document} has over 2^31 - 1 tokens")));
            }
            spans.push(Span { document, start: 0, end: length as u32 });
        }

        let options = Options { seq_len: place.seq_len, ..self.settings.packing };
        let key = self.key.with(PACKING).with(place.pass).with(place.first).with(place.earlier.len() as u64);
        let is_few = self.unit_count / FEW_WINDOWS < size;
        Ok(Window {
            packed: PackedSpans::new(&self.documents, &spans, options, key, is_few)?,
            filler: RowFiller::new(self.documents.clone(), options, self.settings.rows)?,
            place,
            end,
        })
    }

    #[inline]
    fn documents_of(&self, unit: usize) -> Range<usize> {
        match &self.units {
            Units::Documents => unit..unit + 1,
            Units::Pairs => 2 * unit..2 * unit + 2,
            Units::Groups(offsets) => offsets[unit]..offsets[unit + 1],
        }
    }
}
