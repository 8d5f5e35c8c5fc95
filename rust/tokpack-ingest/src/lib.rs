//! Reads records from files, tables and pipes, and tokenizes them into a store.
//!
//! [`input`] cuts the input into units and blocks, and parses each shape of record. [`tokenize`] has the loop that turns
//! records into documents, and the [`tokenize::Job`] that plans, resumes, reuses and appends. [`jsonl`] indexes plain
//! records, and [`texts_in_files`] reads the evaluation sets that `overlaps` looks for.

pub mod input;
pub mod jsonl;
pub mod texts_in_files;
pub mod tokenize;
