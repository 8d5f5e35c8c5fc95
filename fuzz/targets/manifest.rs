//! A manifest that is accepted opens, and every use of its store gives a result or an error.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use tokpack_io::Location;
use tokpack_store::{self as store, Manifest};

/// A folder with the shards of the store that the seed manifest describes.
static ROOT: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/format-1/text");
    for folder in ["tokens", "origins", "skipped", "tokenizer"] {
        std::os::unix::fs::symlink(Path::new(fixture).join(folder), root.path().join(folder)).unwrap();
    }
    root
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if Manifest::parse(bytes, &Location::parse("manifest.json")).is_ok() {
        std::fs::write(ROOT.path().join("manifest.json"), bytes).unwrap();
        let root = Location::from(ROOT.path());
        let documents = store::open(&root, store::Access::on_disk(false), false).unwrap();
        let _ = (documents.lengths(), store::verify(&documents, Some(4)), documents.skipped(9));
        let _ = (0..documents.count().min(9)).try_for_each(|index| documents.get(index)?.origin().map(drop));
    }
});
