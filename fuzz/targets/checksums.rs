//! However a shard's files and their checksums are damaged, each read gives the right data or an error, and `verify` fails.
//!
//! The input is a list of edits of five bytes each: the file, the kind of edit, two for its place, and a value.
#![no_main]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tokpack_io::{Location, Result};
use tokpack_store::{self as store, Access, Contents, Documents};

/// What is read of one document: its ids, its mask and its line.
type Read = (Vec<u32>, Option<Vec<u8>>, Option<u64>);

struct Sound {
    folder: tempfile::TempDir,
    files: Vec<(PathBuf, Vec<u8>)>,
    documents: Vec<Read>,
}

static SOUND: LazyLock<Sound> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/format-1/checksums/store/.");
    assert!(Command::new("cp").arg("-r").arg(sample).arg(folder.path()).status().unwrap().success());
    let root = Location::from(folder.path());
    let paths = ["checksums", "tokens", "masks", "origins", "groups"].map(|name| root.join(name).list().unwrap());
    let files = paths.concat().iter().map(|path| (PathBuf::from(path), path.read().unwrap())).collect();
    let opened = store::open(&root, Access::on_disk(true), false).unwrap();
    let documents = (0..opened.count()).map(|index| read(&opened, index).unwrap()).collect();
    Sound { folder, files, documents }
});

fn read(documents: &Documents, index: usize) -> Result<Read> {
    let document = documents.get(index)?;
    let mut contents = Contents::default();
    contents.load(&document)?;
    let mask = contents.mask().map(Vec::from);
    Ok((contents.ids, mask, document.origin()?.map(|(_, line)| line)))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut files = SOUND.files.clone();
    for &[file, kind, low, high, value] in input.as_chunks().0 {
        let (_, bytes) = &mut files[usize::from(file) % SOUND.files.len()];
        let at = usize::from(u16::from_le_bytes([low, high])) % (bytes.len() + 1);
        match kind % 5 {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, value),
            2 => bytes.rotate_left(at),
            3 => bytes[at..].iter_mut().take(1).for_each(|byte| *byte ^= value),
            _ => bytes[at..].iter_mut().take(value.into()).for_each(|byte| *byte = 0),
        }
    }
    let changed: Vec<_> = files.iter().zip(&SOUND.files).filter(|(edited, sound)| edited != sound).collect();
    changed.iter().for_each(|((path, bytes), _)| std::fs::write(path, bytes).unwrap());

    let access = Access::on_disk(input.len().is_multiple_of(2));
    let documents = store::open(&Location::from(SOUND.folder.path()), access, false).unwrap();
    for (index, expected) in SOUND.documents.iter().enumerate() {
        match read(&documents, index) {
            Ok(found) => assert_eq!(found, *expected),
            Err(error) => assert!(changed.iter().any(|((path, _), _)| error.path() == Some(path.as_os_str()))),
        }
    }
    assert_eq!(store::verify(&documents, Some(4)).is_ok(), changed.is_empty());
    drop(documents);
    changed.iter().for_each(|(_, (path, bytes))| std::fs::write(path, bytes).unwrap());
});
