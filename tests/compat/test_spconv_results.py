"""The stand-in gives the installed spconv's results. That one stays in training mode, in which alone it adds a bias."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from bridge.support import BATCH, in_site_order, random_sites, with_gradients
from compat.spconv_trees import our_tree, their_tree
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


def results(spconv, build, features, indices, shape):
    torch.manual_seed(1)
    model, leaf = spconv.SparseSequential(*build(spconv)), features.clone().requires_grad_()
    out = model(spconv.SparseConvTensor(leaf, indices, shape, BATCH))
    sites, values = in_site_order(out)
    return out.spatial_shape, sites, out.dense().detach(), *with_gradients(values, leaf, *model.parameters())


def assert_same(ours, theirs, build, *tensor):
    assert_close(results(ours, build, *tensor), results(theirs, build, *tensor), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
def test_every_layer_gives_the_same_values_and_gradients(ours, theirs, ndim):
    def build(spconv):
        def layer(name, *arguments, **keywords):
            return getattr(spconv, f"{name}{ndim}d")(*arguments, **keywords)

        yield layer("SubMConv", 3, 4, 3, stride=2, indice_key="fine")
        yield layer("SparseConv", 4, 2, 3, 2, 1, indice_key="down")
        yield layer("SparseConvTranspose", 2, 3, 3, 2, 1, indice_key="up")
        yield layer("SparseInverseConv", 3, 2, 3, "up")
        # On the CPU spconv's maximum is never below 0.
        yield torch.nn.Sigmoid()
        yield layer("SparseMaxPool", 2, indice_key="pool")
        yield layer("SparseInverseConv", 2, 2, 2, "pool")
        yield layer("SparseInverseConv", 2, 3, 3, "down")
        yield layer("SparseConv", 3, 2, 1)
        yield layer("SparseConvTranspose", 2, 2, 2, 1, dilation=2)

    shape = [[40], [9, 12], [7, 8, 9], [5, 6, 5, 7]][ndim - 1]
    assert_same(ours, theirs, build, torch.randn(50, 3), random_sites(50, shape), shape)


def test_repeated_sites_add_up_in_a_strided_layer_as_in_spconv(ours, theirs):
    def build(spconv):
        return spconv.SparseConv2d(3, 4, 3, 2, 1, indice_key="key"), spconv.SparseInverseConv2d(4, 2, 3, "key")

    indices = random_sites(20, [6, 7])
    assert_same(ours, theirs, build, torch.randn(30, 3), torch.cat([indices, indices[5:15]]), [6, 7])


def test_the_tables_and_the_small_modules_give_the_same_results(ours, theirs):
    def build(spconv):
        yield spconv.ConcatTable().add(spconv.Identity()).add(spconv.SubMConv2d(3, 3, 3))
        yield spconv.JoinTable()
        yield spconv.SparseBatchNorm(6)
        yield spconv.ConcatTable().add(spconv.SparseReLU()).add(spconv.SparseIdentity())
        yield spconv.AddTable()
        yield spconv.RemoveGrid()

    tensor = torch.randn(30, 3), random_sites(30, [6, 7]), [6, 7]
    assert_same(ours, theirs, build, *tensor)
    assert_close(*(each.ToDense()(each.SparseConvTensor(*tensor, BATCH)) for each in (ours, theirs)))


def test_sparse_add_and_plus_give_the_sum_of_spconvs_sparse_add(ours, theirs):
    operands = [(torch.randn(30, 2), random_sites(30, [6, 7]), [6, 7], BATCH) for _ in range(3)]

    first, second, third = (ours.SparseConvTensor(*each) for each in operands)
    expected = theirs.functional.sparse_add(*[theirs.SparseConvTensor(*each) for each in operands])
    tables = ours.AddTable()([first, second, third])
    for found in (ours.functional.sparse_add(first, second, third), first + second + third, tables):
        assert_close(in_site_order(found), in_site_order(expected))


def pair_set(indices, out_indices, pairs):
    taps, at = (pairs[0] >= 0).nonzero(as_tuple=True)
    return sorted(torch.cat([taps[:, None], indices[pairs[0, taps, at]], out_indices[pairs[1, taps, at]]], 1).tolist())


@pytest.mark.parametrize(("subm", "transpose"), [(True, False), (False, False), (False, True)])
def test_a_layer_built_from_the_functions_gives_the_same_results(ours, theirs, subm, transpose):
    indices, features, weight = random_sites(30, [6, 7]), torch.randn(30, 2), torch.randn(4, 3, 3, 2)

    def run(spconv):
        window = [3, 3], [1, 1] if subm else [2, 1], [1, 1], [1, 1], [0, 0]
        algo, leaves = spconv.ConvAlgo.Native, [each.clone().requires_grad_() for each in (features, weight)]
        sites, pairs, counts = spconv.ops.get_indice_pairs(indices, BATCH, [6, 7], algo, *window, subm, transpose)
        convolve = spconv.functional.indice_subm_conv if subm else spconv.functional.indice_conv
        out = spconv.SparseConvTensor(convolve(*leaves, pairs, counts, len(sites), algo), sites, [20, 20], BATCH)
        upstream = out.features.detach().cos()
        backward = spconv.ops.indice_conv_backward(features, weight, upstream, pairs, counts, subm=subm)
        return pair_set(indices, sites, pairs), counts, backward, with_gradients(in_site_order(out)[1], *leaves)

    assert_close(run(ours), run(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", ["SubMConv2d", "SparseConv2d"])
def test_the_entries_of_indice_dict_say_the_same(ours, theirs, layer):
    tensor = torch.randn(30, 2), random_sites(30, [6, 7]), [6, 7], BATCH

    def entry(spconv):
        out = getattr(spconv, layer)(2, 2, 3, padding=1, indice_key="key")(spconv.SparseConvTensor(*tensor))
        assert isinstance(out.indice_dict["key"], spconv.core.IndiceData)
        return out.find_indice_pair("key")

    found, expected = entry(ours), entry(theirs)
    plain = set(vars(expected)) - {"out_indices", "indice_pairs", "algo"}
    assert_close({name: getattr(found, name) for name in plain}, {name: getattr(expected, name) for name in plain})
    pairs = [pair_set(each.indices, each.out_indices, each.indice_pairs) for each in (found, expected)]
    assert pairs[0] == pairs[1] and (found.pair_fwd >= 0).sum() == (found.pair_bwd >= 0).sum() == len(pairs[0])


def cloud(ndim, dtype):
    """Points in and around the grid, a third of them on the faces of cells."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 3.5, (3000, ndim + 1))
    points[::3] = rng.integers(-3, 20, (1000, ndim + 1)) * 0.16
    return points.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("ndim", "max_voxels"), [(1, 5), (2, 1000), (3, 700), (4, 3000)])
def test_the_voxel_generators_give_exactly_the_same_voxels(ndim, max_voxels, dtype):
    arguments = [0.16, 0.32, 0.1, 0.7][:ndim], [-0.32] * ndim + [2.8] * ndim, ndim + 1, max_voxels, 3
    points = cloud(ndim, dtype)

    def generate(tree):
        utils, generator = tree["spconv.pytorch.utils"], getattr(tree["spconv.utils"], f"Point2VoxelCPU{ndim}d")
        for_numpy, for_torch = generator(*arguments), utils.PointToVoxel(*arguments)
        arrays = [each.numpy() for each in for_numpy.point_to_voxel(tree["cumm.tensorview"].from_numpy(points))]
        *tensors, ids = for_torch.generate_voxel_with_id(torch.from_numpy(points))
        gathered = utils.gather_features_by_pc_voxel_id(tensors[0].requires_grad_(), ids, -5).detach()
        grid = for_torch.vsize, for_torch.grid_size, for_torch.grid_stride, for_torch.coors_range, for_numpy.grid_size
        return arrays, tensors, ids, gathered, grid

    assert_close(generate(our_tree()), generate(their_tree()), rtol=0, atol=0)


def test_published_models_agree_with_spconv(theirs, outside_dir):
    done = subprocess.run([sys.executable, outside_dir / "models.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
