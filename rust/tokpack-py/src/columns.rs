//! A column's values as arrays, and views with further columns.

use std::collections::HashMap;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyString;
use tokpack_io::fork::between_forks;
use tokpack_store::{Blob, Column, ColumnType, Scalar, TokenColumn, Values};

use crate::convert::{Array, Plain, cancellable, reading};
use crate::store::Documents;

/// Equal strings share one object, for up to this many different ones. A column with more has few that repeat.
const MAX_SHARED_STRINGS: usize = 1 << 16;

fn column_of(py: Python, documents: &Documents, name: &str) -> PyResult<Column> {
    cancellable(py, || between_forks(|| documents.inner.column(name)))
}

/// The values, as an array, and whether each is null. A null's place has a zero.
#[pyfunction]
pub fn column<'py>(
    py: Python<'py>,
    documents: &Documents,
    name: &str,
) -> PyResult<(Bound<'py, PyAny>, Array<'py, bool>)> {
    let Column { kind, values } = column_of(py, documents, name)?;
    let data = match kind {
        ColumnType::Boolean => {
            PyArray1::from_iter(py, values.iter().map(|value| value == Scalar::Boolean(true))).into_any()
        }
        ColumnType::Integer | ColumnType::LargeInteger => {
            let integers = values.iter().map(|value| if let Scalar::Integer(integer) = value { integer } else { 0 });
            PyArray1::from_iter(py, integers).into_any()
        }
        ColumnType::Float | ColumnType::Null => {
            let floats = values.iter().map(|value| if let Scalar::Float(float) = value { float } else { 0.0 });
            PyArray1::from_iter(py, floats).into_any()
        }
        ColumnType::Text => {
            let texts = values.iter().map(|value| if let Scalar::Text(text) = value { text } else { "" });
            let mut shared: HashMap<&str, Bound<PyString>, foldhash::fast::RandomState> = HashMap::default();
            let objects = texts.map(|text| match shared.get(text) {
                Some(known) => known.clone(),
                None if shared.len() < MAX_SHARED_STRINGS => {
                    shared.entry(text).or_insert(PyString::new(py, text)).clone()
                }
                None => PyString::new(py, text),
            });
            PyArray1::from_iter(py, objects.map(|object| object.into_any().unbind())).into_any()
        }
    };
    Ok((data, PyArray1::from_iter(py, values.iter().map(|value| value == Scalar::Null))))
}

/// A hash of each value, and how many of them are null.
#[pyfunction]
pub fn column_hashes<'py>(py: Python<'py>, documents: &Documents, name: &str) -> PyResult<(Array<'py, u64>, usize)> {
    let values = column_of(py, documents, name)?.values;
    let (hashes, nulls): (Vec<u64>, usize) = py.detach(|| {
        (values.iter().map(Scalar::hash).collect(), values.iter().filter(|&value| value == Scalar::Null).count())
    });
    Ok((hashes.into_pyarray(py), nulls))
}

#[derive(FromPyObject)]
pub enum GivenValues<'py> {
    Booleans(PyReadonlyArray1<'py, bool>),
    Integers(PyReadonlyArray1<'py, i64>),
    Floats(PyReadonlyArray1<'py, f64>),
    Texts(Vec<String>),
}

impl GivenValues<'_> {
    fn with_nulls(&self, is_null: PyReadonlyArray1<bool>) -> PyResult<Values> {
        let scalars: Box<dyn Iterator<Item = Scalar>> = match self {
            Self::Booleans(array) => Box::new(array.as_slice()?.iter().copied().map(Scalar::Boolean)),
            Self::Integers(array) => Box::new(array.as_slice()?.iter().copied().map(Scalar::Integer)),
            Self::Floats(array) => Box::new(array.as_slice()?.iter().copied().map(Scalar::Float)),
            Self::Texts(texts) => Box::new(texts.iter().map(|text| Scalar::Text(text))),
        };
        let mut values = Values::default();
        for (value, &is_null) in scalars.zip(is_null.as_slice()?) {
            values.push(if is_null { Scalar::Null } else { value });
        }
        Ok(values)
    }
}

/// The hashes that [`column_hashes`] gives for a column of these values.
#[pyfunction]
pub fn value_hashes<'py>(given: GivenValues, is_null: PyReadonlyArray1<'py, bool>) -> PyResult<Array<'py, u64>> {
    let py = is_null.py();
    Ok(PyArray1::from_iter(py, given.with_nulls(is_null)?.iter().map(Scalar::hash)))
}

#[pyfunction]
pub fn with_column(
    py: Python,
    documents: &Documents,
    name: &str,
    given: GivenValues,
    is_null: PyReadonlyArray1<bool>,
) -> PyResult<Documents> {
    let values = given.with_nulls(is_null)?;
    cancellable(py, || documents.inner.with_column(name, values)).map(Into::into)
}

/// `values` are the bytes of all documents' values, back to back.
#[pyfunction]
pub fn with_token_column(
    py: Python,
    documents: &Documents,
    column: Plain<TokenColumn>,
    values: PyReadonlyArray1<u8>,
) -> PyResult<Documents> {
    let values = values.as_slice()?;
    cancellable(py, || documents.inner.with_token_column(column.0, Blob::memory(values.to_vec().into())))
        .map(Into::into)
}

/// The bytes of a column's values for `pieces`, which has a document, a start and a length for each.
#[pyfunction]
pub fn token_values<'py>(
    py: Python<'py>,
    documents: &Documents,
    column: Plain<TokenColumn>,
    pieces: PyReadonlyArray1<i64>,
) -> PyResult<Array<'py, u8>> {
    let piece = |&[index, start, length]: &[i64; 3]| (index as usize, start as usize..(start + length) as usize);
    let pieces: Vec<_> = pieces.as_slice()?.as_chunks().0.iter().map(piece).collect();
    let mut values = Vec::new();
    reading(py, documents.inner.is_remote(), || documents.inner.read_token_column(&column.0, &pieces, &mut values))?;
    Ok(values.into_pyarray(py))
}
