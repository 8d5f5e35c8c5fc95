"""Names the documents in some rows of a run."""

from collections.abc import Mapping

from .. import _native
from .._store.columns import rows_of
from .._store.store import TokenStore
from ..results import TracedPiece


def traced_pieces(
    stores: Mapping[str, TokenStore], resolved: _native.ResolvedRows, positions: range
) -> list[TracedPiece]:
    """Returns the pieces of the rows at these positions, which are in the step that is `resolved`."""
    names = list(stores)
    rows = [resolved.pieces(position) for position in positions]
    documents: dict[int, list[int]] = {}
    for source, _, in_row in rows:
        documents.setdefault(source, []).extend(document for document, _, _ in in_row)
    # Each column is read once for all the rows of a source.
    kept = {source: iter(rows_of(stores[names[source]]._native, own)) for source, own in documents.items()}

    pieces = []
    for row, (source, pack, in_row) in enumerate(rows):
        for document, start, end in in_row:
            piece = TracedPiece(
                row=row,
                source=names[source] or None,
                pack=pack,
                document=document,
                start=start,
                end=end,
                origin=stores[names[source]].origin(document),
            )
            if columns := next(kept[source]):
                piece["columns"] = columns
            pieces.append(piece)
    return pieces
