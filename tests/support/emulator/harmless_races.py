"""Accesses to shared memory that race on purpose, each as its header and a part of its line."""

HARMLESS = [
    # Ahead of a block's first tile the product is a dummy, whose result is dropped.
    ("attention/prefill/hopper/consumer.cuh", "previous_values(/*exist=*/"),
    # Only lane 0 uses what it reads, and that lane releases the tile.
    ("attention/prefill/hopper/plain_rows.cuh", "work.tile.query(first_row)"),
    # Another warp may be spoiling the tile, but the output never goes by this copy.
    ("attention/decode/portable.cuh", "const Tile tile = segment.tile"),
    # Neither the old value nor the new equals a use that brings values.
    ("attention/prefill/hopper/loaders.cuh", "storage_.landed_end = use"),
]


def harmless_races(sources):
    for header, text in HARMLESS:
        path = sources / header
        lines = path.read_text().splitlines() if path.exists() else []
        yield from (f"{path.name}:{number}" for number, line in enumerate(lines, 1) if text in line)
