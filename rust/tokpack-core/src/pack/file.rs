//! The plan file: a fixed preamble, a JSON header and the four arrays. `docs/format.md` specifies it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use memmap2::{Mmap, MmapMut};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::plan::{Arrays, Storage};
use super::{Header, Plan};
use crate::error::Doing;
use crate::files::{self, Draft};
use crate::{Error, Result, store};

const MAGIC: &[u8; 8] = b"TOKPLAN\0";
const VERSION: u64 = 1;
/// The magic, the version, the checksum of all that follows, and the header's size.
const PREAMBLE_BYTES: usize = 32;

impl Plan {
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut start = Vec::new();
        let _ = File::open(path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
        if !MAGIC.starts_with(&start) {
            return Err(Error::Plan(format!(
                "{} exists and is not a plan, so it is left alone. Name another file",
                path.display()
            )));
        }
        let (head, folder) = (self.head(), files::folder_of(path));
        files::make_folder(&folder)?;
        let mut parts = std::iter::once(&head[..]).chain(self.arrays().bytes());
        Draft::with(&folder, |out| parts.try_for_each(|bytes| out.write_all(bytes)))?.publish(path)?;
        files::sync_folder(&folder)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&[&self.head()[..]][..], &self.arrays().bytes()].concat().concat()
    }

    /// All that comes before the arrays.
    fn head(&self) -> Vec<u8> {
        let mut header = serde_json::json!(self.header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let (size, mut checksum) = ((header.len() as u64).to_le_bytes(), Xxh3::new());
        [&size[..], &header].into_iter().chain(self.arrays().bytes()).for_each(|bytes| checksum.update(bytes));
        [&[*MAGIC, VERSION.to_le_bytes(), checksum.digest().to_le_bytes(), size].concat()[..], &header].concat()
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::mapped(store::map_file(&File::open(path).doing("open", path)?, path)?, path)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let path = Path::new("<bytes>");
        let mut map = MmapMut::map_anon(bytes.len()).doing("map", path)?;
        map.copy_from_slice(bytes);
        Self::mapped(map.make_read_only().doing("map", path)?, path)
    }

    fn mapped(map: Mmap, path: &Path) -> Result<Self> {
        let (header, start) = Header::parse(&map, path)?;
        Ok(Self { header, storage: Storage::Mapped(map, start) })
    }
}

impl Header {
    /// Checks a whole plan file, and returns its header and the byte at which its arrays begin.
    fn parse(bytes: &[u8], path: &Path) -> Result<(Self, usize)> {
        let damaged =
            |fault: &str| Error::Plan(format!("{} is damaged: {fault}. Copy it again, or pack anew", path.display()));
        let Some(preamble) = bytes.first_chunk::<PREAMBLE_BYTES>().filter(|_| bytes.starts_with(MAGIC)) else {
            return Err(Error::Plan(format!("{} is not a tokpack plan. Check the path", path.display())));
        };
        let [_, version, checksum, size]: [u64; 4] = bytemuck::cast(*preamble);
        if version > VERSION {
            return Err(Error::Plan(Error::newer_format(path, version, VERSION)));
        }
        if version == 0 || checksum != xxh3_64(&bytes[PREAMBLE_BYTES - 8..]) {
            return Err(damaged("its checksum is wrong"));
        }
        let (header, rest) =
            bytes[PREAMBLE_BYTES..].split_at_checked(size as usize).ok_or_else(|| damaged("it ends in its header"))?;
        let header: Self = serde_json::from_slice(header).map_err(|error| damaged(&error.to_string()))?;
        header.options.check().map_err(|error| damaged(&error.to_string()))?;
        let arrays = arrays(&header, rest).ok_or_else(|| damaged("its arrays do not have the sizes in its header"))?;
        let Arrays { offsets, documents, starts, lengths } = arrays;
        if offsets[0] != 0 || offsets[arrays.packs()] != documents.len() as i64 || !offsets.is_sorted() {
            return Err(damaged("its offsets do not rise from 0 to the number of pieces"));
        }
        let known = |&document: &i64| u64::try_from(document).is_ok_and(|document| document < header.stats.documents);
        if !documents.iter().all(known)
            || starts.iter().any(|&start| start < 0)
            || lengths.iter().any(|&length| length <= 0)
        {
            return Err(damaged("a piece lies outside its documents"));
        }
        let room = |pack| {
            arrays.pack(pack).map(|(_, piece)| u64::from(header.options.size_of(piece.len() as u32))).sum::<u64>()
        };
        if let Some(pack) = (0..arrays.packs()).find(|&pack| room(pack) > header.options.bin().room.into()) {
            return Err(damaged(&format!("pack {pack} is longer than seq_len")));
        }
        Ok((header, bytes.len() - rest.len()))
    }
}

pub(super) fn arrays<'a>(header: &Header, mut bytes: &'a [u8]) -> Option<Arrays<'a>> {
    fn take<'a, T: bytemuck::Pod>(bytes: &mut &'a [u8], count: u64) -> Option<&'a [T]> {
        bytemuck::try_cast_slice(bytes.split_off(..(count as usize).checked_mul(size_of::<T>())?)?).ok()
    }
    let arrays = Arrays {
        offsets: take(&mut bytes, header.stats.packs.checked_add(1)?)?,
        documents: take(&mut bytes, header.pieces)?,
        starts: take(&mut bytes, header.pieces)?,
        lengths: take(&mut bytes, header.pieces)?,
    };
    bytes.is_empty().then_some(arrays)
}
