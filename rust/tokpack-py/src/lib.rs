//! `tokpack._native`. Each binding converts its arguments, releases the GIL, calls the core and converts the result.
//! Options and reports cross as JSON.

mod convert;
mod direct;
mod documents;
mod export;
mod job;
mod order;
mod plan;
mod remote;
mod rows;
mod tokenizer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::direct::{Cursor, Encoder, index_lines, open_jsonl};
    #[pymodule_export]
    use crate::documents::{Documents, scan_boundaries, unfinished};
    #[pymodule_export]
    use crate::export::{gather, write_index, write_tokens};
    #[pymodule_export]
    use crate::job::Job;
    #[pymodule_export]
    use crate::order::{Batches, Blend, Prefetcher};
    #[pymodule_export]
    use crate::plan::Plan;
    #[pymodule_export]
    use crate::remote::{list_objects, read_object};
    #[pymodule_export]
    use crate::rows::Rows;
    #[pymodule_export]
    use crate::tokenizer::{Encoding, Tokenizer, fingerprint};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyo3::pyfunction]
    fn available_threads() -> usize {
        tokpack_core::parallel::available_threads()
    }
}
