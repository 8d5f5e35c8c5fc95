use std::path::Path;

use serde_json::{Value, json};
use tokpack_io::{Location, Reason, Result};
use tokpack_store::{Access, open};

use super::*;

/// Runs a job on records of ids, which need no tokenizer, and returns its outcome and its progress.
fn tokenize(folder: &Path, lines: &str, on_error: &str, threads: usize) -> Result<(Outcome, Value)> {
    let chat = json!({
        "chat_template": {}, "template_vars": {}, "train_on": "assistant", "split_turns": false,
        "on_discard": "auto", "reasoning_content": "native",
    });
    let records = json!({
        "naming": {"fields": {}, "roles": {}}, "files": {"own_names": []},
        "shape": "tokens", "eos": true, "drop_shorter_than": 1, "on_error": on_error,
        "library_special_tokens": "match", "splits_special_tokens": false, "boundary_ids": [], "strip_newlines": false,
        "max_record_bytes": 1000, "max_depth": 10, "keep": [], "chat": chat, "chat_options_given": [],
    });
    let settings = serde_json::from_value(json!({"records": records, "vocabulary": {}, "now": 0})).unwrap();
    let encoding = Encoding { tokenizer: None, tokenizer_files: Vec::new(), settings };
    let options = json!({"threads": threads, "overwrite": false, "append": false, "repair": false, "unit_bytes": 300});
    let job =
        Job::new(Location::from(&*folder.join("out")), encoding.into(), serde_json::from_value(options).unwrap(), None);

    let input = folder.join("in.jsonl");
    std::fs::write(&input, lines).unwrap();
    let progress = Progress::new(threads);
    let outcome = job.run(JobInput::Files(vec![Location::Disk(input.into())]), &progress)?;
    Ok((outcome, json!(progress)))
}

fn records(count: u32) -> String {
    (0..count).map(|id| format!("{{\"input_ids\": [{id}, 7]}}\n")).collect()
}

#[test]
fn documents_keep_their_order_on_any_number_of_threads() {
    for threads in [1, 4] {
        let folder = tempfile::tempdir().unwrap();
        tokenize(folder.path(), &records(100), "raise", threads).unwrap();
        let store = open(&Location::Disk(folder.path().join("out").into()), Access::on_disk(true), false).unwrap();
        assert_eq!(store.count(), 100);
        for index in 0..100 {
            let mut ids = [0; 2];
            store.get(index).unwrap().read(0, &mut ids).unwrap();
            assert_eq!(ids, [index as i64, 7]);
        }
    }
}

#[test]
fn the_same_job_again_writes_nothing_and_other_input_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (_, first) = tokenize(folder.path(), &records(100), "raise", 2).unwrap();
    let (_, again) = tokenize(folder.path(), &records(100), "raise", 2).unwrap();
    assert_eq!((&again["units_reused"], &again["units_written"]), (&first["units_written"], &json!(0)));
    assert_eq!(tokenize(folder.path(), &records(101), "raise", 2).err().unwrap().reason(), Reason::OtherData);
}

#[test]
fn a_bad_record_is_named_by_its_line_or_else_counted() {
    let folder = tempfile::tempdir().unwrap();
    let lines = records(60) + "{broken\n" + &records(5);
    assert_eq!(tokenize(folder.path(), &lines, "raise", 2).err().unwrap().line(), Some(61));
    let (Outcome { counts, .. }, _) = tokenize(folder.path(), &lines, "skip", 2).unwrap();
    assert_eq!((counts.records, counts.documents, counts.dropped.0["invalid_json"]), (66, 65, 1));
}
