//! A manifest that is accepted opens, and every use of its store gives a result or an error.
#![no_main]

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use tokpack_io::Location;
use tokpack_store::{self as store, Manifest};

/// A folder with the files of the stores that the seed manifests describe.
static ROOT: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    for store in ["text", "checksums/store"] {
        let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/format-1").join(store).join(".");
        assert!(Command::new("cp").arg("-r").arg(files).arg(root.path()).status().unwrap().success());
    }
    root
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if Manifest::parse(bytes, &Location::parse("manifest.json")).is_ok() {
        std::fs::write(ROOT.path().join("manifest.json"), bytes).unwrap();
        let root = Location::from(ROOT.path());
        let documents = store::open(&root, store::Access::on_disk(false), false).unwrap();
        let _ = (documents.lengths(), store::verify(&documents, Some(4)), documents.skipped(9));
        let _ = (documents.tokenizer_files(), documents.check_older_shards());
        let _ = (0..documents.count().min(9)).try_for_each(|index| documents.get(index)?.origin().map(drop));
    }
});
