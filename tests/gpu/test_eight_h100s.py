"""A `Sharded` on eight H100s, by their real compiler. Nothing runs: see `make test-gpu`."""

import pytest

from benchmarks.h100 import mesh_of_h100s
from tests.sharded.support import BUFFERS, check_step


@pytest.mark.parametrize("seeds", [(), (2,)], ids=["one", "vmap"])
@pytest.mark.parametrize("name", BUFFERS)
def test_a_step_is_in_place_exchanges_little_and_does_not_wait_for_the_host(name, seeds):
    program = check_step(BUFFERS[name], mesh_of_h100s(8), seeds, capacity=2**24)
    assert [
        line for line in program.as_text().splitlines() if " while(" in line and "known_trip_count" not in line
    ] == []
