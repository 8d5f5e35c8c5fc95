//! The cache, the batches and the seams must change nothing: every piece gets the ids that it would get alone.

use super::pieces::PieceEncoder;
use super::split::PADDING_BYTES;
use super::vectors::Backend;
use super::{Merge, Model, Tokens};

/// NUL is what an empty entry of the cache holds.
const LETTERS: [&str; 8] = ["a", "b", "c", "\0", "é", "中", "文", "😀"];

fn random_piece(random: &mut fastrand::Rng, letters: usize) -> String {
    let alphabet = &LETTERS[random.usize(..4)..random.usize(4..=LETTERS.len())];
    (0..letters).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
}

/// It has merges within and across characters, and tokens that no merge makes.
fn random_model(random: &mut fastrand::Rng, whole_pieces: bool) -> Model {
    let mut tokens: Vec<Vec<u8>> = (0..=255).map(|byte| vec![byte]).collect();
    let mut mergeable: Vec<u32> = LETTERS.concat().bytes().map(u32::from).collect();
    let mut merges = Vec::new();
    while merges.len() < 150 {
        let [left, right] = [(); 2].map(|()| mergeable[random.usize(..mergeable.len())]);
        let joined = [&tokens[left as usize][..], &tokens[right as usize]].concat();
        if joined.len() < 6 && !tokens.contains(&joined) {
            merges.push(Merge { left, right, merged: tokens.len() as u32, rank: merges.len() as u32 });
            mergeable.push(tokens.len() as u32);
            tokens.push(joined);
        }
    }
    for letters in (2..20).cycle().take(200) {
        let token = random_piece(random, letters).into_bytes();
        if !tokens.contains(&token) {
            tokens.push(token);
        }
    }
    let mut vocabulary = Tokens::default();
    for (bytes, id) in tokens.iter().zip(0..) {
        vocabulary.add(id, bytes).unwrap();
    }
    Model::of_bytes(vocabulary.finish(), &merges, whole_pieces).unwrap()
}

fn ids_alone(model: &Model, piece: &str) -> Vec<u32> {
    let whole = model.vocabulary.text_tokens().find(|&(_, bytes)| bytes == piece.as_bytes());
    if let Some((id, _)) = whole.filter(|_| model.has_whole_pieces()) {
        return vec![id];
    }
    let mut ids = Vec::new();
    model.merge(piece.as_bytes(), &mut Vec::new(), &mut ids);
    ids
}

fn check(encoder: &mut PieceEncoder, model: &Model, pieces: &[String]) {
    let mut text = Vec::new();
    let mut bounds = vec![0];
    for piece in pieces {
        text.extend(piece.bytes());
        bounds.push(text.len() as u32);
    }
    text.extend([0; PADDING_BYTES]);
    let mut ids = Vec::new();
    encoder.encode(model, &text, &bounds, &mut ids);
    assert_eq!(ids, pieces.iter().flat_map(|piece| ids_alone(model, piece)).collect::<Vec<_>>());
}

#[test]
fn pieces_of_any_length_in_any_number_get_their_own_ids() {
    let mut random = fastrand::Rng::with_seed(8);
    for backend in Backend::available() {
        for whole_pieces in [false, true] {
            let mut model = random_model(&mut random, whole_pieces);
            model.backend = backend;
            let mut encoder = PieceEncoder::default();
            let tokens = model.vocabulary.text_tokens().filter_map(|(_, bytes)| str::from_utf8(bytes).ok());
            let mut seen: Vec<String> = tokens.map(String::from).collect();
            for count in (0..300).chain([5000]) {
                let mut pieces = Vec::new();
                for _ in 0..count {
                    let letters = match random.usize(..5000) {
                        0 => 20_000,
                        1..100 => random.usize(..300),
                        _ => random.usize(..20),
                    };
                    seen.push(random_piece(&mut random, letters));
                    // New, or as just before, or from any time.
                    let age = [0, random.usize(..8), random.usize(..seen.len())][random.usize(..3)];
                    pieces.push(seen[seen.len() - 1 - age].clone());
                }
                check(&mut encoder, &model, &pieces);
            }
        }
    }
}

#[test]
fn a_full_cache_forgets_and_stays_right() {
    let mut random = fastrand::Rng::with_seed(9);
    let model = random_model(&mut random, false);
    let mut encoder = PieceEncoder::default();
    let ascii = |random: &mut fastrand::Rng, len| (0..len).map(|_| random.alphabetic()).collect::<String>();
    let recurring: Vec<String> = (1..40).map(|len| ascii(&mut random, len)).collect();
    // These fill the arena three times.
    for _ in 0..100 {
        let new: Vec<String> = (0..200).map(|_| ascii(&mut random, 250)).collect();
        check(&mut encoder, &model, &[&recurring[..], &new].concat());
    }
}
