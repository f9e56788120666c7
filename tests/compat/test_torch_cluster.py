"""The checks run in a process of their own, because a stand-in cannot be taken back once it is imported."""

from compat.test_torch_scatter import HERE, output_under_compat


def test_functions_operators_and_recorded_graphs_are_those_of_torch_cluster():
    assert "the interface holds" in output_under_compat(HERE / "torch_cluster_interface.py")
