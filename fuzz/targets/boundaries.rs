//! OLMo-core's and datatrove's boundaries, where accepted, rise from 0.
#![no_main]

use tokpack_store::foreign::{parse_datatrove, parse_olmo};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for offsets in [parse_olmo(bytes, 1000), parse_datatrove(bytes)].into_iter().flatten() {
        assert!(offsets[0] == 0 && offsets.is_sorted());
    }
});
