//! A Megatron index that is accepted has offsets that rise from 0 to its tokens.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(summary) = tokpack_store::index::parse(bytes)
        && let Some(offsets) = summary.offsets
    {
        assert_eq!((offsets[0], offsets[summary.documents as usize]), (0, summary.tokens));
        assert!(offsets.is_sorted());
    }
});
