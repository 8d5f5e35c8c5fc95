//! The file of a view's indices: the difference of each from the one before as an i64, all under zlib.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use tokpack_io::{Error, IoContext, Result, cancel, memory};

use crate::store::Blob;

/// The work can be cancelled after every so many indices.
const AT_ONCE: usize = 1 << 18;

pub(super) fn encode_indices(indices: &[u64]) -> Result<Vec<u8>> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(2));
    let mut last = 0;
    for some in indices.chunks(AT_ONCE) {
        cancel::check()?;
        let differences = some.iter().map(|&index| index.wrapping_sub(std::mem::replace(&mut last, index)));
        encoder.write_all(bytemuck::cast_slice(&Vec::from_iter(differences))).io_context("compress", "indices")?;
    }
    encoder.finish().io_context("compress", "indices")
}

/// Reads `count` indices, and fails unless each is below `stored`.
pub(super) fn decode_indices(file: &Blob, count: usize, stored: u64) -> Result<Vec<u64>> {
    let damaged = |fault: io::Error| Error::damaged(file.path(), fault);
    let bytes = file.read(0..file.size())?;
    let mut decoder = ZlibDecoder::new(&*bytes);
    let mut indices: Vec<u64> = memory::zeroed(count)?;
    let mut last = 0u64;
    for some in indices.chunks_mut(AT_ONCE) {
        cancel::check()?;
        decoder.read_exact(bytemuck::cast_slice_mut(some)).map_err(damaged)?;
        for index in some {
            last = last.wrapping_add(*index);
            if last >= stored {
                return Err(Error::damaged(file.path(), "it names a document that its sources do not have"));
            }
            *index = last;
        }
    }
    Ok(indices)
}
