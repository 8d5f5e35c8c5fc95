//! A column's values as arrays.

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use tokpack_io::fork::between_forks;
use tokpack_store::{Column, ColumnType, Scalar};

use crate::convert::{Array, cancellable};
use crate::store::Documents;

fn column_of(py: Python, documents: &Documents, name: &str) -> PyResult<Column> {
    cancellable(py, || between_forks(|| documents.inner.column(name)))
}

/// The values, as an array or else a list of strings, and whether each is null. A null's place has a zero.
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
            PyList::new(py, texts.map(|text| PyString::new(py, text)))?.into_any()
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
