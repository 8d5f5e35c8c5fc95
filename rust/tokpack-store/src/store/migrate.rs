//! What only stores of earlier releases need.

use serde_json::Value;

use super::{Manifest, Recipe};
use crate::counts::Counts;

/// Whether `finished` is what saving these documents gave before stores kept their history.
///
/// Such a store has no dropped records, or only those of its filters, under `accounts` in its recipe.
pub(super) fn is_earlier_save(finished: &Manifest, recipe: &Recipe, counts: &Counts) -> bool {
    let dropped = &finished.counts.dropped.0;
    *finished.recipe.get(Recipe::HISTORY) == Value::Null
        && recipe.with_values_of(&finished.recipe, &[Recipe::HISTORY, "accounts"]) == finished.recipe
        && dropped.iter().all(|(reason, count)| counts.dropped.0.get(reason) >= Some(count))
}
