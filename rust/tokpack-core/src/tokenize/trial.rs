//! Tries a job's first records without encoding them, and refuses at once all that they leave open.

use std::mem::discriminant;

use tokpack_encode::ControlStrings;

use super::{Encoding, RecordEncoder, Scratch, Shape};
use crate::counts::Counts;
use crate::error::RecordPosition;
use crate::input::{Block, Budget, Part, Question, Stream, look_ahead_in, position_of};
use crate::{Error, Reason, Result};

/// A trial ends after the first of these many records or, once it has the fewest, bytes.
const MAX_RECORDS: u64 = 1000;
const ENOUGH_BYTES: usize = 1 << 20;
const FEWEST_RECORDS: u64 = 100;
const MAX_BYTES: usize = 32 << 20;
/// If more than one in this many records have a control string, those may be there on purpose.
const RECORDS_FOR_A_STRAY: u64 = 100;

/// What a [`Session`](super::records::Session) finds in one record of a trial, where it would otherwise fail or encode.
#[derive(Default)]
pub(super) struct Findings {
    pub questions: Vec<Question>,
    /// None if the options say what control strings are.
    controls: Option<ControlStrings>,
    control_string: Option<String>,
}

impl Findings {
    pub fn look_at(&mut self, text: &str) {
        let found = self.controls.as_ref().and_then(|controls| controls.first_in(text));
        self.control_string = self.control_string.take().or(found.map(Into::into));
    }
}

/// A record's part, and its line there from 1.
type Place = (usize, u64);

struct Trial {
    records: RecordEncoder,
    scratch: Scratch,
    place: Place,
    counts: Counts,
    bytes: usize,
    /// The first of each kind.
    questions: Vec<(Place, Question)>,
    first_control_string: Option<(Place, String)>,
    records_with_control_strings: u64,
}

impl Trial {
    fn new(encoding: &Encoding, shape: &Shape) -> Result<Self> {
        let options = &encoding.settings.records;
        let is_open = options.special_tokens.is_none() && !options.splits_special_tokens;
        let controls = encoding.tokenizer.as_deref().filter(|_| is_open).map(ControlStrings::of).transpose();
        let controls = controls.map_err(|error| Error::tokenizer(Reason::Unsupported, error))?;
        let mut scratch = Scratch::default();
        scratch.trial = Some(Findings { controls, ..Findings::default() });
        Ok(Self {
            records: encoding.encoder(shape.clone(), encoding.date(), 1)?,
            scratch,
            place: (0, 0),
            counts: Counts::default(),
            bytes: 0,
            questions: Vec::new(),
            first_control_string: None,
            records_with_control_strings: 0,
        })
    }

    fn goes_on(&self) -> bool {
        let max_bytes = if self.counts.records < FEWEST_RECORDS { MAX_BYTES } else { ENOUGH_BYTES };
        self.counts.records < MAX_RECORDS && self.bytes < max_bytes
    }

    /// Returns whether to go on.
    fn look(&mut self, block: &Block) -> bool {
        if block.part != self.place.0 {
            self.place = (block.part, 0);
        }
        for record in block.records() {
            if !self.goes_on() {
                break;
            }
            self.place.1 += 1;
            self.bytes += record.bytes().len() + 1;
            // A bad record is reported or skipped in its turn.
            let _ = self.records.session(&mut self.scratch).account_for(record, &mut self.counts, |_| {});
            self.take_findings();
        }
        self.goes_on()
    }

    fn take_findings(&mut self) {
        let Some(findings) = &mut self.scratch.trial else { return };
        for question in findings.questions.drain(..) {
            if self.questions.iter().all(|(_, known)| discriminant(known) != discriminant(&question)) {
                self.questions.push((self.place, question));
            }
        }
        if let Some(control_string) = findings.control_string.take() {
            self.records_with_control_strings += 1;
            self.first_control_string.get_or_insert((self.place, control_string));
        }
    }

    /// Fails with every open question. An append is judged together with the store's `earlier_records`.
    fn verdict(mut self, earlier_records: u64, position: impl Fn(Place) -> Result<RecordPosition>) -> Result<()> {
        let records = self.records_with_control_strings;
        let among = self.counts.records;
        let mut cure_for_a_store = "";
        if let Some((place, example)) = self.first_control_string
            && records * RECORDS_FOR_A_STRAY > (among + earlier_records).min(MAX_RECORDS)
        {
            self.questions.push((place, Question::ControlStrings { records, among, example }));
            if earlier_records > 0 {
                cure_for_a_store =
                    ". A store has one such option, so make a second store and join them with TokenStore.concat";
            }
        }
        let Some(&(place, _)) = self.questions.first() else { return Ok(()) };
        let questions: Vec<String> = self.questions.iter().map(|(_, question)| question.to_string()).collect();
        let message = questions.join(". Also, ") + cure_for_a_store;
        Err(Error::input(Reason::NeedsOption, message).at_record(position(place)?))
    }
}

impl Shape {
    /// Ids leave nothing open, and the drop-ins read records as their originals do.
    fn needs_a_trial(&self) -> bool {
        !matches!(self, Self::Tokens { .. } | Self::Sequences(_))
    }
}

impl Encoding {
    /// Fails if the first records of these files need an option that was left out.
    pub fn try_on_files(&self, parts: &[Part], shape: &Shape, earlier_records: u64) -> Result<()> {
        if !shape.needs_a_trial() {
            return Ok(());
        }
        let mut trial = Trial::new(self, shape)?;
        let reading = self.settings.records.reading(std::slice::from_ref(shape), 1 << 18);
        look_ahead_in(parts.into(), reading, |block| trial.look(block));
        trial.verdict(earlier_records, |(part, line)| position_of(&parts[part], line))
    }

    /// Like [`Self::try_on_files`]. The stream keeps what it has shown.
    pub(super) fn try_on_stream(
        &self,
        stream: &mut Stream,
        shape: &Shape,
        earlier_records: u64,
        budget: &Budget,
    ) -> Result<()> {
        if !shape.needs_a_trial() {
            return Ok(());
        }
        let mut trial = Trial::new(self, shape)?;
        stream.look_ahead(budget, |block| trial.look(block));
        trial.verdict(earlier_records, |(_, line)| Ok(stream.position_of(line)))
    }
}
