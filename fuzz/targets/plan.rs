//! A plan that is accepted builds its rows, or says why not.
#![no_main]

use tokpack_pack::{Plan, RowBuffers, RowBuilder, RowOptions};
use tokpack_store::{Documents, Dtype, Grouping, Vocabulary};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(plan) = Plan::from_bytes(bytes) else { return };
    let seq_len = plan.header.options.seq_len as usize;
    if seq_len > 10_000 {
        return;
    }
    let vocabulary = Vocabulary { eos_id: Some(0), ..Vocabulary::default() };
    let documents = Documents::in_memory(
        vec![7; 20],
        Dtype::Uint8,
        vec![0, 3, 3, 20],
        Some(vec![1; 20]),
        Grouping::None,
        vocabulary,
    )
    .unwrap();
    let _ = plan.check(&documents);
    let packs = plan.header.stats.packs as usize;
    let rows =
        RowBuilder::new(documents.into(), plan.into(), RowOptions { pad_id: 0, separate_documents: true }).unwrap();
    let [mut input_ids, mut labels, mut position_ids] = [(); 3].map(|()| vec![0; seq_len]);
    for pack in 0..packs {
        let _ = rows
            .fill(pack, RowBuffers { input_ids: &mut input_ids, labels: &mut labels, position_ids: &mut position_ids });
        let _ = rows.segments(&[pack as i64]);
    }
});
