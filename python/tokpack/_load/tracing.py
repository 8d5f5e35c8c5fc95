"""Names the documents in some rows of a run."""

from .._store.columns import rows_of
from ..results import TracedPiece
from .order import Order


def traced_pieces(order: Order, positions: range) -> list[TracedPiece]:
    """Returns the pieces of the rows at these positions, which are in one step."""
    if not positions:
        return []
    resolved, names = order.resolve(positions)
    pieces = []
    for row, position in enumerate(positions):
        source, pack, in_row = resolved.pieces(position)
        store = order.stores[names[source]]
        kept = rows_of(store._native, [document for document, _, _ in in_row])
        for (document, start, end), columns in zip(in_row, kept, strict=True):
            piece = TracedPiece(
                row=row,
                source=names[source] or None,
                pack=pack,
                document=document,
                start=start,
                end=end,
                origin=store.origin(document),
            )
            if columns:
                piece["columns"] = columns
            pieces.append(piece)
    return pieces
