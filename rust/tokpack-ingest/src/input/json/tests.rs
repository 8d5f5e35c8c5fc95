use serde_json::Value;

use super::*;

fn text_of(record: &str, path: &str) -> Result<String> {
    let mut text = Text::default();
    read_text(record, path, 8, &mut text).map(|()| text.as_str().into())
}

#[test]
fn agrees_with_serde_on_records_with_random_damage() {
    let mut random = fastrand::Rng::with_seed(2);
    let fragments = ["a", "plain words ", "\\n", "\\\\", "\\\"", "\\/", "\\u00e9", "\\ud83d\\ude00", "中", "\u{2028}"];
    let marks = ["\"", "\\", "{", "}", "[", "]", ",", ":", "0", "-", ".", " ", "\t", "null", ""];
    let mut accepted = 0;
    let mut refused = 0;
    for _ in 0..50_000 {
        let body: String = (0..random.usize(..60)).map(|_| fragments[random.usize(..fragments.len())]).collect();
        let mut record =
            format!(r#"{{"id": -1.5, "m": {{"a": [1, {{}}, [], "{body}"], "b": true}}, "text": "{body}"}}"#);
        let at = record.floor_char_boundary(random.usize(..record.len()));
        let end = record.ceil_char_boundary(at + random.usize(..2));
        record.replace_range(at..end, marks[random.usize(..marks.len())]);
        match (serde_json::from_str::<Value>(&record), text_of(&record, "text")) {
            (Ok(value), found) => {
                assert_eq!(value["text"].as_str(), found.as_deref().ok(), "{record}");
                assert!(!matches!(found, Err(RecordError::InvalidJson(_))), "{record}");
                accepted += 1;
            }
            // serde alone refuses lone surrogates.
            (Err(_), Ok(_)) if serde_json::from_str::<serde::de::IgnoredAny>(&record).is_ok() => {}
            (Err(_), found) => {
                assert!(found.is_err(), "{record}");
                refused += 1;
            }
        }
    }
    assert!(accepted > 5000 && refused > 5000);
}

#[test]
fn escapes_of_every_kind_at_any_place_in_a_block_agree_with_serde() {
    let mut random = fastrand::Rng::with_seed(3);
    let common = ["n", "t", "r", "x", "é", "\\n", "\\t", "\\r", "\\\\", "\\\\\\\\", "\\\""];
    let rare = ["\\/", "\\b", "\\f", "\\u00e9", "\\ud83d\\ude00", "\\", "\\x", "\"", "\t", "\0"];
    // One buffer serves all, as in a job, so that there is room for whole blocks.
    let mut text = Text::default();
    for _ in 0..20_000 {
        let mut parts: Vec<&str> = (0..random.usize(1..300)).map(|_| common[random.usize(..common.len())]).collect();
        for _ in 0..random.usize(..3) {
            parts.insert(random.usize(..parts.len()), rare[random.usize(..rare.len())]);
        }
        let record = format!(r#"{{"text": "{}", "after": "{}"}}"#, parts.concat(), "y".repeat(random.usize(..100)));
        let expected = serde_json::from_str::<Value>(&record).ok().map(|value| value["text"].clone());
        let found = read_text(&record, "text", 8, &mut text).ok().map(|()| Value::from(text.as_str()));
        // serde alone refuses lone surrogates, which a stray backslash can leave.
        assert!(found == expected || text.replaced_surrogates > 0, "{record}");
    }
}

#[test]
fn takes_what_python_writes() {
    assert_eq!(text_of(r#"{"a": NaN, "b": [-Infinity, 1e999], "text": "x"}"#, "text").unwrap(), "x");
    assert_eq!(text_of(r#"{"text": "\ud800x\udc00\ud800\u0041"}"#, "text").unwrap(), "\u{fffd}x\u{fffd}\u{fffd}A");
    assert_eq!(text_of(r#"{"text": "first", "t\u0065xt": "last"}"#, "text").unwrap(), "last");
}

#[test]
fn dots_reach_into_objects_and_match_dotted_keys() {
    assert_eq!(text_of(r#"{"a": {"b": {"c": "deep"}}, "c": "flat"}"#, "a.b.c").unwrap(), "deep");
    assert_eq!(text_of(r#"{"a.b": "dotted"}"#, "a.b").unwrap(), "dotted");
    assert_eq!(text_of(r#"{"a": null}"#, "a.b"), Err(RecordError::Null));
    assert_eq!(text_of(r#"{"a": 1, "ab": "x"}"#, "a.b"), Err(RecordError::MissingField));
}

#[test]
fn the_depth_limit_is_exact() {
    let nested = |depth: usize| format!(r#"{{"text": "x", "m": {}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    assert!(text_of(&nested(8), "text").is_ok());
    assert_eq!(text_of(&nested(9), "text"), Err(RecordError::TooDeep { limit: 8 }));
}

#[test]
fn both_back_ends_mark_the_same_bytes() {
    for first in 0..=255u8 {
        let block = std::array::from_fn(|lane| first.wrapping_add(lane as u8));
        assert_eq!(string::special_bytes(&block), string::special_bytes_portable(&block));
    }
}
