//! Reads gzip as its own tools do: all members, with any zeros that a tape or a block device has added after them.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

/// None once the last member has ended.
pub(super) struct GzipMembers<R>(Option<GzDecoder<R>>);

impl<R: BufRead> GzipMembers<R> {
    pub fn new(compressed: R) -> Self {
        Self(Some(GzDecoder::new(compressed)))
    }
}

impl<R: BufRead> Read for GzipMembers<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(out)?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            let has_more = skip_zeros(member.get_mut())?;
            self.0 = self.0.take().filter(|_| has_more).map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}

/// Passes over zeros, and returns whether anything follows them.
pub(super) fn skip_zeros(bytes: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let available = bytes.fill_buf()?;
        match available.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!available.is_empty()),
            zeros => bytes.consume(zeros),
        }
    }
}
