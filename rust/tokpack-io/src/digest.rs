//! A hash of a sequence of items that can be computed in pieces, on any thread, and joined.

use serde::{Deserialize, Serialize};
use twox_hash::{XxHash3_64, XxHash3_128};

const PRIME: u64 = (1 << 61) - 1;
const BASES: [u64; 2] = [0x0B7E_1516_28AE_D2A6, 0x043F_6A88_85A3_08D3];

/// Two polynomials modulo 2^61 - 1, whose coefficients are the halves of each item's hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest {
    items: u64,
    lanes: [u64; 2],
}

impl Digest {
    pub fn items(&self) -> u64 {
        self.items
    }

    #[inline]
    pub fn push_record(&mut self, bytes: &[u8]) {
        self.push(XxHash3_128::oneshot(bytes));
    }

    #[inline]
    pub fn push_document(&mut self, ids: &[u32], mask: Option<&[u8]>) {
        self.push(hash_document(ids, mask));
    }

    #[inline]
    fn push(&mut self, hash: u128) {
        let halves = [hash as u64, (hash >> 64) as u64];
        self.lanes = [0, 1].map(|lane| multiply_add(self.lanes[lane], BASES[lane], halves[lane]));
        self.items += 1;
    }

    /// Continues with the items of `later`.
    pub fn append(&mut self, later: Digest) {
        self.lanes =
            [0, 1].map(|lane| multiply_add(self.lanes[lane], power(BASES[lane], later.items), later.lanes[lane]));
        self.items = self.items.wrapping_add(later.items);
    }

    pub fn fingerprint(self) -> String {
        fingerprint(String::from(self).as_bytes())
    }
}

impl FromIterator<Digest> for Digest {
    fn from_iter<I: IntoIterator<Item = Digest>>(parts: I) -> Self {
        let mut whole = Self::default();
        for part in parts {
            whole.append(part);
        }
        whole
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> String {
        format!("{}:{:016x}:{:016x}", digest.items, digest.lanes[0], digest.lanes[1])
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut fields = text.splitn(3, ':');
        let mut field = |radix| u64::from_str_radix(fields.next()?, radix).ok();
        let digest = (|| Some(Self { items: field(10)?, lanes: [field(16)? % PRIME, field(16)? % PRIME] }))();
        digest.ok_or_else(|| format!("{text:?} is not a digest"))
    }
}

#[inline]
pub fn hash_document(ids: &[u32], mask: Option<&[u8]>) -> u128 {
    XxHash3_128::oneshot_with_seed(seed_of_mask(mask), bytemuck::cast_slice(ids))
}

/// A mask that trains everything hashes like no mask.
#[inline]
pub fn seed_of_mask(mask: Option<&[u8]>) -> u64 {
    mask.filter(|mask| mask.contains(&0)).map_or(0, XxHash3_64::oneshot)
}

/// 32 hexadecimal digits that stand for `bytes`.
pub fn fingerprint(bytes: &[u8]) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes))
}

#[inline]
fn multiply_add(a: u64, b: u64, c: u64) -> u64 {
    let wide = u128::from(a) * u128::from(b) + u128::from(c);
    let folded = (wide as u64 & PRIME) + (wide >> 61) as u64;
    let folded = (folded & PRIME) + (folded >> 61);
    if folded >= PRIME { folded - PRIME } else { folded }
}

fn power(base: u64, exponent: u64) -> u64 {
    (0..u64::BITS - exponent.leading_zeros()).rev().fold(1, |result, bit| {
        let squared = multiply_add(result, result, 0);
        if exponent >> bit & 1 == 1 { multiply_add(squared, base, 0) } else { squared }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(items: &[u32]) -> Digest {
        let mut digest = Digest::default();
        for &item in items.iter() {
            digest.push_document(&[item], None);
        }
        digest
    }

    #[test]
    fn it_is_written_as_its_count_and_two_padded_hexadecimal_numbers() {
        for digest in [Digest::default(), of(&[1, 2, 3]), Digest { items: u64::MAX, lanes: [0xAB, PRIME - 1] }] {
            let json = serde_json::to_string(&digest).unwrap();
            assert_eq!(json, format!("\"{}:{:016x}:{:016x}\"", digest.items, digest.lanes[0], digest.lanes[1]));
            assert_eq!(serde_json::from_str::<Digest>(&json).unwrap(), digest);
        }
    }

    #[test]
    fn any_cut_joins_to_the_whole_and_order_matters() {
        let items: Vec<u32> = (0..100).collect();
        for cut in 0..=items.len() {
            let first = of(&items[..cut]);
            let second = of(&items[cut..]);
            assert_eq!(Digest::from_iter([first, second]), of(&items));
            assert_eq!(Digest::from_iter([second, first]) == of(&items), cut % 100 == 0);
        }
    }
}
