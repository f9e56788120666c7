"""A frozen index launches tiles only for the hubs that it has, once that is known without a wait."""

import numpy as np
import pytest
from cuda_shim.support import normal, on_gpu
from ops.support import bits

from phikernels import ops


@pytest.mark.parametrize(("degree", "launches"), [(128, 1), (129, 2), (9000, 3)])
def test_a_warm_graph_call_launches_one_kernel_and_one_for_each_level_of_its_hubs(machine, degree, launches):
    x, edges = on_gpu(normal((9000, 1), "float32")), np.arange(9000)
    src, dst = (on_gpu(ends, "int32").freeze() for ends in (edges, edges // degree))
    machine.is_busy = True
    before = [ops.graph_send_recv(x, src, dst) for _ in range(2)]
    assert machine.launches()[-6:] == ["receive_sum"] * 6
    machine.is_busy = False
    machine.log.clear()
    after = ops.graph_send_recv(x, src, dst)
    assert (machine.launches(), machine.waits()) == (["receive_sum"] * launches, 0)
    assert bits(after) == bits(before[0])
