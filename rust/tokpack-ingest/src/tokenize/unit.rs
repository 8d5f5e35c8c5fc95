//! One unit's blocks, from encoded to written: they arrive in any order and are put back in order.

use std::collections::BTreeMap;

use tokpack_io::{Digest, Error, Reason, RecordPosition, Result};
use tokpack_store::{
    Counts, DocumentBatch, Dtype, Examples, Folder, Receipt, ShardPlace, ShardWriter, Slot, late_change_of_type,
};

use super::{EncodedDocument, RecordEncoder, Scratch};
use crate::input::{Block, FileOptions, Lease, Part, for_each_file, position_of};

/// A block and what became of it. Its buffers are used again and again.
#[derive(Default)]
pub(super) struct BlockWork {
    pub block: Block,
    pub batch: DocumentBatch,
    pub counts: Counts,
    /// Of every line or row, so it also counts them.
    input: Digest,
    /// Of the first of those.
    first_input: Digest,
    skipped: Vec<(u64, &'static str)>,
    /// By their lines within the block.
    examples: Examples<u64>,
    /// What went wrong just after the lines in `input`.
    pub failure: Option<Error>,
}

impl BlockWork {
    pub fn clear_results(&mut self) {
        self.batch.clear();
        self.skipped.clear();
        self.examples = Examples::default();
        self.counts = Counts::default();
        self.input = Digest::default();
        self.failure = None;
    }

    /// Encodes records until there are `token_limit` tokens. `parts` are those of the block's unit.
    pub fn encode(
        &mut self,
        records: &RecordEncoder,
        parts: &[Part],
        scratch: &mut Scratch,
        dtype: Dtype,
        token_limit: u64,
    ) {
        let part = &parts[self.block.part];
        let shape = match records.shape_of(part) {
            Ok(shape) => shape,
            Err(error) => return self.failure = Some(error),
        };
        let mut session = records.session(&shape, scratch).in_file(&part.path);
        for (record, line) in self.block.records().zip(0..) {
            if self.counts.tokens >= token_limit {
                break;
            }
            let keep = |made: EncodedDocument| {
                self.batch.push(dtype, made.ids, made.mask, (self.block.part as u64, line));
                self.batch.describe(made.values.iter(), made.token_values, made.turn);
            };
            match session.encode_record(record, &mut self.counts, keep) {
                Ok(()) => {}
                Err(fault) if let Err(error) = records.check_file(part, &fault) => return self.failure = Some(error),
                Err(fault) if records.options.skips(&fault) => self.skipped.push((line, fault.reason())),
                Err(fault) => {
                    self.failure = Some(fault.error(record, shape.field()));
                    return;
                }
            }
            for name in session.noticed() {
                self.examples.add(name, line);
            }
            records.options.hash_record(record, &mut self.input);
            if line == 0 {
                self.first_input = self.input;
            }
        }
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
        mut redo: impl FnMut(&mut BlockWork, u64),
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
                redo(&mut work, left);
                self.receipt.token_limit = self.task.token_limit;
            }
            ready.push((self.reserve_slot(&mut work)?, work, lease));
        }
        Ok(ready)
    }

    /// Reserves room in the shard for an encoded block, and adds it to the receipt, or reports its bad record.
    fn reserve_slot(&mut self, work: &mut BlockWork) -> Result<Slot> {
        let part = work.block.part;
        let first_line = self.task.lines_before + self.receipt.lines[part];
        let next_line = first_line + work.input.items();
        let slot = match self.writer.reserve_slot(&work.batch, first_line) {
            Ok(slot) => slot,
            Err((document, cause)) => {
                let position =
                    self.task.position_of(part, first_line + work.batch.line_of(document) + 1, self.files)?;
                return Err(late_change_of_type(&cause).at_record(position));
            }
        };
        if let Some(error) = work.failure.take() {
            let is_in_a_record = matches!(error.reason(), Reason::Record(_)) && error.line().is_none();
            if is_in_a_record || error.is_about_an_input_file() && next_line > 0 {
                return Err(error.at_record(self.task.position_of(part, next_line + 1, self.files)?));
            }
            return Err(error);
        }
        if let Some(first) = self.receipt.first_inputs.get_mut(part)
            && first.items() == 0
            && work.input.items() > 0
        {
            *first = work.first_input;
        }
        self.receipt.lines[part] += work.input.items();
        self.receipt.input.append(work.input);
        if let Some(own) = self.receipt.part_inputs.get_mut(part) {
            own.append(work.input);
        }
        self.receipt.counts.add(&work.counts);
        for (name, line) in work.examples.iter() {
            self.receipt.examples.add(name, (part, first_line + line));
        }
        for (line, reason) in work.skipped.iter() {
            self.writer.list_skipped(part, first_line + line, reason);
        }
        Ok(slot)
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
