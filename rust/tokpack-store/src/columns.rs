//! The values that `keep` stores beside documents, and the rule for which types one column may mix.

use serde::{Deserialize, Serialize};
use tokpack_io::{Error, Reason};
use twox_hash::XxHash3_64;

/// The column that every store of pairs has.
pub const MARGIN: &str = "margin";

/// The error for a change of type that shows only after the record was taken, when it can no longer be skipped.
pub fn late_change_of_type(cause: &str) -> Error {
    Error::input(Reason::Record("bad_column"), format!("{cause}. Fix the record, or leave the field out of `keep`"))
}

/// Up to here, a float holds every integer exactly.
const EXACT_IN_A_FLOAT: u64 = 1 << 53;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(&'a str),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    #[default]
    Null,
    Boolean,
    Integer,
    /// With an integer that a float would round.
    LargeInteger,
    Float,
    Text,
}

impl Scalar<'_> {
    pub fn kind(self) -> ColumnType {
        match self {
            Self::Null => ColumnType::Null,
            Self::Boolean(_) => ColumnType::Boolean,
            Self::Integer(integer) if integer.unsigned_abs() > EXACT_IN_A_FLOAT => ColumnType::LargeInteger,
            Self::Integer(_) => ColumnType::Integer,
            Self::Float(_) => ColumnType::Float,
            Self::Text(_) => ColumnType::Text,
        }
    }

    /// The same for equal values, so also for 1 and 1.0. `split` depends on every bit of it.
    pub fn hash(self) -> u64 {
        match self {
            Self::Null => XxHash3_64::oneshot_with_seed(0, &[]),
            Self::Boolean(boolean) => XxHash3_64::oneshot_with_seed(1, &[boolean.into()]),
            Self::Integer(integer) => XxHash3_64::oneshot_with_seed(2, &integer.to_le_bytes()),
            Self::Float(float) if float.fract() == 0.0 && float.abs() <= EXACT_IN_A_FLOAT as f64 => {
                Self::Integer(float as i64).hash()
            }
            Self::Float(float) if float.is_nan() => XxHash3_64::oneshot_with_seed(3, &[]),
            Self::Float(float) => XxHash3_64::oneshot_with_seed(3, &float.to_le_bytes()),
            Self::Text(text) => XxHash3_64::oneshot_with_seed(4, text.as_bytes()),
        }
    }

    /// The same number as an integer or a float, if a column of that type needs it. Any other value stays as it is.
    pub fn as_in(self, column: ColumnType) -> Self {
        match (self, column) {
            (Self::Integer(integer), ColumnType::Float) => Self::Float(integer as f64),
            (Self::Float(float), ColumnType::Integer | ColumnType::LargeInteger) => Self::Integer(float as i64),
            _ => self,
        }
    }
}

impl ColumnType {
    /// The type that holds the values of both exactly, if there is one.
    pub fn joined(self, other: Self) -> Option<Self> {
        match (self, other) {
            _ if self == other => Some(self),
            (Self::Null, only) | (only, Self::Null) => Some(only),
            (Self::Integer, wider @ (Self::LargeInteger | Self::Float))
            | (wider @ (Self::LargeInteger | Self::Float), Self::Integer) => Some(wider),
            _ => None,
        }
    }

    /// Says that a value of this type has come in a column that held `earlier` ones.
    pub fn clash(self, earlier: Self, name: &str) -> String {
        format!("the kept field {name:?} holds {}, and an earlier record's holds {}", self.noun(), earlier.noun())
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "a boolean",
            Self::Integer => "an integer",
            Self::LargeInteger => "an integer above 2^53, which a float may round",
            Self::Float => "a float",
            Self::Text => "a string",
        }
    }
}

#[derive(Clone, Copy, Default)]
enum Cell {
    #[default]
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text {
        start: usize,
        len: u32,
    },
}

/// Values of any types, with all their text in one buffer.
#[derive(Clone, Default)]
pub struct Values {
    cells: Vec<Cell>,
    text: String,
}

impl Values {
    /// Arrow counts a page's bytes in 31 bits, and this leaves room for several values in one.
    pub const LONGEST_TEXT: usize = 1 << 28;

    pub fn nulls(count: usize) -> Self {
        Self { cells: vec![Cell::Null; count], text: String::new() }
    }

    pub fn count(&self) -> usize {
        self.cells.len()
    }

    pub fn clear(&mut self) {
        self.cells.clear();
        self.text.clear();
    }

    #[inline]
    pub fn push(&mut self, value: Scalar) {
        let cell = self.cell_of(value);
        self.cells.push(cell);
    }

    #[inline]
    pub fn set(&mut self, index: usize, value: Scalar) {
        self.cells[index] = self.cell_of(value);
    }

    #[inline]
    fn cell_of(&mut self, value: Scalar) -> Cell {
        match value {
            Scalar::Null => Cell::Null,
            Scalar::Boolean(boolean) => Cell::Boolean(boolean),
            Scalar::Integer(integer) => Cell::Integer(integer),
            Scalar::Float(float) => Cell::Float(float),
            Scalar::Text(text) => {
                let start = self.text.len();
                self.text.push_str(text);
                Cell::Text { start, len: text.len() as u32 }
            }
        }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Scalar<'_> {
        match self.cells[index] {
            Cell::Null => Scalar::Null,
            Cell::Boolean(boolean) => Scalar::Boolean(boolean),
            Cell::Integer(integer) => Scalar::Integer(integer),
            Cell::Float(float) => Scalar::Float(float),
            Cell::Text { start, len } => Scalar::Text(&self.text[start..start + len as usize]),
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Scalar<'_>> {
        (0..self.count()).map(|index| self.get(index))
    }
}

/// A row of values for each document, and the type that each column has so far.
#[derive(Clone, Default)]
pub struct Table {
    pub names: Vec<String>,
    pub types: Vec<ColumnType>,
    values: Values,
}

impl Table {
    pub fn new(names: &[String]) -> Self {
        Self { names: names.into(), types: vec![ColumnType::Null; names.len()], values: Values::default() }
    }

    pub fn rows(&self) -> usize {
        self.values.count().checked_div(self.names.len()).unwrap_or(0)
    }

    pub fn get(&self, row: usize, column: usize) -> Scalar<'_> {
        self.values.get(row * self.names.len() + column)
    }

    /// Adds whole rows, given one value after another. An error has the row among these, and what is wrong with it.
    pub fn extend<'a>(&mut self, values: impl Iterator<Item = Scalar<'a>>) -> Result<(), (usize, String)> {
        for (value, (number, column)) in values.zip((0..self.names.len()).cycle().enumerate()) {
            let earlier = self.types[column];
            let clash = || (number / self.names.len(), value.kind().clash(earlier, &self.names[column]));
            self.types[column] = earlier.joined(value.kind()).ok_or_else(clash)?;
            self.values.push(value);
        }
        Ok(())
    }
}
