//! Writes Arrow values as the JSON of what `datasets` would decode, where arrow-json's own form differs or is slow.

use std::io::Write;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrowPrimitiveType, Float64Array, LargeBinaryArray, ListArray};
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder};
use arrow_schema::{ArrowError, DataType, Field, FieldRef};
use tokpack_encode::chat::values::NO_JSON_FORM;

use super::timestamps::Timestamps;
use super::{KeptFields, json};

const JSON_EXTENSION: &str = "arrow.json";

#[derive(Debug)]
pub(super) struct ArrowValues {
    /// The fields that `keep` names. Only there does a timestamp become text.
    pub kept: Arc<KeptFields>,
}

pub(super) fn holds_text(kind: &DataType) -> bool {
    use DataType::*;
    match kind {
        Dictionary(_, values) => holds_text(values),
        _ => matches!(kind, Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView | Null),
    }
}

/// The name of a type that JSON lacks. Such a value is harmless until something would write it as text.
fn foreign_type(field: &Field, kind: &DataType) -> Option<String> {
    use DataType::*;
    let name = match (field.extension_type_name(), kind) {
        (Some(JSON_EXTENSION), _) => return None,
        // The arrays of `datasets` are lists of lists.
        (Some(extension), _) if extension.starts_with("datasets.") => return None,
        (Some(extension), _) => extension,
        (_, Timestamp(..)) => "timestamp",
        (_, Date32 | Date64) => "date",
        (_, Time32(_) | Time64(_)) => "time",
        (_, Duration(_) | Interval(_)) => "duration",
        (_, Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..)) => "decimal",
        (_, Union(..)) => "union",
        (_, Map(entries, _))
            if let Struct(pair) = entries.data_type()
                && !is_string(pair[0].data_type()) =>
        {
            "map"
        }
        _ => return None,
    };
    Some(name.into())
}

fn is_string(kind: &DataType) -> bool {
    matches!(kind, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View)
}

/// The field of a list's items. arrow-json passes on the list's own field in its place, which hides an extension type.
fn item_field(kind: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match kind {
        List(item) | LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item) => Some(item),
        Map(entries, _) if let Struct(pair) = entries.data_type() => pair.get(1),
        _ => None,
    }
}

impl EncoderFactory for ArrowValues {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        use DataType::*;
        let kind = array.data_type();
        let nested = std::iter::successors(Some(field), |field| item_field(field.data_type()));
        let own = nested.into_iter().find(|field| field.data_type() == kind);
        let plain = Field::new("", kind.clone(), true);
        let own: &Field = own.map_or(&plain, |field| field);
        let bytes = || {
            let array = if let FixedSizeBinary(_) = kind { &arrow_cast::cast(array, &Binary)? } else { array };
            Ok::<_, ArrowError>(arrow_cast::cast(array, &LargeBinary)?.as_binary().clone())
        };
        let encoder: Box<dyn Encoder> = match kind {
            _ if let Some(timestamps) = Timestamps::of(array)?
                && self.kept.has_leaf(field.name()) =>
            {
                Box::new(timestamps)
            }
            _ if let Some(name) = foreign_type(own, kind) => {
                return Ok(Some(NullableEncoder::new(Box::new(Foreign(name)), array.logical_nulls())));
            }
            _ if own.extension_type_name() == Some(JSON_EXTENSION) => Box::new(Json(bytes()?)),
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Box::new(Text(bytes()?)),
            Float16 | Float32 | Float64 => {
                let floats = arrow_cast::cast(array, &Float64)?.as_primitive::<Float64Type>().clone();
                if *kind == Float64 && floats.values().iter().all(|float| float.is_finite()) {
                    return Ok(None);
                }
                Box::new(Floats(floats))
            }
            _ if let Some(lists) = IntegerLists::<Int32Type>::of(array) => Box::new(lists),
            _ if let Some(lists) = IntegerLists::<Int64Type>::of(array) => Box::new(lists),
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.logical_nulls())))
    }
}

/// Lists of plain integers without nulls, such as token ids.
struct IntegerLists<'a, T: ArrowPrimitiveType> {
    lists: &'a ListArray,
    integers: &'a [T::Native],
}

impl<'a, T: ArrowPrimitiveType> IntegerLists<'a, T> {
    fn of(array: &'a dyn Array) -> Option<Self> {
        let lists = array.as_list_opt::<i32>()?;
        let integers = lists.values().as_primitive_opt::<T>()?;
        let is_plain = integers.null_count() == 0 && item_field(array.data_type())?.extension_type_name().is_none();
        is_plain.then_some(Self { lists, integers: integers.values() })
    }
}

impl<T: ArrowPrimitiveType<Native: Into<i64>>> Encoder for IntegerLists<'_, T> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let offsets = self.lists.value_offsets();
        json::write_integers(&self.integers[offsets[row] as usize..offsets[row + 1] as usize], out);
    }
}

struct Foreign(String);

impl Encoder for Foreign {
    fn encode(&mut self, _: usize, out: &mut Vec<u8>) {
        let _ = serde_json::to_writer(out, &serde_json::json!({ NO_JSON_FORM: self.0 }));
    }
}

/// `datasets` keeps a value as JSON in a string wherever its type differs from row to row.
struct Json(LargeBinaryArray);

impl Encoder for Json {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let value = self.0.value(row);
        match str::from_utf8(value).is_ok_and(json::is_one_value) {
            true => out.extend_from_slice(value),
            false => Foreign("arrow.json that is broken".into()).encode(row, out),
        }
    }
}

struct Text(LargeBinaryArray);

impl Encoder for Text {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match str::from_utf8(self.0.value(row)) {
            Ok(text) => drop(serde_json::to_writer(out, text)),
            Err(_) => Foreign("binary that is not UTF-8".into()).encode(row, out),
        }
    }
}

/// Python widens a float to 64 bits, and keeps NaN and the infinities.
struct Floats(Float64Array);

impl Encoder for Floats {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let _ = write!(out, "{}", format!("{:?}", self.0.value(row)).replace("inf", "Infinity"));
    }
}
