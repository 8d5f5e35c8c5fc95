"""Checks what a loader is given to blend."""

from collections.abc import Mapping

from .._pack.dataset import PackedDataset
from .._store.joining import joined
from .._store.provenance import warn_of_several_templates
from .._util.arguments import boolean, integer, optional_integer, random_seed
from .._util.notices import log
from .._util.weights import whole_weights
from ..errors import ArgumentError, ArgumentTypeError
from ..options import Auto
from .blend_schedule import UNNAMED, BlendSchedule


def named(data: PackedDataset | Mapping[str, PackedDataset]) -> dict[str, PackedDataset]:
    """Returns the datasets by name, in the order of their names, if they can be blended."""
    datasets = dict(data) if isinstance(data, Mapping) else {UNNAMED: data}
    are_named_datasets = (isinstance(name, str) and isinstance(each, PackedDataset) for name, each in datasets.items())
    if not datasets or not all(are_named_datasets):
        raise ArgumentTypeError("data must be a PackedDataset, a dict of them by name, or a Run")
    forms = {(dataset.seq_len, dataset.format) for dataset in datasets.values()}
    if len(forms) > 1:
        raise ArgumentError(f"the datasets of a blend must have one seq_len and format, not {sorted(forms)}")
    if len({dataset.share_prefix for dataset in datasets.values()}) > 1:
        raise ArgumentError("either all datasets of a blend have share_prefix, or none has")
    # Refuses stores of different tokenizers, and preference data beside other data.
    joined([dataset.documents.select([]) for dataset in datasets.values()], list(datasets))
    warn_of_several_templates(dataset.documents for dataset in datasets.values())
    if empty := [name for name, dataset in datasets.items() if not len(dataset)]:
        name = f" {empty[0]!r}" if empty[0] else ""
        raise ArgumentError(f"the dataset{name} has no rows. Check that its filter or split has left some documents")
    return dict(sorted(datasets.items()))


def schedule(
    datasets: dict[str, PackedDataset],
    global_batch_size: int | None,
    weights: Mapping[str, float] | None,
    seed: int | Auto,
    shuffle: bool,
    epochs: int | Auto | None,
    drop_last: bool,
    logs_repeats: bool,
) -> BlendSchedule:
    """Returns the schedule that these arguments of `Loader` describe."""
    if global_batch_size is None:
        raise ArgumentTypeError("a Loader of datasets needs global_batch_size")
    checked_seed = seed if seed == "auto" else random_seed(seed)
    blend = BlendSchedule(
        datasets,
        None if weights is None else _shares(weights, datasets),
        integer("global_batch_size", global_batch_size, minimum=1),
        checked_seed if boolean("shuffle", shuffle) else None,
        epochs if epochs == "auto" else optional_integer("epochs", epochs, minimum=1),
        boolean("drop_last", drop_last),
    )
    repeated = [f"{name!r} {times:.2f} times" for name, times in blend.repeats.items() if times > 1.005]
    if repeated and logs_repeats:
        log("each epoch of the blend goes through " + ", ".join(repeated))
    return blend


def _shares(weights: Mapping[str, float], datasets: Mapping[str, PackedDataset]) -> dict[str, int]:
    """Returns each source's weight as an integer."""
    if not isinstance(weights, Mapping) or set(weights) != set(datasets):
        raise ArgumentError(f"weights must be a dict with a weight for each of the named datasets, not {weights!r}")
    return whole_weights({name: weights[name] for name in datasets})
