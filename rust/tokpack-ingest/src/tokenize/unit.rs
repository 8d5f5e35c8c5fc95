//! One unit's blocks, from encoded to written: they arrive in any order and are put back in order.

use std::collections::BTreeMap;

use tokpack_io::{Digest, Error, Reason, RecordPosition, Result};
use tokpack_store::{
    Counts, DocumentBatch, Dtype, Examples, Folder, Receipt, ShardPlace, ShardWriter, Slot, late_change_of_type,
};

use super::records::Session;
use super::{EncodedDocument, RecordEncoder, Scratch};
use crate::input::{Block, FileOptions, Lease, Part, for_each_file, position_of};

/// A block and what became of it. Its buffers are used again and again.
#[derive(Default)]
pub(super) struct BlockWork {
    pub block: Block,
    pub batch: DocumentBatch,
    pub counts: Counts,
    /// How many bytes of the input, as stored, it stands for.
    pub input_bytes: u64,
    /// For each of the block's parts that has been begun.
    parts: Vec<PartOutcome>,
    /// What went wrong just after the lines of the last of those.
    failure: Option<Error>,
}

/// What a block has of one part. Lines count from its first one there.
#[derive(Default)]
struct PartOutcome {
    /// Of every line or row, so it also counts them.
    input: Digest,
    /// Of the first of those.
    first_input: Digest,
    skipped: Vec<(u64, &'static str)>,
    examples: Examples<u64>,
}

impl BlockWork {
    pub fn clear_results(&mut self) {
        self.batch.clear();
        self.counts = Counts::default();
        self.input_bytes = 0;
        self.parts.clear();
        self.failure = None;
    }

    /// Notes that the block could not be read.
    pub fn fail(&mut self, error: Error) {
        self.parts.push(PartOutcome::default());
        self.failure = Some(error);
    }

    /// Loads and encodes records until there are `token_limit` tokens. `parts` are those of the block's unit.
    pub fn encode(
        &mut self,
        records: &RecordEncoder,
        parts: &[Part],
        scratch: &mut Scratch,
        dtype: Dtype,
        token_limit: u64,
        lease: &Lease,
    ) {
        // No encoder is held while the first part waits for memory.
        let shape = match self.block.load(lease).and_then(|()| records.shape_of(&parts[self.block.part])) {
            Ok(shape) => shape,
            Err(error) => return self.fail(error),
        };
        let mut session = records.session(&shape, scratch);
        for index in self.block.parts() {
            if index > self.block.part
                && let Err(error) = self.block.load_part(index, lease)
            {
                return self.fail(error);
            }
            self.input_bytes += self.block.input_bytes;
            self.failure = self.encode_part(&mut session, index, &parts[index], dtype, token_limit).err();
            if self.failure.is_some() || self.counts.tokens >= token_limit {
                return;
            }
        }
    }

    /// Encodes the records that are loaded, which are those of part `index`.
    fn encode_part(
        &mut self,
        session: &mut Session,
        index: usize,
        part: &Part,
        dtype: Dtype,
        token_limit: u64,
    ) -> Result<()> {
        let records = session.records;
        let outcome = self.parts.push_mut(PartOutcome::default());
        session.begin_file(&part.path);
        for (record, line) in self.block.records().zip(0..) {
            if self.counts.tokens >= token_limit {
                break;
            }
            let keep = |made: EncodedDocument| {
                self.batch.push(dtype, made.ids, made.mask, (index as u64, line));
                self.batch.describe(made.values.iter(), made.token_values, made.turn);
            };
            if let Err(fault) = session.encode_record(record, &mut self.counts, keep) {
                records.check_file(part, &fault)?;
                if !records.options.skips(&fault) {
                    return Err(fault.error(record, session.shape.field()));
                }
                outcome.skipped.push((line, fault.reason()));
            }
            for name in session.noticed() {
                outcome.examples.add(name, line);
            }
            records.options.hash_record(record, &mut outcome.input);
            if line == 0 {
                outcome.first_input = outcome.input;
            }
        }
        Ok(())
    }
}

/// A unit that needs doing, from one of its shards on.
#[derive(Clone)]
pub(super) struct Task {
    pub index: usize,
    pub parts: Vec<Part>,
    /// For a stream, what a record's number counts.
    pub stream_noun: Option<&'static str>,
    pub token_limit: Option<u64>,
    /// How many shards of the unit are done, and how many lines those have.
    pub shards_before: u64,
    pub lines_before: u64,
}

impl Task {
    pub fn new(index: usize, parts: Vec<Part>, token_limit: Option<u64>) -> Self {
        Self { index, parts, stream_noun: None, token_limit, shards_before: 0, lines_before: 0 }
    }

    /// What is left of it after this shard.
    pub fn after(&self, shard: &Receipt) -> Self {
        Self {
            token_limit: self.token_limit.map(|limit| limit - shard.counts.tokens),
            shards_before: self.shards_before + 1,
            lines_before: self.lines_before + shard.input.items(),
            ..self.clone()
        }
    }

    /// Where record `number` of a part, counted from 1, is in its input.
    fn position_of(&self, part: usize, number: u64, files: &FileOptions) -> Result<RecordPosition> {
        let part = &self.parts[part];
        match self.stream_noun {
            Some(noun) => Ok(RecordPosition { path: part.path.as_ref().into(), noun, number: part.start + number }),
            None => position_of(part, number, files),
        }
    }
}

pub(super) struct ShardAssembler<'a> {
    task: Task,
    files: &'a FileOptions,
    writer: ShardWriter,
    receipt: Receipt,
    waiting: BTreeMap<u64, (Box<BlockWork>, Lease<'a>)>,
    next: u64,
    /// Whether the unit has a shard after this one.
    has_next_shard: bool,
}

impl<'a> ShardAssembler<'a> {
    pub fn new(task: Task, files: &'a FileOptions, writer: ShardWriter) -> Self {
        let parts = task.parts.len();
        let part_inputs = if parts > 1 { vec![Digest::default(); parts] } else { Vec::new() };
        let first_inputs = if task.stream_noun.is_none() { vec![Digest::default(); parts] } else { Vec::new() };
        let receipt = Receipt { lines: vec![0; parts], part_inputs, first_inputs, ..Receipt::default() };
        Self { task, files, writer, receipt, waiting: BTreeMap::new(), next: 0, has_next_shard: false }
    }

    pub fn is_full(&self) -> bool {
        self.receipt.token_limit.is_some()
    }

    /// Ends the shard before its unit's end, and returns the task of the next.
    pub fn cut(&mut self) -> Task {
        self.has_next_shard = true;
        self.task.after(&self.receipt)
    }

    /// Takes block `number`, and returns the blocks that can now be written. `redo` encodes the
    /// block that crosses the token limit again, up to what is left of it.
    pub fn add(
        &mut self,
        number: u64,
        work: Box<BlockWork>,
        lease: Lease<'a>,
        mut redo: impl FnMut(&mut BlockWork, u64, &Lease),
    ) -> Result<Vec<(Slot, Box<BlockWork>, Lease<'a>)>> {
        self.waiting.insert(number, (work, lease));
        let mut ready = Vec::new();
        while let Some((mut work, lease)) = self.waiting.remove(&self.next) {
            self.next += 1;
            if self.is_full() {
                continue;
            }
            let left = self.task.token_limit.map(|limit| limit - self.receipt.counts.tokens);
            if let Some(left) = left.filter(|&left| work.counts.tokens >= left) {
                work.clear_results();
                redo(&mut work, left, &lease);
                self.receipt.token_limit = self.task.token_limit;
            }
            ready.push((self.reserve_slot(&mut work)?, work, lease));
        }
        Ok(ready)
    }

    /// Reserves room in the shard for an encoded block, and adds it to the receipt, or reports its bad record.
    fn reserve_slot(&mut self, work: &mut BlockWork) -> Result<Slot> {
        // A block of several parts has all of each, so this is then 0.
        let first_line = self.task.lines_before + self.receipt.lines[work.block.part];
        let slot = match self.writer.reserve_slot(&work.batch, first_line) {
            Ok(slot) => slot,
            Err((document, cause)) => {
                let (part, line) = work.batch.origin_of(document);
                let position = self.task.position_of(part as usize, first_line + line + 1, self.files)?;
                return Err(late_change_of_type(&cause).at_record(position));
            }
        };
        if let Some((error, outcome)) = work.failure.take().zip(work.parts.last()) {
            let part = work.block.part + work.parts.len() - 1;
            let next_line = first_line + outcome.input.items();
            let is_in_a_record = matches!(error.reason(), Reason::Record(_)) && error.line().is_none();
            if is_in_a_record || error.is_about_an_input_file() && next_line > 0 {
                return Err(error.at_record(self.task.position_of(part, next_line + 1, self.files)?));
            }
            return Err(error);
        }
        self.receipt.counts.add(&work.counts);
        for (part, outcome) in work.block.parts().zip(&work.parts) {
            self.note(part, first_line, outcome);
        }
        Ok(slot)
    }

    /// Adds a part's next lines to the receipt.
    fn note(&mut self, part: usize, first_line: u64, outcome: &PartOutcome) {
        if let Some(first) = self.receipt.first_inputs.get_mut(part)
            && first.items() == 0
            && outcome.input.items() > 0
        {
            *first = outcome.first_input;
        }
        self.receipt.lines[part] += outcome.input.items();
        self.receipt.input.append(outcome.input);
        if let Some(own) = self.receipt.part_inputs.get_mut(part) {
            own.append(outcome.input);
        }
        for (name, line) in outcome.examples.iter() {
            self.receipt.examples.add(name, (part, first_line + line));
        }
        for (line, reason) in outcome.skipped.iter() {
            self.writer.list_skipped(part, first_line + line, reason);
        }
    }

    pub fn publish(self, folder: &Folder) -> Result<(usize, Receipt)> {
        let Task { shards_before, lines_before, .. } = self.task;
        let place = ShardPlace { number: shards_before, first_line: lines_before, is_last: !self.has_next_shard };
        let shard = (self.has_next_shard || shards_before > 0).then_some(place);
        let mut receipt = Receipt { parts: self.task.parts, shard, ..self.receipt };
        for_each_file(&receipt.parts, |part| &part.path, Part::check_unchanged)?;
        if self.task.stream_noun.is_some() {
            receipt.parts[0].end = receipt.parts[0].start + receipt.lines[0];
        }
        Ok((self.task.index, self.writer.publish(folder, self.task.index, receipt)?))
    }
}
