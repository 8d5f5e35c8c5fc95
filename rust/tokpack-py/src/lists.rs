//! Python's lists and arrays of ids, as one array or as JSON. NumPy and `json` take several times as long for that.

use std::ffi::c_long;

use bytemuck::Zeroable;
use numpy::{Element, IntoPyArray, PyArray1, PyArrayMethods};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyString};
use tokpack_ingest::input::json::write_integers;
use tokpack_io::{memory, parallel, simd};

use crate::convert::{Array, exception};

/// A thread copies this many ids at a time. Fewer are not worth its start.
const TASK_IDS: usize = 1 << 19;

/// Copies the items of a list to `ids`. Fails unless all are integers of 32 signed bits or, with `takes_booleans`,
/// booleans.
#[allow(unsafe_code)]
fn read_list(list: &Bound<PyList>, takes_booleans: bool, ids: &mut [i32]) -> Option<()> {
    assert_eq!(list.len(), ids.len());
    for (id, index) in ids.iter_mut().zip(0..) {
        let mut overflow = 0;
        // PyO3's iterator counts a reference to each item, which more than triples the time.
        // SAFETY: the index is within the list. This thread holds the GIL, and reading an exact `int` or a `bool` runs
        // no Python code, so the list cannot change and keeps the borrowed item alive.
        let value: c_long = unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), index);
            if ffi::PyLong_CheckExact(item) == 0 && !(takes_booleans && ffi::PyBool_Check(item) != 0) {
                return None;
            }
            ffi::PyLong_AsLongAndOverflow(item, &mut overflow)
        };
        *id = i32::try_from(value).ok().filter(|_| overflow == 0)?;
    }
    Some(())
}

/// Returns the `count` items of some lists, back to back. It returns None unless all are ids or, with
/// `takes_booleans`, booleans.
#[pyfunction]
pub fn flatten_lists<'py>(
    lists: &Bound<'py, PyList>,
    count: usize,
    takes_booleans: bool,
) -> PyResult<Option<Array<'py, i32>>> {
    let mut flat: Vec<i32> = memory::zeroed(count).map_err(exception)?;
    let mut rest = &mut flat[..];
    for list in lists {
        lists.py().check_signals()?;
        let Ok(list) = list.cast_exact::<PyList>() else { return Ok(None) };
        let Some(own) = rest.split_off_mut(..list.len()) else { return Ok(None) };
        if read_list(list, takes_booleans, own).is_none() || own.iter().fold(0, |bits, id| bits | id) < 0 {
            return Ok(None);
        }
    }
    Ok(rest.is_empty().then(|| flat.into_pyarray(lists.py())))
}

/// Returns the items of some arrays back to back, in at most 32 bits. It returns None unless the arrays are contiguous,
/// have one dimension and the same usual type, and hold only ids.
#[pyfunction]
pub fn flatten_arrays<'py>(arrays: &Bound<'py, PyList>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let arrays: Vec<_> = arrays.iter().collect();
    concatenate(&arrays, |id: i64| id as i32)
        .or_else(|| concatenate(&arrays, |id: i32| id))
        .or_else(|| concatenate(&arrays, |id: u32| id as i32))
        .or_else(|| concatenate(&arrays, |id: u16| id))
        .transpose()
}

/// Does the work of [`flatten_arrays`] for arrays of the type `Given`, on all cores.
#[allow(unsafe_code)]
fn concatenate<'py, Given: Element + Copy + Into<i64>, Id: Element + Zeroable>(
    arrays: &[Bound<'py, PyAny>],
    narrow: impl Fn(Given) -> Id + Sync,
) -> Option<PyResult<Bound<'py, PyAny>>> {
    let py = arrays.first()?.py();
    let mut slices = Vec::new();
    for array in arrays {
        // The crate's checked borrow takes quadratic time for views of one array.
        // SAFETY: the array outlives the slice. The GIL is held until the last read, so Python cannot write to it.
        let slice = unsafe { array.cast_exact::<PyArray1<Given>>().ok()?.as_slice() }.ok()?;
        slices.extend(slice.chunks(TASK_IDS));
    }
    let mut flat: Vec<Id> = match memory::zeroed(slices.iter().map(|slice| slice.len()).sum()) {
        Ok(flat) => flat,
        Err(error) => return Some(Err(exception(error))),
    };

    let mut tasks = Vec::new();
    let mut rest = &mut flat[..];
    let mut first = 0;
    let mut count = 0;
    for (index, slice) in slices.iter().enumerate() {
        count += slice.len();
        if count >= TASK_IDS || index + 1 == slices.len() {
            tasks.push((&slices[first..=index], rest.split_off_mut(..count)?));
            first = index + 1;
            count = 0;
        }
    }
    let copy = |(slices, mut ids): (&[&[Given]], &mut [Id])| {
        simd::vectorized(
            #[inline(always)]
            || {
                let mut all_bits = 0;
                for slice in slices {
                    for (id, &given) in
                        ids.split_off_mut(..slice.len()).expect("it was cut to fit").iter_mut().zip(*slice)
                    {
                        all_bits |= given.into();
                        *id = narrow(given);
                    }
                }
                if (0..=i32::MAX.into()).contains(&all_bits) { Ok(()) } else { Err(()) }
            },
        )
    };
    parallel::try_map_on_all_cores(tasks.into_iter(), copy).ok()?;
    Some(Ok(flat.into_pyarray(py).into_any()))
}

/// Returns a record as `encode` would write it, if it is a dict with a list of integers, and otherwise None.
///
/// `encode` must write JSON without spaces. It still writes the keys, and all other values.
#[pyfunction]
pub fn json_with_ids(record: &Bound<PyAny>, encode: &Bound<PyAny>) -> PyResult<Option<String>> {
    let Ok(record) = record.cast_exact::<PyDict>() else { return Ok(None) };
    let begins_with_an_id = |value: Bound<PyAny>| {
        let first = value.cast_exact::<PyList>().ok().and_then(|list| list.iter().next());
        first.is_some_and(|first| first.is_exact_instance_of::<PyInt>())
    };
    if !record.iter().any(|(_, value)| begins_with_an_id(value)) {
        return Ok(None);
    }
    let mut json = vec![b'{'];
    let mut ids = Vec::new();
    let append_encoded = |json: &mut Vec<u8>, value: &Bound<PyAny>| {
        encode.call1((value,))?.extract().map(|text: &str| json.extend(text.as_bytes()))
    };
    for item in record.items() {
        let (key, value): (Bound<PyAny>, Bound<PyAny>) = item.extract()?;
        if !key.is_exact_instance_of::<PyString>() {
            return Ok(None);
        }
        append_encoded(&mut json, &key)?;
        json.push(b':');
        let list = value.cast_exact::<PyList>().ok();
        ids.resize(list.map_or(0, |list| list.len()), 0);
        if list.and_then(|list| read_list(list, false, &mut ids)).is_some() {
            json.reserve(8 * ids.len());
            write_integers(&ids, &mut json);
        } else {
            append_encoded(&mut json, &value)?;
        }
        json.push(b',');
    }
    json.pop();
    json.push(b'}');
    Ok(Some(String::from_utf8(json)?))
}
