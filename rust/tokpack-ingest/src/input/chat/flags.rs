//! The flags and weights by which a record, a message or a part says whether it is trained.

use tokpack_encode::chat::{LOSS_KEYS, Notes, Value, ValueKind};

use super::{Result, present, unsupported};

/// A boolean or a number, or either in a string.
pub(super) fn number_of(flag: &Value) -> Option<f64> {
    match (flag.kind(), flag.as_str().map(str::trim)) {
        (ValueKind::Bool, _) => Some(flag.is_true().into()),
        (ValueKind::Number, _) => f64::try_from(flag.clone()).ok(),
        (_, Some(text)) if text.eq_ignore_ascii_case("false") => Some(0.0),
        (_, Some(text)) if text.eq_ignore_ascii_case("true") => Some(1.0),
        (_, text) => text?.parse().ok(),
    }
}

/// False if any flag that `get` finds says so. `name` says whose flags they are.
pub(super) fn is_trained(
    get: impl Fn(&str) -> Option<Value>,
    name: impl Fn() -> String,
    notes: &mut Notes,
) -> Result<bool> {
    let mut is_trained = true;
    let mut is_weighted = false;
    for key in LOSS_KEYS {
        let Some(flag) = get(key).and_then(present).filter(|flag| flag.as_str() != Some("")) else { continue };
        let Some(number) = number_of(&flag) else {
            let fix = "Make it one of those, or remove it";
            return unsupported(format!("`{key}` of {} is neither a boolean nor a number. {fix}", name()));
        };
        let says_to_train = (number == 0.0) == (key == "masked");
        is_trained &= says_to_train;
        is_weighted |= number != 0.0 && number != 1.0;
    }
    notes.add_if(!is_trained, "flagged_untrained");
    notes.add_if(is_trained && is_weighted, "unapplied_weights");
    Ok(is_trained)
}
