import runpy
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi

read_edges = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "benchmark" / "edges.py"))["read_edges"]

FORMS = {
    "header": "id_1,id_2\n0,1200\n7,3\n",
    "no-header": "0,1200\n7,3",
    "excel": '\ufeffsep=;\r\nEdges of 2019\r\n\r\n"Id 1";"Id 2";\r\n"0";"1200";\r\n;;\r\n"7";"3";\r\n',
    "byte-order-mark": "\ufeff0,1200\r7,3\r",
    "snap": "# Nodes: 4 Edges: 2\n# FromNodeId\tToNodeId\n0\t1200\n7\t3\n",
    "aligned": "   0 1200\n   7    3 \n",
    "savetxt": "0.000000000000000000e+00 1.200000000000000000e+03\n7.0 3E+00\n",
    "pandas": ",target,source,note\n0,1200,0,new\n1,3,7,\n",
}


@pytest.mark.parametrize("name", FORMS)
def test_every_row_of_an_edge_list_is_read(tmp_path, name):
    (tmp_path / "edges.csv").write_bytes(FORMS[name].encode())
    assert read_edges(tmp_path / "edges.csv").tolist() == [[0, 7], [1200, 3]]


@pytest.mark.parametrize("before", [[], ["id_1,id_2"], ["id_1,id_2", "0,1"]], ids=len)
@pytest.mark.parametrize(
    "row", ["#N/A,5", "#N/A,#N/A", "#REF!,5", ",5", "5", "-1,5", "1.5,5", "1;12.000", '1,"12,000"', "0,1,2", "1e+99,1"]
)
def test_a_row_that_is_not_an_edge_is_named(tmp_path, before, row):
    (tmp_path / "edges.csv").write_text("\n".join([*before, row, "2,3"]))
    with pytest.raises(phi.InvalidArgumentError, match=f"edges.csv, line {len(before) + 1}: "):
        read_edges(tmp_path / "edges.csv")


@pytest.mark.parametrize(("content", "cause"), [(b"id_1,id_2\n", "no edges"), ("0,1".encode("utf-16"), "UTF-8")])
def test_a_file_with_no_readable_edges_is_refused(tmp_path, content, cause):
    (tmp_path / "edges.csv").write_bytes(content)
    with pytest.raises(phi.InvalidArgumentError, match=cause):
        read_edges(tmp_path / "edges.csv")


def test_the_real_graph_is_read_as_numpy_reads_it(data_dir):
    path = data_dir / "github_edges.csv"
    assert np.array_equal(read_edges(path), np.loadtxt(path, np.int64, delimiter=",", skiprows=1).T)
