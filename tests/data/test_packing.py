"""Packing examples into rows."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from ipu_t5.core.lengths import Lengths
from ipu_t5.data.packing import pack_rows
from tests import tiny


@given(lengths=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 8)), min_size=1), rows=st.integers(1, 5))
def test_packing_fills_rows_without_losing_or_overflowing(lengths, rows):
    read = []
    examples = (read.append(tiny.example(*pair)) or read[-1] for pair in itertools.cycle(lengths))
    packed, left_over = pack_rows(examples, rows, Lengths(12, 8))
    assert len(packed) == rows and left_over is read[-1]
    assert sorted(map(id, itertools.chain(*packed))) == sorted(map(id, read[:-1]))
    for row in packed:
        inputs, targets = sum(len(e.inputs) for e in row), sum(len(e.targets) for e in row)
        assert inputs <= 12 and targets <= 8
        assert inputs + len(left_over.inputs) > 12 or targets + len(left_over.targets) > 8
