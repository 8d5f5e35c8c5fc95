"""Prints `packed-row.svg`, a picture of a row that tokpack has really packed. `make docs` saves it."""

import html
from collections.abc import Iterator, Sequence

import tokpack

# Two tiny chats. Only the replies and their ends are trained.
WORDS = {0: "<pad>", 1: "<eos>", 11: "Hi", 12: "Hello", 13: "!", 21: "2", 22: "+", 23: "=", 24: "4"}
DOCUMENTS = [[21, 22, 21, 23, 24, 1], [11, 12, 13, 1]]
LOSS_MASKS = [[0, 0, 0, 0, 1, 1], [0, 1, 1, 1]]
SEQ_LEN = 12

# A light and a strong colour for each document, and then for the padding.
COLOURS = [("#dce9f7", "#2f6fb3"), ("#fcebd3", "#e08a1e"), ("#eef0f3", "#b4bcc6")]
LEFT, CELL_WIDTH, LINE_HEIGHT, GRID_HEIGHT, MARGIN = 130, 52, 30, 18, 12
GRID_TOP = MARGIN + 5 * LINE_HEIGHT + 16


def label(x: float, y: float, words: object, style: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{html.escape(str(words))}</text>'


def box(column: int, top: int, height: int, colour: str, columns: int = 1) -> str:
    size = f'width="{columns * CELL_WIDTH - 2}" height="{height - 2}"'
    return f'<rect x="{LEFT + column * CELL_WIDTH + 1}" y="{top + 1}" {size} rx="3" fill="{colour}"/>'


def line_of_values(number: int, name: str, values: Sequence[object], segments: Sequence[int]) -> Iterator[str]:
    top = MARGIN + number * LINE_HEIGHT
    yield label(LEFT - 10, top + 20, name, 'text-anchor="end" font-weight="bold"')
    for column, value in enumerate(values):
        yield box(column, top, LINE_HEIGHT, COLOURS[segments[column]][0])
        style = 'text-anchor="middle" fill="#7a8594"' if value == -100 else 'text-anchor="middle"'
        yield label(LEFT + (column + 0.5) * CELL_WIDTH, top + 20, value, style)


def attention(words: Sequence[str], segments: Sequence[int]) -> Iterator[str]:
    """Draws a line for each token, in which the tokens that it sees are filled."""
    yield label(MARGIN, GRID_TOP + 13, "attention", 'font-weight="bold"')
    for token, word in enumerate(words):
        top = GRID_TOP + token * GRID_HEIGHT
        yield label(LEFT - 10, top + 13, word, 'text-anchor="end" font-size="11"')
        for other in range(len(words)):
            is_seen = other <= token and segments[other] == segments[token]
            yield box(other, top, GRID_HEIGHT, COLOURS[segments[token]][1] if is_seen else "#f7f8fa")


def main() -> None:
    store = tokpack.TokenStore.from_tokens(DOCUMENTS, loss_masks=LOSS_MASKS)
    batch = next(iter(tokpack.Loader(tokpack.PackedDataset(store, SEQ_LEN, seed=None), global_batch_size=1)))
    segments = batch.segment_ids[0].tolist()
    words = [WORDS[id] for id in batch["input_ids"][0]]

    shapes = []
    for segment, name in [(0, "first document"), (1, "second document"), (-1, "padding")]:
        middle = segments.index(segment) + segments.count(segment) / 2
        shapes.append(label(LEFT + middle * CELL_WIDTH, MARGIN + 20, name))
    shapes += line_of_values(1, "text", words, segments)
    for number, name in enumerate(["input_ids", "labels", "position_ids"], 2):
        shapes += line_of_values(number, name, batch[name][0].tolist(), segments)
    shapes += attention(words, segments)

    width = LEFT + SEQ_LEN * CELL_WIDTH + MARGIN
    height = GRID_TOP + SEQ_LEN * GRID_HEIGHT + MARGIN
    font = 'font-family="sans-serif" font-size="13" fill="#1c2430"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" {font}>')
    print('<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
