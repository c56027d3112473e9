"""Runs the rows that the command line names, or all of them."""

import sys
import time

from benchmark import chat, features, footprint, keys, output, stalls

PARTS = [output, keys, stalls, footprint, chat, features]
ROWS = {row.__name__: row for part in PARTS for row in part.ROWS}

if unknown := set(sys.argv[1:]) - set(ROWS):
    sys.exit(f"no such row: {', '.join(unknown)}. There are: {', '.join(ROWS)}")
began = time.monotonic()
for name in sys.argv[1:] or ROWS:
    for line in ROWS[name]():
        print(f"[{name}] {line}", flush=True)
print(f"{time.monotonic() - began:.0f} s in all")
