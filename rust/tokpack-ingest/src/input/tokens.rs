//! Records that are already tokenized: ids, with labels or masks, and maybe padded or packed.

use std::ops::Range;

use tokpack_encode::chat::{LOSS_KEYS, Notes, Value, ValueKind};

use super::chat::{Naming, Row};
use super::names::folded;
use super::{RecordError, json};

/// The fields that say which tokens are trained. A token is, if all that a record has say so.
const MASK_FIELDS: [&str; 7] = [
    "labels",
    "loss_mask",
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "label_mask",
];
/// The fields that give the lengths of a packed row's documents.
const LENGTH_FIELDS: [&str; 3] = ["seq_lengths", "seq_lens", "doc_lens"];
const LAYOUT_FIELDS: [&str; 3] = ["attention_mask", "seq_start_id", "position_ids"];
/// These are reported, and not read. So is any other list that is as long as the ids, but for the harmless ones.
const FOREIGN_FIELDS: [&str; 8] =
    ["label", "mask", "weights", "loss_masks", "response_mask", "action_mask", "cu_seqlens", "chosen_labels"];
const HARMLESS_FIELDS: [&str; 3] = ["token_type_ids", "special_tokens_mask", "offset_mapping"];
const IGNORED: i64 = -100;

type Result<T> = std::result::Result<T, RecordError>;

pub struct TokenRow {
    pub ids: Vec<u32>,
    pub mask: Option<Vec<u8>>,
    /// Without padding.
    pub documents: Vec<Range<usize>>,
}

struct Members<'a>(Vec<(String, &'a str)>);

fn bad<T>(cause: String) -> Result<T> {
    Err(RecordError::BadTokens(cause))
}

/// The fields beside the ids that are looked at.
pub fn fields<'a>() -> impl Iterator<Item = &'a str> {
    [&MASK_FIELDS[..], &LENGTH_FIELDS, &LAYOUT_FIELDS, &FOREIGN_FIELDS, &LOSS_KEYS].into_iter().flatten().copied()
}

/// Whether a record has a list that says which tokens are trained.
pub fn has_mask(row: &Row) -> bool {
    MASK_FIELDS.iter().any(|name| row.get(name).is_some_and(|mask| mask.kind() == ValueKind::Seq))
}

/// Returns None if a loss flag says not to train the record. Ids must be below `vocab_size`.
pub fn read(
    record: &str,
    field: &str,
    naming: &Naming,
    vocab_size: u32,
    max_depth: usize,
    notes: &mut Notes,
) -> Result<Option<TokenRow>> {
    let named = |(key, json): (String, _)| Some((naming.usual_name(&key)?, json));
    let members = Members(json::members(record, max_depth)?.into_iter().filter_map(named).collect());
    let field = &*folded(field);
    let given = match members.integers(field, None)? {
        Some(given) => given,
        None if field.contains('.') => {
            return bad(format!("there is no field {field:?}, and ids cannot be inside an object"));
        }
        None => return Err(RecordError::MissingField),
    };
    if !members.loss_flags()?.loss_flags_allow_training(notes)? {
        return Ok(None);
    }
    notes.unread_keys.extend(members.unread(field, given.len()));
    if let Some(at) = given.iter().position(|id| !(0..i64::from(vocab_size)).contains(id)) {
        return bad(format!("{field} has {} at index {at}, and ids go from 0 to {}", given[at], vocab_size - 1));
    }
    let starts = members.starts(given.len())?;
    let mut mask = members.mask(&given)?;
    // Megatron-Bridge, whose rows have this field, says of each token whether the next one is trained.
    if let Some(mask) = mask.as_mut().filter(|mask| !mask.is_empty() && members.get("seq_start_id").is_some()) {
        mask.rotate_right(1);
        for &start in starts.iter().filter(|&&start| start < given.len()) {
            mask[start] = 0;
        }
    }
    let real = members.without_padding(given.len())?;
    let ends = starts.iter().skip(1).copied().chain([given.len()]);
    let inside = |offset: usize| offset.clamp(real.start, real.end);
    let documents = starts.iter().zip(ends).map(|(&start, end)| inside(start)..inside(end));
    let mut documents: Vec<_> = documents.filter(|document| !document.is_empty()).collect();
    documents.extend(documents.is_empty().then_some(0..0));
    Ok(Some(TokenRow { ids: given.into_iter().map(|id| id as u32).collect(), mask, documents }))
}

impl Members<'_> {
    fn get(&self, field: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| name == field).map(|(_, value)| *value).filter(|value| *value != "null")
    }

    /// Those for the whole record. `loss_mask` is one for each token here.
    fn loss_flags(&self) -> Result<Row<'static>> {
        let given = LOSS_KEYS.iter().filter(|key| **key != "loss_mask").filter_map(|key| Some((*key, self.get(key)?)));
        let flags = given.map(|(key, json)| Ok((key, json::read_value(json)?))).collect::<Result<Vec<_>>>()?;
        Ok(Row::as_it_is(Value::from_pairs(flags), 0))
    }

    fn unread(&self, field: &str, length: usize) -> impl Iterator<Item = String> {
        let is_unread = move |(name, value): &&(String, &str)| match name.as_str() {
            name if name == field || *value == "null" || HARMLESS_FIELDS.contains(&name) => false,
            name if FOREIGN_FIELDS.contains(&name) => true,
            name if fields().any(|known| known == name) => false,
            name => length > 1 && self.integers(name, Some(length)).is_ok(),
        };
        self.0.iter().filter(is_unread).map(|(name, _)| name.clone())
    }

    /// A list of whole numbers or booleans, which must have `length` items if that is given.
    fn integers(&self, field: &str, length: Option<usize>) -> Result<Option<Vec<i64>>> {
        let Some(json) = self.get(field) else { return Ok(None) };
        let inside = json.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).map(str::trim_ascii);
        let integer = |item: &str| match item.trim_ascii() {
            word @ ("true" | "false") => Some(i64::from(word == "true")),
            number => number
                .parse()
                .ok()
                .or_else(|| number.parse::<f64>().ok().filter(|float| float.fract() == 0.0).map(|float| float as i64)),
        };
        let integers = |inside: &str| {
            let mut items = Vec::with_capacity(inside.len() / 2 + 1);
            let rest = &inside[json::leading_integers(inside.as_bytes(), |item| items.push(item))..];
            for item in rest.split_terminator(',') {
                items.push(integer(item)?);
            }
            Some(items)
        };
        match inside.and_then(integers) {
            None => bad(format!("{field} is not a flat list of whole numbers")),
            Some(items) if let Some(length) = length.filter(|&length| length != items.len()) => {
                bad(format!("{field} has {} items for {length} ids", items.len()))
            }
            items => Ok(items),
        }
    }

    fn flags(&self, field: &str, length: usize) -> Result<Option<Vec<u8>>> {
        let Some(items) = self.integers(field, Some(length))? else { return Ok(None) };
        match items.iter().position(|item| !matches!(item, 0 | 1)) {
            Some(at) => bad(format!("{field} has {} at index {at}, and may have only 0 and 1", items[at])),
            None => Ok(Some(items.into_iter().map(|item| item as u8).collect())),
        }
    }

    fn mask(&self, ids: &[i64]) -> Result<Option<Vec<u8>>> {
        let mut masks = Vec::new();
        if let Some(labels) = self.integers("labels", Some(ids.len()))? {
            if let Some(at) = labels.iter().zip(ids).position(|(label, id)| label != id && *label != IGNORED) {
                let rule = "Each label must be its own id or -100, and not shifted";
                return bad(format!("labels has {} at index {at}, where the id is {}. {rule}", labels[at], ids[at]));
            }
            masks.push(labels.iter().map(|&label| u8::from(label != IGNORED)).collect());
        }
        for field in &MASK_FIELDS[1..] {
            masks.extend(self.flags(field, ids.len())?);
        }
        Ok(masks.into_iter().reduce(|all: Vec<u8>, mask| all.iter().zip(mask).map(|(a, b)| a & b).collect()))
    }

    fn without_padding(&self, length: usize) -> Result<Range<usize>> {
        let Some(numbers) = self.integers("attention_mask", Some(length))? else { return Ok(0..length) };
        let start = numbers.iter().position(|&number| number != 0).unwrap_or(0);
        let end = numbers.iter().rposition(|&number| number != 0).map_or(0, |last| last + 1);
        let is_out_of_turn = |&at: &usize| match at == start {
            true => numbers[at] != 1,
            false => !matches!(numbers[at].checked_sub(numbers[at - 1]), Some(0 | 1)),
        };
        match (start..end).find(is_out_of_turn) {
            Some(at) if numbers[at] == 0 => {
                bad("attention_mask has a 0 between two tokens, and padding may be only at the ends".into())
            }
            Some(at) => bad(format!(
                "attention_mask has {} at index {at}, and may have only 0 and 1, or number the documents from 1",
                numbers[at]
            )),
            None => Ok(start..end),
        }
    }

    /// Where each document of the row starts.
    fn starts(&self, length: usize) -> Result<Vec<usize>> {
        let (field, mut bounds) = if let Some(field) = LENGTH_FIELDS.into_iter().find(|field| self.get(field).is_some())
        {
            let lengths = self.integers(field, None)?.unwrap_or_default();
            let ends = lengths.iter().scan(0i64, |end, length| {
                *end = end.saturating_add(*length);
                Some(*end)
            });
            (field, [0].into_iter().chain(ends).collect())
        } else if let Some(starts) = self.integers("seq_start_id", None)? {
            ("seq_start_id", [starts, vec![length as i64]].concat())
        } else if let Some(numbers) = self.integers("attention_mask", Some(length))?.filter(|mask| mask.contains(&2)) {
            // LLaMA-Factory numbers a row's documents here.
            let steps = (1..length).filter(|&at| numbers[at] > numbers[at - 1]).map(|at| at as i64);
            ("attention_mask", [0].into_iter().chain(steps).chain([length as i64]).collect::<Vec<_>>())
        } else if let Some(positions) = self.integers("position_ids", Some(length))? {
            let restarts = (1..length).filter(|&at| positions[at] == 0).map(|at| at as i64);
            ("position_ids", [0].into_iter().chain(restarts).chain([length as i64]).collect::<Vec<_>>())
        } else {
            return Ok(vec![0]);
        };
        if bounds.first() != Some(&0) || !bounds.is_sorted() || bounds.pop() != Some(length as i64) {
            return bad(format!("{field} does not divide the {length} ids into documents"));
        }
        Ok(bounds.into_iter().map(|start| start as usize).collect())
    }
}
