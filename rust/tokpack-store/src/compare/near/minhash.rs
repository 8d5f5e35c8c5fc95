//! Shingles and MinHash signatures. Saved signatures depend on every constant here, and `docs/format.md` has their version.

use tokpack_io::{Result, cancel, simd};

/// A shingle is this many ids in a row.
pub(super) const SHINGLE_IDS: usize = 5;
/// The places of a signature.
pub(super) const HASHES: usize = 64;
/// A huge document can be cancelled after every so many shingles.
const CHECK_EVERY: usize = 1 << 22;
/// The highest minimum is looked up again after every so many shingles.
const SHINGLES_IN_A_RUN: usize = 512;

/// A byte of each place's minimum. Two sets agree in about the share of places that is their Jaccard similarity.
pub(super) type Signature = [u8; HASHES];

const PLACE_FACTORS: [u32; SHINGLE_IDS] = odd_numbers(1);
const HASH_FACTORS: [u32; HASHES] = odd_numbers(1000);

/// The finalizer of MurmurHash3, in which every bit of the result depends on every bit of `value`.
#[inline(always)]
const fn mix(mut value: u32) -> u32 {
    value = (value ^ value >> 16).wrapping_mul(0x85EB_CA6B);
    value = (value ^ value >> 13).wrapping_mul(0xC2B2_AE35);
    value ^ value >> 16
}

const fn odd_numbers<const COUNT: usize>(seed: u32) -> [u32; COUNT] {
    let mut numbers = [0; COUNT];
    let mut at = 0;
    while at < COUNT {
        numbers[at] = mix(seed + at as u32) | 1;
        at += 1;
    }
    numbers
}

#[inline(always)]
fn hash_of(shingle: &[u32]) -> u32 {
    let terms = shingle.iter().zip(PLACE_FACTORS).map(|(id, factor)| id.wrapping_add(1).wrapping_mul(factor));
    mix(terms.fold(0, u32::wrapping_add))
}

/// Appends the hash of each shingle of `ids`. Fewer ids than that are one shingle.
pub(super) fn add_shingles(ids: &[u32], shingles: &mut Vec<u32>) {
    if ids.len() < SHINGLE_IDS {
        return shingles.extend((!ids.is_empty()).then(|| hash_of(ids)));
    }
    simd::vectorized(
        #[inline(always)]
        || shingles.extend(ids.windows(SHINGLE_IDS).map(hash_of)),
    );
}

/// The signature of the shingles in all of `parts`.
///
/// A shingle's low bits give it one place, which keeps the least that it gets. That is one-permutation hashing, and
/// takes one step for a shingle. A short document leaves some places empty, and those take plain MinHash.
pub(super) fn signature(parts: &[&[u32]]) -> Result<Signature> {
    simd::vectorized(
        #[inline(always)]
        || {
            let mut minima = [u32::MAX; HASHES];
            for part in parts {
                for long_run in part.chunks(CHECK_EVERY) {
                    if long_run.len() == CHECK_EVERY {
                        cancel::check()?;
                    }
                    for run in long_run.chunks(SHINGLES_IN_A_RUN) {
                        lower_minima(&mut minima, run);
                    }
                }
            }
            Ok(with_empty_places_filled(minima, parts))
        },
    )
}

/// In a long document, few shingles are below the highest minimum. Vector comparisons pass over all the others.
#[inline(always)]
fn lower_minima(minima: &mut [u32; HASHES], shingles: &[u32]) {
    let ceiling = minima.iter().fold(0, |highest, &minimum| minimum.max(highest));
    let mut lower = |shingle: u32| {
        let minimum = &mut minima[shingle as usize % HASHES];
        *minimum = (*minimum).min(shingle);
    };
    let (blocks, rest) = if ceiling < u32::MAX / 2 { shingles.as_chunks::<64>() } else { (&[][..], shingles) };
    for block in blocks {
        let mut hits = 0u64;
        for (lane, &shingle) in block.iter().enumerate() {
            hits |= u64::from(shingle < ceiling) << lane;
        }
        while hits != 0 {
            lower(block[hits.trailing_zeros() as usize]);
            hits &= hits - 1;
        }
    }
    rest.iter().copied().for_each(lower);
}

#[inline(always)]
fn with_empty_places_filled(minima: [u32; HASHES], parts: &[&[u32]]) -> Signature {
    let mut plain = [u32::MAX; HASHES];
    if minima.contains(&u32::MAX) {
        for part in parts {
            // A shingle's hash is well mixed, so one multiplication by an odd number permutes the hashes at random.
            for &shingle in *part {
                for (minimum, factor) in plain.iter_mut().zip(HASH_FACTORS) {
                    *minimum = (*minimum).min(shingle.wrapping_mul(factor));
                }
            }
        }
    }
    let mut signature = [0; HASHES];
    for place in 0..HASHES {
        signature[place] = mix(if minima[place] == u32::MAX { plain[place] } else { minima[place] }) as u8;
    }
    signature
}

/// In how many places two signatures agree.
#[inline]
pub(super) fn agreement(one: &Signature, other: &Signature) -> u8 {
    one.iter().zip(other).map(|(one, other)| u8::from(one == other)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shingles_of(ids: std::ops::Range<u32>) -> Vec<u32> {
        let mut shingles = Vec::new();
        add_shingles(&Vec::from_iter(ids), &mut shingles);
        shingles
    }

    #[test]
    fn agreement_is_the_similarity_and_spreads_no_more_than_for_independent_hashes() {
        for all in [10, 100, 300, 2000] {
            // Each pair has 0.8 of all its shingles in common.
            let sign = |first: u32| signature(&[&shingles_of(first..first + all * 9 / 10 + 4)]).unwrap();
            let starts = (0..4000).map(|number| 3000 * number);
            let agreements: Vec<f64> = starts.map(|at| agreement(&sign(at), &sign(at + all / 10)).into()).collect();
            let mean = agreements.iter().sum::<f64>() / 4000.0;
            let variance = agreements.iter().map(|each| (each - mean).powi(2)).sum::<f64>() / 4000.0;
            assert!((mean - 64.0 * 0.8).abs() < 0.3, "{mean} for {all}");
            assert!(variance < 1.1 * 64.0 * 0.8 * 0.2, "{variance} for {all}");
        }
    }
}
