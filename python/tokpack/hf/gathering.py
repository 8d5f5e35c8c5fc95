"""Gathers evaluation results of which each rank has another number, such as one for each pair."""

from typing import Any

from .._util.arguments import require


def gather_uneven(accelerator: Any, results: Any) -> Any:
    """Returns each tensor among `results` joined with the other ranks', along its first axis."""
    torch = require("torch", "trainer")

    def gather(tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = tensor.new_zeros(max(*sizes, 1), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    return require("accelerate.utils", "trainer").recursively_apply(gather, results)
