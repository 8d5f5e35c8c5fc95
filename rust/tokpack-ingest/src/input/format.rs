//! Tells an input's format from its first bytes, its name and the options.

use std::io::{BufRead, Read};

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};
use tokpack_encode::chat::Value;
use tokpack_encode::chat::values::entry;
use tokpack_io::{Error, Location, Reason, Result};

use super::array::Enclosure;
use super::block::BYTE_ORDER_MARK;
use super::bytes::{Bytes, COMPRESSION_ENDINGS};
use super::names::{self, CHAT_FIELDS, ROLE_KEYS, folded};
use super::{json, sheets};

/// How far to look for the end of a first line that begins with `[`.
const FIRST_LINE_BYTES: u64 = 4 << 20;
/// How far to look for the list of records in a file that begins with `{`.
const FIRST_KEYS_BYTES: u64 = 256 << 10;
const AS_TEXT: &str = "To train it as it is, pass sample_by=\"document\" (--sample-by document)";

/// How files are read, where they do not show it themselves.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileOptions {
    pub sample_by: Option<SampleBy>,
    pub encoding: Option<String>,
    pub delimiter: Option<char>,
    pub sheet: Option<String>,
    /// The fields that the caller has named. With the usual ones, they show where a table's header is.
    pub own_names: Vec<String>,
}

/// What one record of a text file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SampleBy {
    Document,
    Line,
    Paragraph,
}

impl FileOptions {
    /// Whether a column or a key has a name that records are read by.
    pub(super) fn knows(&self, name: &str) -> bool {
        let name = folded(name);
        let is_own = |own: &String| folded(own) == name || folded(own).split('.').next() == Some(&name);
        names::is_usual(&name) || self.own_names.iter().any(is_own)
    }

    /// Whether a key beside a list of records has something that those would lack.
    pub(super) fn belongs_to_a_record(&self, name: &str) -> bool {
        self.knows(name) || folded(name).ends_with("definition")
    }

    pub fn known_encoding(&self) -> Result<Option<&'static Encoding>> {
        let known = |label: &String| {
            let fault = format!("the encoding {label:?} is not one that tokpack reads. Save the files as UTF-8");
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| Error::argument(fault))
        };
        self.encoding.as_ref().map(known).transpose()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Lines,
    /// JSON whose records do not go by lines.
    Values(Enclosure),
    Text(SampleBy),
    Csv,
    Workbook,
    Parquet,
    ArrowFile,
    ArrowStream,
}

impl Format {
    /// Returns the format, and the bytes to read it from.
    pub fn of(mut bytes: Bytes, options: &FileOptions) -> Result<(Self, Bytes)> {
        let extension = extension(&bytes.path);
        match Self::of_binary(&bytes.head, &extension) {
            Err(cause) => return Err(bytes.refusal(Reason::Unsupported, cause)),
            Ok(Some(format)) if options.sample_by.is_none() => return Ok((format, bytes)),
            Ok(_) => {}
        }
        if let Some(encoding) = options.known_encoding()?.filter(|&encoding| encoding != encoding_rs::UTF_8) {
            bytes = bytes.decoded(encoding)?;
        }
        if let Some(cause) = wide_encoding(&bytes.head) {
            return Err(bytes.refusal(Reason::Unsupported, cause));
        }
        let is_named_as_json = matches!(&*extension, "json" | "jsonl" | "ndjson");
        let format = match (&*extension, without_lead(&bytes.head).first()) {
            _ if let Some(unit) = options.sample_by => Self::Text(unit),
            ("csv" | "tsv", _) => Self::Csv,
            _ if options.delimiter.is_some() && !is_named_as_json => Self::Csv,
            ("txt", _) => Self::of_text_file(&bytes, options)?,
            (_, Some(b'[')) => Self::of_list(&mut bytes, &extension)?,
            (_, Some(b'{')) => Self::of_object(&mut bytes, &extension, options)?,
            _ => Self::Lines,
        };
        Ok((format, bytes))
    }

    /// What a record's number counts.
    pub fn record_noun(self) -> &'static str {
        match self {
            Self::Lines | Self::Text(_) => "line",
            Self::Values(_) => "record",
            Self::Csv | Self::Workbook | Self::Parquet | Self::ArrowFile | Self::ArrowStream => "row",
        }
    }

    fn of_binary(head: &[u8], extension: &str) -> std::result::Result<Option<Self>, &'static str> {
        const SAVE_AS_XLSX: &str = "this is a spreadsheet in an older or encrypted format, of whose cells only the \
                                    values can be had, and not what was typed. Save it as a plain .xlsx or .csv";
        Ok(Some(match head {
            _ if head.starts_with(b"version https://git-lfs") => {
                return Err("this is a Git LFS pointer, not the data. Run `git lfs pull`");
            }
            [0xD0, 0xCF, 0x11, 0xE0, ..] => return Err(SAVE_AS_XLSX),
            [b'P', b'K', 3, 4, ..] => match extension {
                "xlsx" | "xlsm" => Self::Workbook,
                "ods" | "xlsb" | "xls" | "numbers" => return Err(SAVE_AS_XLSX),
                _ => return Err("this is a zip file. Unpack it or, if it is a workbook, name it *.xlsx"),
            },
            _ if extension == "txt" => return Ok(None),
            _ if matches!(extension, "xlsx" | "xlsm") => Self::Workbook,
            _ if head.starts_with(b"PAR1") || extension == "parquet" => Self::Parquet,
            _ if head.starts_with(b"ARROW1") => Self::ArrowFile,
            _ if head.starts_with(&[0xFF; 4]) || extension == "arrow" => Self::ArrowStream,
            _ => return Ok(None),
        }))
    }

    /// A text file is one document, unless it plainly holds records.
    fn of_text_file(bytes: &Bytes, options: &FileOptions) -> Result<Self> {
        let head = without_lead(&bytes.head);
        let is_json = || json::begins_with_a_record(&String::from_utf8_lossy(head), |name| options.knows(name));
        let cause = if matches!(head.first(), Some(b'{' | b'[')) && is_json() {
            "this text file holds JSON. To read its records, name it *.jsonl".into()
        } else if let Some(delimiter) = sheets::delimiter_of_a_table(&bytes.head, options) {
            format!("this text file holds a table. To read its rows, pass delimiter={:?}", delimiter.to_string())
        } else {
            return Ok(Self::Text(SampleBy::Document));
        };
        Err(bytes.refusal(Reason::NeedsOption, format!("{cause}. {AS_TEXT}")))
    }

    /// A first line that begins with `[` is the file's one array, or else one chat as a bare list of messages.
    fn of_list(bytes: &mut Bytes, extension: &str) -> Result<Self> {
        let mut is_last = true;
        let line = bytes.look_ahead(|bytes, line| {
            let length = bytes.take(FIRST_LINE_BYTES).read_until(b'\n', line)?;
            is_last = bytes.fill_buf()?.trim_ascii().is_empty();
            Ok(length)
        })?;
        let line = str::from_utf8(&line).unwrap_or_default();
        let is_a_message = |first: Value| ["role", "from"].iter().any(|key| entry(&first, key).is_some());
        let first_item = || json::read_value(line).ok()?.get_item_by_index(0).ok();
        let may_be_lines = !is_last || matches!(extension, "jsonl" | "ndjson");
        let is_a_chat = may_be_lines && line.trim_ascii_end().ends_with(']') && first_item().is_some_and(is_a_message);
        Ok(if is_a_chat { Self::Lines } else { Self::Values(Enclosure::Array) })
    }

    /// A file that begins with `{` has an object on each line, indented objects, or one object around its records.
    fn of_object(bytes: &mut Bytes, extension: &str, options: &FileOptions) -> Result<Self> {
        let head = String::from_utf8_lossy(without_lead(&bytes.head)).into_owned();
        let (first_line, rest) = head.split_once('\n').unwrap_or((&head, ""));
        let goes_on = |last| last == b'[' || matches!(last, b'{' | b',') && !rest.starts_with('{');
        let is_indented = !rest.is_empty() && first_line.trim_ascii_end().bytes().last().is_some_and(goes_on);
        if !is_indented && (matches!(extension, "jsonl" | "ndjson") || !rest.trim_ascii().is_empty()) {
            return Ok(Self::Lines);
        }
        let start = bytes.start(FIRST_KEYS_BYTES)?;
        let valid = start.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        Ok(match list_of_records(valid, options) {
            Some(at) => Self::Values(Enclosure::Object { list_at: at as u64 }),
            None if is_indented => Self::Values(Enclosure::None),
            None => Self::Lines,
        })
    }
}

/// Where the list begins, if the file is one object that is no record itself and has its records under one key.
fn list_of_records(start: &str, options: &FileOptions) -> Option<usize> {
    let (members, is_followed) = json::first_members(start);
    let holds_records = |(key, at): &&(String, usize)| {
        let Some(list) = start[*at..].strip_prefix('[').filter(|_| json::is_list_of_objects(&start[*at..])) else {
            return false;
        };
        let inner = json::first_members(list).0;
        let has = |wanted: &[&str]| inner.iter().any(|(name, _)| wanted.contains(&&*folded(name)));
        has(&CHAT_FIELDS) || !options.knows(key) && !has(&ROLE_KEYS[..3])
    };
    let (key, at) = members.iter().find(holds_records).filter(|_| !is_followed)?;
    members.iter().all(|(other, _)| other == key || !options.belongs_to_a_record(other)).then_some(*at)
}

/// The extension, in lower case and without that of a compression.
pub(super) fn extension(path: &Location) -> String {
    let name = path.name().to_lowercase();
    let inner = COMPRESSION_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
    inner.rsplit_once('.').map_or("", |(_, extension)| extension).into()
}

fn without_lead(head: &[u8]) -> &[u8] {
    head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start()
}

/// Why text with these first bytes is refused. UTF-16 of Latin letters would pass for UTF-8 that is full of zeros.
fn wide_encoding(head: &[u8]) -> Option<String> {
    let zeros = |first: usize| memchr::memchr_iter(0, head).filter(|at| at % 2 == first).count();
    let encoding = match head {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] | [1..=255, 0, 0, 0, 1..=255, 0, 0, 0, ..] => {
            return Some("this file is UTF-32. Save it as UTF-8".into());
        }
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => "utf-16",
        _ if zeros(1) > head.len() / 20 + 4 * zeros(0) => "utf-16-le",
        _ if zeros(0) > head.len() / 20 + 4 * zeros(1) => "utf-16-be",
        _ => return None,
    };
    Some(format!("this file is UTF-16. Pass encoding={encoding:?} (--encoding {encoding}), or save it as UTF-8"))
}
