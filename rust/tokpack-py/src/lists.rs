//! Python's lists of ids as arrays. NumPy looks at each item twice, first to find its type.

use numpy::IntoPyArray;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyList};

use crate::convert::{Array, exception};

/// Returns the `count` items of some lists, back to back. It returns None unless all are integers of 32 signed bits or,
/// with `takes_booleans`, booleans.
#[pyfunction]
pub fn flatten_lists<'py>(
    lists: &Bound<'py, PyList>,
    count: usize,
    takes_booleans: bool,
) -> PyResult<Option<Array<'py, i32>>> {
    let mut flat: Vec<i32> = tokpack_io::memory::zeroed(count).map_err(exception)?;
    let mut rest = &mut flat[..];
    for list in lists {
        lists.py().check_signals()?;
        let Ok(list) = list.cast_exact::<PyList>() else { return Ok(None) };
        let Some(own) = rest.split_off_mut(..list.len()) else { return Ok(None) };
        for (place, item) in own.iter_mut().zip(list) {
            let is_taken =
                item.is_exact_instance_of::<PyInt>() || takes_booleans && item.is_exact_instance_of::<PyBool>();
            match is_taken.then(|| item.extract()) {
                Some(Ok(value)) => *place = value,
                _ => return Ok(None),
            }
        }
    }
    Ok(rest.is_empty().then(|| flat.into_pyarray(lists.py())))
}
