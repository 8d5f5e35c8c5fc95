//! A file of a store, or bytes in memory. A read succeeds only if its bytes have their checksum, where there is one.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokpack_encode::prefetch;
use tokpack_io::remote::RangeRequests;
use tokpack_io::{Error, Location, Reason, Result, cancel, checksums, parallel};
use twox_hash::XxHash3_128;

use super::manifest::SideFile;
use super::raw_file::{Access, FileRole, RawFile};
use super::replaced::diagnose_replacement;

/// A whole file is read in pieces of this size.
const PIECE_BYTES: usize = 16 << 20;

pub struct Blob {
    file: RawFile,
    check: Check,
}

enum Check {
    /// For other tools' files, and for the tokens, masks and index of an older store.
    None,
    /// A side file is hashed whole, before its first use.
    Whole {
        checksum: String,
        has_passed: AtomicBool,
    },
    Blocks(BlockCheck),
}

struct BlockCheck {
    /// The shard's file of checksums, and where this file's begin there.
    sums: Arc<Blob>,
    start: u64,
    /// For an index or columns, a bit for each block that has passed, since entries are far smaller. Tokens and masks
    /// are hashed at every read, as the system may have read them from the disk again.
    passed: OnceLock<Box<[AtomicU64]>>,
}

/// Some bytes that have not been checked yet, the whole blocks around them, and those blocks' checksums.
struct Unchecked<'a> {
    wanted: &'a [u8],
    blocks: &'a [u8],
    sums: &'a [u8],
}

impl Blob {
    pub fn memory(bytes: Bytes) -> Self {
        Self { file: RawFile::memory(bytes), check: Check::None }
    }

    /// A file as it is now, with no checksum.
    pub fn found(path: &Location, role: FileRole, access: &Access) -> Result<Self> {
        Ok(Self { file: RawFile::found(path, role, access)?, check: Check::None })
    }

    /// A file of a store, which must have that size and checksum.
    pub(super) fn side_file(path: Location, expected: &SideFile, access: &Access) -> Self {
        let check = Check::Whole { checksum: expected.checksum.clone(), has_passed: (expected.size == 0).into() };
        Self { file: RawFile::expected(path, expected.size, FileRole::Lookups, access), check }
    }

    /// A file of a store, with the side file that has the checksums of its blocks and their start there, if any.
    pub(super) fn in_blocks(file: RawFile, sums: Option<(Arc<Self>, u64)>) -> Self {
        let check = |(sums, start)| Check::Blocks(BlockCheck { sums, start, passed: OnceLock::new() });
        Self { file, check: sums.map_or(Check::None, check) }
    }

    /// Returns the same file, of which nothing has been mapped, cached or checked yet.
    fn reopened(&self) -> Self {
        self.with_files(&|file| Ok(file.reopened())).expect("reopening reads nothing")
    }

    /// Like [`Self::reopened`], for a pass over all of it.
    pub(super) fn downloaded(&self) -> Result<Self> {
        self.with_files(&RawFile::downloaded).map_err(diagnose_replacement)
    }

    fn with_files(&self, open: &dyn Fn(&RawFile) -> Result<RawFile>) -> Result<Self> {
        let file = open(&self.file)?;
        Ok(match &self.check {
            Check::None => Self { file, check: Check::None },
            Check::Whole { checksum, .. } => {
                Self { check: Check::Whole { checksum: checksum.clone(), has_passed: (file.len == 0).into() }, file }
            }
            Check::Blocks(check) => Self::in_blocks(file, Some((check.sums.with_files(open)?.into(), check.start))),
        })
    }

    pub fn path(&self) -> &Location {
        &self.file.path
    }

    pub fn size(&self) -> u64 {
        self.file.len
    }

    pub fn is_remote(&self) -> bool {
        self.file.is_remote()
    }

    pub fn avoids_mapping(&self) -> bool {
        self.file.avoids_mapping()
    }

    pub(super) fn has_checksums(&self) -> bool {
        !matches!(self.check, Check::None)
    }

    /// Lists what a read of that range needs to be fetched, if this is an object.
    pub fn want(&self, range: Range<u64>, wanted: &mut RangeRequests) {
        let Check::Blocks(check) = &self.check else { return self.file.want(range, wanted) };
        if !range.is_empty() && range.end <= self.size() {
            let blocks = checksums::whole_blocks(&range, self.size());
            if !check.have_passed(&blocks) {
                check.sums.file.want(check.range_of_sums(&blocks), wanted);
            }
            self.file.want(blocks, wanted);
        }
    }

    /// Drops a range, and its checksums, from the block cache.
    pub(super) fn evict(&self, range: &Range<u64>) {
        match &self.check {
            Check::None => self.file.evict(range.clone()),
            Check::Whole { .. } => self.file.evict(0..self.size()),
            Check::Blocks(check) => {
                let blocks = checksums::whole_blocks(range, self.size());
                check.sums.file.evict(check.range_of_sums(&blocks));
                self.file.evict(blocks);
            }
        }
    }

    #[inline]
    pub fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        match self.at_hand(range.clone()) {
            Some(bytes) => Ok(bytes.into()),
            None => self.fetch(range).map_err(diagnose_replacement),
        }
    }

    #[inline]
    pub fn array<const N: usize>(&self, at: u64) -> Result<[u8; N]> {
        Ok(bytemuck::pod_read_unaligned(&self.read(at..at.saturating_add(N as u64))?))
    }

    /// Shows `take` all of its bytes, a piece at a time.
    pub fn read_in_pieces(&self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        parallel::ranges(self.size() as usize, PIECE_BYTES).try_for_each(|piece| {
            cancel::check()?;
            take(&self.read(piece.start as u64..piece.end as u64)?)
        })
    }

    /// Computes the checksums of its blocks.
    pub(super) fn block_sums(&self) -> Result<Vec<u8>> {
        let mut sums = checksums::BlockSums::default();
        self.read_in_pieces(|piece| {
            sums.add(piece);
            Ok(())
        })?;
        Ok(sums.finish())
    }

    /// Returns a range if it is in memory or mapped, and is sound.
    #[inline]
    pub fn at_hand(&self, range: Range<u64>) -> Option<&[u8]> {
        match &self.check {
            Check::None => self.file.at_hand(range),
            Check::Whole { has_passed, .. } => self.file.at_hand(range).filter(|_| has_passed.load(Relaxed)),
            Check::Blocks(check) if self.file.role == FileRole::Lookups => {
                self.file.at_hand(range.clone()).filter(|_| check.have_passed(&range))
            }
            Check::Blocks(_) => {
                let Unchecked { wanted, blocks, sums } = self.unchecked(range)?;
                checksums::agree(blocks, sums).then_some(wanted)
            }
        }
    }

    /// Shows a range to `copy`, whose result must not be used if this fails.
    ///
    /// A mapped range is checked after that. Copying hides the wait for memory, and the check finds it in the cache.
    #[inline(always)]
    pub fn read_with(&self, range: Range<u64>, mut copy: impl FnMut(&[u8])) -> Result<()> {
        if let Some(Unchecked { wanted, blocks, sums }) = self.unchecked(range.clone()) {
            sums.first().into_iter().chain(sums.last()).for_each(|sum| prefetch(sum));
            copy(wanted);
            if checksums::agree(blocks, sums) {
                return Ok(());
            }
        }
        self.read(range).map(|bytes| copy(&bytes))
    }

    /// Returns a range of a file with checksums for its blocks, if both files are mapped.
    #[inline]
    fn unchecked(&self, range: Range<u64>) -> Option<Unchecked<'_>> {
        let Check::Blocks(check) = &self.check else { return None };
        let widened = checksums::whole_blocks(&(range.start..range.end.min(self.size())), self.size());
        let blocks = self.file.at_hand(widened.clone())?;
        let wanted =
            blocks.get((range.start - widened.start) as usize..range.end.checked_sub(widened.start)? as usize)?;
        Some(Unchecked { wanted, blocks, sums: check.sums.file.at_hand(check.range_of_sums(&widened))? })
    }

    /// Reads and checks a range. A cached block that fails is dropped, since its object may have been repaired.
    #[cold]
    fn fetch(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        if range.start > range.end || range.end > self.size() {
            let fault = format!("it has {} bytes, and bytes {range:?} are needed", self.size());
            return Err(Error::damaged(self.path(), fault));
        }
        match self.read_and_check(range.clone()) {
            Err(error) if error.reason() == Reason::Damaged && self.is_remote() => {
                self.evict(&range);
                Ok(self.reopened().read_and_check(range)?.into_owned().into())
            }
            read => read,
        }
    }

    fn read_and_check(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        if self.file.was_touched()? {
            self.forget_what_has_passed();
        }
        match &self.check {
            Check::Whole { has_passed, .. } if !has_passed.load(Relaxed) => {
                self.check_whole()?;
                has_passed.store(true, Relaxed);
                self.file.read(range)
            }
            Check::Blocks(check) if !range.is_empty() && !check.have_passed(&range) => self.read_blocks(check, range),
            _ => self.file.read(range),
        }
    }

    fn forget_what_has_passed(&self) {
        match &self.check {
            Check::None => {}
            Check::Whole { has_passed, .. } => has_passed.store(false, Relaxed),
            Check::Blocks(check) => check.passed.get().into_iter().flatten().for_each(|bits| bits.store(0, Relaxed)),
        }
    }

    /// Hashes all of a side file, and fails unless that gives the manifest's checksum.
    pub(super) fn check_whole(&self) -> Result<()> {
        let Check::Whole { checksum, .. } = &self.check else { return Ok(()) };
        let mut hash = XxHash3_128::new();
        for piece in parallel::ranges(self.size() as usize, PIECE_BYTES) {
            cancel::check()?;
            hash.write(&self.file.read(piece.start as u64..piece.end as u64)?);
        }
        let is_sound = format!("{:032x}", hash.finish_128()) == *checksum;
        if is_sound { Ok(()) } else { Err(Error::damaged(self.path(), "its checksum is not the one in the manifest")) }
    }

    /// Reads the whole blocks around a range, and returns the range if they have their checksums.
    fn read_blocks(&self, check: &BlockCheck, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        let blocks = checksums::whole_blocks(&range, self.size());
        let bytes = self.file.read(blocks.clone())?;
        check.sums.file.was_touched()?;
        if !checksums::agree(&bytes, &check.sums.file.read(check.range_of_sums(&blocks))?) {
            // The fault may lie in the checksums.
            check.sums.reopened().check_whole()?;
            let fault = format!("its bytes from {} to {} do not have their checksums", blocks.start, blocks.end);
            return Err(Error::damaged(self.path(), fault));
        }
        if self.file.role == FileRole::Lookups {
            check.note_passed(&blocks, self.size());
        }
        let wanted = (range.start - blocks.start) as usize..(range.end - blocks.start) as usize;
        Ok(match bytes {
            Cow::Borrowed(bytes) => bytes[wanted].into(),
            Cow::Owned(mut bytes) => {
                bytes.truncate(wanted.end);
                bytes.drain(..wanted.start);
                bytes.into()
            }
        })
    }
}

impl BlockCheck {
    #[inline]
    fn range_of_sums(&self, blocks: &Range<u64>) -> Range<u64> {
        let own = checksums::range_of_sums(blocks);
        self.start + own.start..self.start + own.end
    }

    /// Whether every block that holds some of a range is known to be sound.
    #[inline]
    fn have_passed(&self, range: &Range<u64>) -> bool {
        let has_bit = |bits: &[AtomicU64], block: usize| bits[block / 64].load(Relaxed) >> (block % 64) & 1 == 1;
        self.passed.get().is_some_and(|bits| block_numbers(range).all(|block| has_bit(bits, block)))
    }

    fn note_passed(&self, range: &Range<u64>, len: u64) {
        let words = len.div_ceil(checksums::BLOCK_BYTES * 64);
        let bits = self.passed.get_or_init(|| (0..words).map(|_| AtomicU64::new(0)).collect());
        for block in block_numbers(range) {
            bits[block / 64].fetch_or(1 << (block % 64), Relaxed);
        }
    }
}

#[inline]
fn block_numbers(range: &Range<u64>) -> Range<usize> {
    (range.start / checksums::BLOCK_BYTES) as usize..range.end.div_ceil(checksums::BLOCK_BYTES) as usize
}

/// Up to `count` bytes from the start of a file or an object, or None if there is none.
pub fn first_bytes(path: &Location, count: u64) -> Result<Option<Vec<u8>>> {
    let Some(size) = path.probe()? else { return Ok(None) };
    let blob = Blob::in_blocks(RawFile::expected(path.clone(), size, FileRole::Bulk, &Access::default()), None);
    Ok(Some(blob.read(0..count.min(size))?.into_owned()))
}
