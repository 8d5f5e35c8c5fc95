//! Documents on disk: tokpack's own stores, and other tools' token files.
//!
//! Writing: a `Folder` takes shards from a `ShardWriter`, each with its `Receipt`, and ends with a `Manifest`.
//! Reading: `Documents` is a list of `Shard`s, with an optional selection from them. Each file is a `Blob`, which
//! checks what it reads.

mod added;
mod blob;
mod column_file;
mod columns;
mod documents;
mod dtype;
mod folder;
pub mod foreign;
mod groups;
mod identity;
pub mod index;
mod jobs;
mod joining;
mod manifest;
mod mapping;
mod migrate;
mod open;
mod origins;
mod provenance;
mod raw_checks;
mod raw_file;
pub mod read_ahead;
mod recipe;
mod replaced;
mod save;
mod saved_view;
pub mod scan;
mod scan_cost;
mod sealed;
mod shard;
mod sources;
mod survey;
mod token_columns;
mod tokenizer_copy;
mod unit_receipts;
mod verify;
mod writer;

pub use self::blob::{Blob, first_bytes};
pub use self::column_file::{ColumnFile, ColumnsReceipt, write_columns};
pub use self::columns::{Column, unify_types};
pub use self::documents::Documents;
pub use self::dtype::Dtype;
pub use self::folder::Folder;
pub use self::groups::{Feedback, Grouping, Groups, common_length};
pub use self::identity::Identity;
pub use self::jobs::{Unfinished, recipe_of_unfinished_job, unfinished};
pub use self::manifest::{Manifest, Receipt, Vocabulary};
pub use self::mapping::{Change, Mapping, map_file};
pub use self::open::{SkippedRecord, documents_of, first_lines, open};
pub use self::provenance::{History, Provenance, Store};
pub use self::raw_file::{Access, FileRole};
pub use self::recipe::{CHAT_RULES, Recipe, TEXT_RULES};
pub use self::save::save;
pub use self::saved_view::{SavedView, save_view};
pub use self::shard::{Contents, Document};
pub use self::sources::{Sources, assign_sources};
pub use self::survey::{SpecialIds, Survey, input_files, survey};
pub use self::token_columns::{TokenColumn, ValueType, interleave};
pub use self::tokenizer_copy::{TokenizerCopy, TokenizerFiles};
pub use self::unit_receipts::{ShardPlace, UnitReceipts};
pub use self::verify::{Verification, verify};
pub use self::writer::{DocumentBatch, ShardLayout, ShardWriter, Slot};
