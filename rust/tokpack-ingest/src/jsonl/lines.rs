//! Where each record of a plain JSONL file starts, cached by the file's contents.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokpack_io::{AtomicFile, Digest, Error, Location, Reason, Result, cancel, fingerprint, parallel};

use super::arrays::ArrayWriter;
use crate::input::{Block, Budget, FileOptions, FileReader, Part, ReadOptions, Reader, is_plain_lines, plan_units};

const TASK_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct IndexedChunk {
    offsets: Vec<u64>,
    blanks: Vec<u64>,
    digest: Digest,
}

/// Indexes a file under `cache`, and returns the folder of the index. It reads the file only if its stamp is new.
///
/// The folder has `offsets.npy`, with each record's first byte and then the file's size, and `blanks.npy`, with the
/// number of records before each blank line.
pub fn index_lines(path: &Path, cache: &Path) -> Result<PathBuf> {
    let file = plan_units(&[path.into()], u64::MAX, &FileOptions::default())?.remove(0).remove(0);
    let stamps = cache.join("stamps");
    let stamp = stamps.join(fingerprint(serde_json::json!(file).to_string().as_bytes()));
    if let Some(name) = Location::from(&*stamp).read_if_present()? {
        let folder = cache.join(&*String::from_utf8_lossy(&name));
        if ["offsets.npy", "blanks.npy"].iter().all(|name| folder.join(name).exists()) {
            return Ok(folder);
        }
    }
    if !is_plain_lines(&file, &FileOptions::default())? {
        let fix = "Write a store with tokpack.tokenize, or read it in order with tokpack.StreamingDataset";
        let message = format!("only plain JSONL has random access, and this is compressed or of another format. {fix}");
        return Err(Error::input(Reason::Unsupported, message).in_file(path));
    }
    Location::from(&*stamps).make_folder()?;
    let mut offsets = ArrayWriter::new(&stamps)?;
    let mut blanks = ArrayWriter::new(&stamps)?;
    let mut digest = Digest::default();
    for_each_block(&file, |mut chunk| {
        for before in chunk.blanks.iter_mut() {
            *before += offsets.count;
        }
        digest.append(chunk.digest);
        blanks.extend(&chunk.blanks)?;
        offsets.extend(&chunk.offsets)
    })?;
    offsets.extend(&[file.end])?;
    let name = format!("1-{}-{}", digest.fingerprint(), file.end);
    let folder = cache.join(&name);
    Location::from(&*folder).make_folder()?;
    blanks.publish(&folder.join("blanks.npy"))?;
    offsets.publish(&folder.join("offsets.npy"))?;
    AtomicFile::with(&Location::Disk(stamps.into()), |out| out.write_all(name.as_bytes()))?
        .publish(&Location::Disk(stamp.into()))?;
    Ok(folder)
}

impl IndexedChunk {
    fn of(block: &Block) -> Self {
        let mut chunk = Self::default();
        let mut at = block.first_byte.unwrap_or(0);
        for record in block.records() {
            if record.is_blank() {
                chunk.blanks.push(chunk.offsets.len() as u64)
            } else {
                chunk.offsets.push(at)
            }
            chunk.digest.push_record(record.bytes());
            at += record.bytes().len() as u64 + 1;
        }
        chunk
    }
}

/// Indexes the blocks of a plain file on all cores, and hands the results to `collect` in order.
fn for_each_block(file: &Part, mut collect: impl FnMut(IndexedChunk) -> Result<()>) -> Result<()> {
    let threads = parallel::available_threads();
    let budget = Budget::new(usize::MAX);
    let options = Arc::new(ReadOptions::new(Vec::new(), usize::MAX >> 2, true, TASK_BYTES));
    let mut reader = FileReader::new(vec![file.clone()], options);
    let mut blocks = vec![Block::default(); 8 * threads];
    loop {
        cancel::check()?;
        let mut count = 0;
        while let Some(block) = blocks.get_mut(count) {
            block.clear();
            if !reader.next(block, &budget.lease())? {
                break;
            }
            count += 1;
        }
        if count == 0 {
            return file.check_unchanged();
        }
        let load = |block: &mut Block| block.load(&budget.lease()).map(|()| IndexedChunk::of(block));
        parallel::try_map(blocks[..count].iter_mut(), threads, load)?.into_iter().try_for_each(&mut collect)?;
    }
}
