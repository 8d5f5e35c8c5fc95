//! Writes Arrow's timestamps and dates in ISO 8601, as Python's `isoformat` does. They then sort as their times do.

use std::io::Write;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, Int64Array};
use arrow_json::writer::Encoder;
use arrow_schema::{ArrowError, DataType, TimeUnit};
use chrono::{DateTime, TimeDelta, Timelike};
use tokpack_encode::chat::values::NO_JSON_FORM;

pub(super) struct Timestamps {
    ticks: Int64Array,
    since_1970: fn(i64) -> Option<TimeDelta>,
    has_time: bool,
    /// Arrow holds a time with a zone in UTC.
    is_utc: bool,
}

impl Timestamps {
    /// None if the array has another type.
    pub fn of(array: &dyn Array) -> Result<Option<Self>, ArrowError> {
        use DataType::*;
        let kind = array.data_type();
        let since_1970: fn(i64) -> Option<TimeDelta> = match kind {
            Date32 => TimeDelta::try_days,
            Timestamp(TimeUnit::Second, _) => TimeDelta::try_seconds,
            Timestamp(TimeUnit::Millisecond, _) | Date64 => TimeDelta::try_milliseconds,
            Timestamp(TimeUnit::Microsecond, _) => |ticks| Some(TimeDelta::microseconds(ticks)),
            Timestamp(TimeUnit::Nanosecond, _) => |ticks| Some(TimeDelta::nanoseconds(ticks)),
            _ => return Ok(None),
        };
        let ticks = arrow_cast::cast(array, &Int64)?.as_primitive::<Int64Type>().clone();
        let (has_time, is_utc) = (matches!(kind, Timestamp(..)), matches!(kind, Timestamp(_, Some(_))));
        Ok(Some(Self { ticks, since_1970, has_time, is_utc }))
    }
}

impl Encoder for Timestamps {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let time =
            (self.since_1970)(self.ticks.value(row)).and_then(|span| DateTime::UNIX_EPOCH.checked_add_signed(span));
        let Some(time) = time else {
            let _ = write!(out, r#"{{"{NO_JSON_FORM}":"timestamp out of range"}}"#);
            return;
        };
        let format = match time.nanosecond() {
            _ if !self.has_time => "%F",
            0 => "%FT%T",
            nanoseconds if nanoseconds % 1000 == 0 => "%FT%T%.6f",
            _ => "%FT%T%.9f",
        };
        let _ = write!(out, r#""{}{}""#, time.format(format), if self.is_utc { "+00:00" } else { "" });
    }
}
