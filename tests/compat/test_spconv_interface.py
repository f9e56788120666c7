"""The stand-in has the names, signatures, base classes and attributes of the installed spconv."""

import enum
import inspect

import pytest
import torch
from bridge.support import BATCH, GRID, voxels
from compat.spconv_trees import MODULES, our_tree, their_tree

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

# These are listed in docs/migrating.md.
LEFT_OUT = {"spconv.constants.AllocKeys", "spconv.pytorch.hash.main"}
# Only spconv's quantised layers call this constructor.
OTHER_SIGNATURES = {"SparseConvolutionBase.__init__"}


def definitions(module):
    """The public classes and functions that a module of spconv defines, and for a package those that it gathers."""
    for name, value in vars(module).items():
        origin = getattr(value, "__module__", None) or ""
        is_own = origin.startswith("spconv") if hasattr(module, "__path__") else origin == module.__name__
        is_left_out = f"{module.__name__}.{name}" in LEFT_OUT or (name == "BoxOps")
        if callable(value) and is_own and not name.startswith("_") and not is_left_out:
            yield name, value


def parameters(function):
    def plain(default):
        # Our timers are None, and members of an enumeration go by name.
        return None if type(default).__name__ == "CUDAKernelTimer" else getattr(default, "name", default)

    return [(each.name, each.kind, plain(each.default)) for each in inspect.signature(function).parameters.values()]


def refuses(function):
    return getattr(function, "__module__", None) == "phikernels.compat.absent"


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("spconv")]
    return {name for base in own for name in vars(base) if not name.startswith("_") or name in PRIVATE_MEMBERS}


PRIVATE_MEMBERS = {
    *("__init__", "__add__", "__iadd__", "__radd__", "__len__", "__getitem__", "_conv_forward"),
    *("_load_weight_different_layout", "_calculate_fan_in_and_fan_out", "_calculate_correct_fan"),
    "_custom_kaiming_uniform_",
}


def differences(name, found, expected):
    if inspect.isfunction(expected):
        if not refuses(found) and name not in OTHER_SIGNATURES and parameters(found) != parameters(expected):
            yield f"{name}: {parameters(found)} for {parameters(expected)}"
    elif isinstance(expected, enum.EnumMeta):
        if [(each.name, each.value) for each in found] != [(each.name, each.value) for each in expected]:
            yield f"{name}: other members"
    elif inspect.isclass(expected) and issubclass(expected, torch.autograd.Function):
        if not callable(found.apply):
            yield f"{name}: no apply"
    elif inspect.isclass(expected) and not refuses(found.__init__):
        # The scratch arrays of the voxel generators are left out.
        for member in members(expected) - {"densehashdata", "voxels", "indices", "num_per_voxel"}:
            if not hasattr(found, member):
                yield f"{name}.{member} is missing"
            else:
                yield from differences(f"{name}.{member}", getattr(found, member), getattr(expected, member))


@pytest.mark.parametrize("module", MODULES)
def test_every_function_and_method_is_there_with_its_signature(module):
    found, expected = our_tree()[module], their_tree()[module]
    pairs = [(name, getattr(found, name), value) for name, value in definitions(expected)]
    assert [each for pair in pairs for each in differences(*pair)] == []


@pytest.mark.parametrize("module", ["spconv", "spconv.constants", "spconv.pytorch.constants"])
def test_the_constants_are_the_same(module):
    found, expected = our_tree()[module], their_tree()[module]
    names = [name for name in vars(expected) if name.isupper() and name[0] != "_"]
    names = [name for name in names if name not in ("PACKAGE_ROOT", "SPCONV_NVRTC_MODE")]
    assert {name: getattr(found, name) for name in names} == {name: getattr(expected, name) for name in names}
    assert our_tree()["spconv"].__version__ == their_tree()["spconv"].__version__


@pytest.mark.parametrize("module", ["conv", "functional", "modules", "pool", "tables"])
def test_a_module_passes_on_the_common_names_that_it_imports(module):
    common = {"SparseConvTensor", "SparseModule", "ConvAlgo", "HashTable", "SAVED_WEIGHT_LAYOUT"}
    found, expected = (vars(tree[f"spconv.pytorch.{module}"]).keys() for tree in (our_tree(), their_tree()))
    assert common & expected <= found


def test_the_set_of_convolutions_is_the_same():
    found, expected = (tree["spconv.pytorch.conv"].DEFAULT_SPARSE_CONV_TYPES for tree in (our_tree(), their_tree()))
    assert {each.__name__ for each in found} == {each.__name__ for each in expected}


def test_isinstance_gives_the_same_answers():
    classes = [
        (getattr(our_tree()[module], name), value)
        for module in MODULES
        for name, value in definitions(their_tree()[module])
        if inspect.isclass(value) and issubclass(value, torch.nn.Module)
    ]
    bases = [*classes, *((base, base) for base in (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm, torch.nn.ReLU))]
    assert len(classes) > 50
    for found, expected in classes:
        assert [issubclass(found, base) for base, _ in bases] == [issubclass(expected, base) for _, base in bases], (
            found
        )


def attributes(value, names):
    def plain(each):
        if isinstance(each, torch.Tensor):
            return each.shape, each.dtype
        if isinstance(each, dict):
            return [key if isinstance(key, str) else "hook" for key, held in each.items() if held is not None]
        return each.enable if hasattr(each, "get_all_pair_time") else getattr(each, "name", each)

    return {name: plain(getattr(value, name)) for name in names}


@pytest.mark.parametrize(
    "make",
    [
        lambda spconv: spconv.SubMConv3d(3, 4, 3, stride=2, padding=(0, 1, 2), indice_key="key", name="name"),
        lambda spconv: spconv.SubMConv1d(3, 4, 1, bias=False, fp32_accum=True),
        lambda spconv: spconv.SparseConv2d(3, 4, (3, 2), 2, 1, record_voxel_count=True),
        lambda spconv: spconv.SparseConvTranspose4d(3, 4, 2, 2),
        lambda spconv: spconv.SparseInverseConv3d(3, 4, 3, "key"),
        lambda spconv: spconv.conv.SparseConvolution(2, 3, 4, output_padding=1, transposed=True, dtype=torch.float64),
        lambda spconv: spconv.SparseGlobalAvgPool(),
        lambda spconv: spconv.SparseSequential(spconv.ToDense(), last=torch.nn.ReLU()),
        lambda spconv: spconv.SparseMaxPool2d(3, record_voxel_count=True),
        lambda spconv: spconv.SparseAvgPool3d(2, 1, indice_key="key"),
        lambda spconv: spconv.SparseConvTensor(*voxels(), GRID, BATCH, voxel_num=5, benchmark=True).shadow_copy(),
    ],
)
def test_an_instance_has_the_same_attributes(ours, theirs, make):
    found, expected = make(ours), make(theirs)
    assert attributes(found, vars(expected)) == attributes(expected, vars(expected))
