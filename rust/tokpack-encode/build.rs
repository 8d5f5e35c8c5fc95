//! Writes the character classes that the splitter needs, from `regex-syntax`'s Unicode 16 tables.

use std::path::Path;

use regex_syntax::hir::{Class, HirKind};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Two bits for each code point. The values are those of `split::Class`.
    let mut table = vec![0u8; 0x11_0000 / 4];
    for (pattern, class) in [(r"\p{L}", 1), (r"\p{N}", 2), (r"\s", 3)] {
        let hir = regex_syntax::parse(pattern)?;
        let HirKind::Class(Class::Unicode(set)) = hir.kind() else {
            return Err(format!("{pattern} is not a class").into());
        };
        for point in set.iter().flat_map(|range| range.start() as usize..=range.end() as usize) {
            table[point / 4] |= class << (point % 4 * 2);
        }
    }
    std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("classes.bin"), table)?;
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
