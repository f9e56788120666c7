"""Voxelization, the scatter functions and the graph ops, exported on one size and run on others."""

import pytest
import torch
from deploy import routes
from deploy.routes import Calling, assert_agree, assert_refused

import phikernels.torch as pt
import phikernels.torch.nn as sparse

each_route = pytest.mark.parametrize("route", routes.ROUTES)


def graph(nodes, edges):
    return torch.randn(nodes, 3), torch.randn(edges), *torch.randint(nodes, (2, edges))


@each_route
def test_graph_ops_and_scatters(route):
    def reduce(x, weight, src, dst):
        messages, size = x[src], x.shape[0]
        return (
            *pt.graph_send_recv(x, src, dst, pool_type="MAX"),
            pt.graph_send_ue_recv(x, weight, src, dst, pool_type="MEAN")[0],
            *pt.scatter_min(messages, dst, 0, dim_size=size),
            pt.scatter_softmax(messages, dst, 0, dim_size=size),
            pt.scatter_mul(messages, dst, 0, dim_size=size),
            pt.scatter_std(messages, dst, 0, dim_size=size),
        )

    model = Calling(reduce)
    run = route(model, graph(5, 11), ["nodes", "edges", "edges", "edges"])
    with_nan = graph(6, 30)
    with_nan[0][1, 1] = torch.nan
    for inputs in (graph(20, 50), graph(3, 0), with_nan):
        assert_agree(run, model, inputs)
    for wrong in (-1, 4):
        x, weight, src, dst = graph(4, 6)
        dst[2] = wrong
        assert_refused(run, (x, weight, src, dst), "out of")


@each_route
def test_segments_and_a_size_that_comes_from_the_index(route):
    def reduce(x, ids, offsets):
        means = pt.segment_csr(x, offsets, reduce="mean")
        pooled, _ = pt.sequence_pool(pt.Ragged(x, offsets), pooltype="LAST", pad_value=7.0)
        return means, pooled, pt.gather_csr(means, offsets), pt.scatter_sum(x, ids, 0)

    def segments(*lengths):
        lengths = torch.tensor(lengths)
        return (
            torch.randn(int(lengths.sum()), 2),
            lengths.repeat_interleave(lengths),
            torch.tensor([0, *lengths.cumsum(0)]),
        )

    model = Calling(reduce)
    run = route(model, segments(2, 3), ["rows", "rows", "offsets"])
    for inputs in (segments(1, 0, 4, 6, 0), segments(0, 0)):
        assert_agree(run, model, inputs)


@each_route
def test_voxelization(route):
    to_voxels = sparse.PointToVoxel([0.3, 0.3, 0.5], [0, 0, 0, 1.2, 1.2, 1], 4, 12, 3)

    def voxelize(points):
        means, rows = pt.voxelize(points, voxel_size=0.3, origin=0.1, grid=(3, 3, 3))
        return means.values, means.indices, rows, *to_voxels.generate_voxel_with_id(points)

    model = Calling(voxelize)
    run = route(model, (torch.rand(9, 4),), ["points"])
    points = torch.rand(200, 4) * 1.5 - 0.1
    points[3, 0], points[5, 1] = torch.nan, torch.inf
    for each in (points, points[:0], points + 5):
        assert_agree(run, model, (each,))
