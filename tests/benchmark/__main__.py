import sys

from benchmark import features, relays

ROWS = {row.__name__: row for row in [*relays.ROWS, *features.ROWS]}

if unknown := set(sys.argv[1:]) - set(ROWS):
    sys.exit(f"no such row: {', '.join(unknown)}. There are: {', '.join(ROWS)}")
for name in sys.argv[1:] or ROWS:
    for line in ROWS[name]():
        print(line, flush=True)
