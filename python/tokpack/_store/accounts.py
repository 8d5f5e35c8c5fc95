"""The accounts of views that say why documents were left out."""

from collections import Counter
from collections.abc import Sequence

from ..errors import ArgumentTypeError
from ..results import Counts


def of_view(documents: int, tokens: int, has_pairs: bool) -> Counts:
    """Returns the accounts of documents from which nothing was left out. A pair counts as one record."""
    accounts = Counts(records=documents, documents=documents, tokens=tokens, dropped={})
    if has_pairs:
        accounts["records"] = accounts["further_turns"] = documents // 2
    return accounts


def after_filter(before: Counts, kept: Counts, reason: str, has_pairs: bool) -> Counts:
    """Returns the accounts of the documents that were `kept`, with the rest of those `before` dropped for `reason`."""
    if not isinstance(reason, str) or not reason:
        raise ArgumentTypeError(f'reason must be a name such as "duplicate", not {reason!r}')
    accounts = added([before])
    dropped = before["documents"] - kept["documents"]
    if has_pairs:
        dropped //= 2
        accounts["further_turns"] = kept["further_turns"]
    accounts["dropped"] = dict(Counter(before["dropped"]) + Counter({reason: dropped}))
    accounts["documents"] = kept["documents"]
    accounts["tokens"] = kept["tokens"]
    return accounts


def added(parts: Sequence[Counts]) -> Counts:
    """Returns the sums of the counts that must add up. The others describe records that may since have gone."""
    accounts = Counts(
        records=sum(part["records"] for part in parts),
        documents=sum(part["documents"] for part in parts),
        tokens=sum(part["tokens"] for part in parts),
        dropped=dict(sum((Counter(part["dropped"]) for part in parts), Counter[str]())),
    )
    if further_turns := sum(part.get("further_turns", 0) for part in parts):
        accounts["further_turns"] = further_turns
    return accounts
