//! Writes a byte of Unicode properties for each code point, from `regex-syntax`'s Unicode 16 tables.

use std::path::Path;

use regex_syntax::hir::{Class, HirKind};
use unicode_normalization::char::canonical_combining_class;
use unicode_normalization::{IsNormalized, is_nfc_quick};

include!("src/kernel/unicode/properties.rs");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut table = vec![0u8; 0x11_0000];
    for (pattern, property) in [
        (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}]", NOT_LOWERCASE),
        (r"[\p{Ll}\p{Lm}\p{Lo}]", NOT_UPPERCASE),
        (r"\p{M}", MARK),
        (r"\p{N}", NUMBER),
        (r"\s", WHITESPACE),
        (r"[\p{P}\p{S}]", PUNCTUATION),
        (r"\p{Han}", HAN),
    ] {
        let hir = regex_syntax::parse(pattern)?;
        let HirKind::Class(Class::Unicode(set)) = hir.kind() else {
            return Err(format!("{pattern} is not a class").into());
        };
        for character in set.iter().flat_map(|range| range.start()..=range.end()) {
            table[character as usize] |= property;
        }
    }
    for character in '\0'..=char::MAX {
        if canonical_combining_class(character) != 0 || is_nfc_quick([character].into_iter()) != IsNormalized::Yes {
            table[character as usize] |= NFC_UNSTABLE;
        }
    }
    std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("properties.bin"), table)?;
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=src/kernel/unicode/properties.rs");
    Ok(())
}
