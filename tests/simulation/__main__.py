"""Runs schedules by seed: PYTHONPATH=tests .venv/bin/python -m simulation FIRST [COUNT]"""

import sys
from collections import Counter

from simulation.cluster import simulate

first, count = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
totals = Counter()
for seed in range(first, first + count):
    totals.update(simulate(seed))
print(f"{count} schedules passed: {dict(sorted(totals.items()))}")
