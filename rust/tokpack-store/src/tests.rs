use tokpack_io::Location;

use crate::compare::{MAX_IN_MEMORY, duplicates};
use crate::store::*;

/// Documents of one token each.
fn documents(ids: &[u8], grouping: Grouping) -> Documents {
    let offsets = (0..=ids.len() as u64).collect();
    Documents::in_memory(ids.to_vec(), Dtype::Uint8, offsets, None, grouping, Vocabulary::default()).unwrap()
}

#[test]
fn a_saved_view_has_its_fingerprint_and_accounts_whatever_the_shards() {
    let view = documents(&[1, 2, 3, 4, 5], Grouping::None).filter(&[true, false, true, true, false], "bad").unwrap();
    for unit_bytes in [2, 1000] {
        let folder = tempfile::tempdir().unwrap();
        let root = Location::from(folder.path());
        save(&view, &root, &Vec::new(), unit_bytes, false).unwrap();
        let saved = open(&root, Access::on_disk(true), false).unwrap();
        assert_eq!(saved.known_fingerprint(), Some(view.fingerprint().unwrap()));
        assert_eq!(saved.counts().unwrap(), view.counts().unwrap());
        assert_eq!(verify(&saved, None).unwrap().tokens, 3);
    }
}

#[test]
fn a_join_counts_each_loss_once() {
    let [one, other] =
        [[1, 2, 3], [4, 5, 6]].map(|ids| documents(&ids, Grouping::None).filter(&[true, true, false], "bad").unwrap());
    let halves = [one.select(&[0]).unwrap(), one.select(&[1]).unwrap()];
    let counts = Documents::concat(&[&halves[0], &other, &halves[1]]).unwrap().counts().unwrap();
    assert_eq!((counts.records, counts.documents, counts.dropped.0["bad"]), (6, 4, 2));
}

#[test]
fn groups_are_duplicates_as_a_whole_wherever_a_view_puts_their_documents() {
    let grouped = documents(&[1, 2, 1, 3, 2, 1], Grouping::Offsets(vec![0, 2, 4, 6]));
    let scattered = grouped.select(&[4, 0, 2, 1, 3, 5]).unwrap();
    assert_eq!(duplicates(&scattered, MAX_IN_MEMORY).unwrap(), [false, true, false, true, false, false]);
}
