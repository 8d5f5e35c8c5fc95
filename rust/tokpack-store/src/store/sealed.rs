//! JSON files that end with a checksum of their own bytes, as their last key.

use serde::Serialize;
use tokpack_io::fingerprint;

const BEFORE: &[u8] = b",\"checksum\":\"";
const DIGITS: usize = 32;
const AFTER: &[u8] = b"\"}\n";

/// What the end of a file says of its bytes.
#[derive(PartialEq)]
pub(super) enum Seal {
    /// It has no checksum there. Older releases wrote none.
    Absent,
    Intact,
    Broken,
}

/// Returns a struct as a JSON object whose last key is the checksum of the bytes before it.
pub(super) fn to_json(object: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(object).expect("its maps have strings for keys");
    bytes.pop();
    let checksum = fingerprint(&bytes);
    bytes.extend([BEFORE, checksum.as_bytes(), AFTER].concat());
    bytes
}

pub(super) fn seal_of(bytes: &[u8]) -> Seal {
    let parts = bytes.strip_suffix(AFTER).and_then(|rest| rest.split_last_chunk::<DIGITS>());
    match parts.and_then(|(rest, checksum)| Some((rest.strip_suffix(BEFORE)?, checksum))) {
        // A fuzzer could never get past a checksum.
        _ if cfg!(fuzzing) => Seal::Intact,
        Some((covered, checksum)) if fingerprint(covered).as_bytes() == checksum => Seal::Intact,
        Some(_) => Seal::Broken,
        None => Seal::Absent,
    }
}
