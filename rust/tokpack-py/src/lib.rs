//! `tokpack._native`. Each binding converts its arguments, releases the GIL, calls the core and converts the result.
//! Options and reports cross as the core's own structs, which Python sees as dicts.

mod columns;
mod compare;
mod convert;
mod export;
mod lists;
mod load;
mod pack;
mod rows;
mod run;
mod storage;
mod store;
mod stream;
mod tokenize;
mod tokenizer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        columns::{column, column_hashes, token_values, value_hashes, with_column, with_token_column},
        compare::{Needles, clusters, content_hashes, duplicates, prompt_hashes, save_signatures, split_draws},
        export::{ParquetExport, RowGroup, gather, write_index, write_tokens},
        lists::flatten_arrays,
        lists::flatten_lists,
        lists::json_with_ids,
        load::{Blend, Exclusions, Order, Prefetcher, ResolvedRows, imbalance},
        pack::{Plan, check_for_groups, micro_batches, overlong, usable},
        rows::{RowBuilder, subtree_ends},
        run::{Schedule, SeekableRun, Survey},
        storage::{StagingDir, first_bytes, list_names, list_objects, object_size, read_object, set_profile_command},
        store::{Documents, dtype_for_vocabulary, has_begun, scan_boundaries, unfinished},
        stream::{Cursor, Encoder},
        tokenize::{Job, index_lines},
        tokenizer::{Encoding, Tokenizer, fingerprint, tokenizer_file_names},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const TOKEN_COST: u64 = tokpack_pack::TOKEN_COST;
    #[pymodule_export]
    const UNFINISHED_MARK: &str = tokpack_io::UNFINISHED_MARK;
    #[pymodule_export]
    const KIMI_PATTERN: &str = tokpack_encode::KIMI_PATTERN;
    #[pymodule_export]
    const NO_JSON_FORM: &str = tokpack_encode::chat::values::NO_JSON_FORM;

    #[pyo3::pyfunction]
    fn available_threads() -> usize {
        tokpack_io::parallel::available_threads()
    }

    #[pyo3::pyfunction]
    fn before_fork(py: pyo3::Python) {
        py.detach(tokpack_io::fork::before);
    }

    #[pyo3::pyfunction]
    fn after_fork_in_parent() {
        tokpack_io::fork::after_in_parent();
    }

    #[pyo3::pyfunction]
    fn after_fork_in_child() {
        tokpack_io::fork::after_in_child();
    }
}
