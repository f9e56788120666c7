"""`install` and `python -m phikernels.compat`. Most tests use the stand-in for cumm, which imports no torch."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest
from compat.spconv_trees import standing_in

import phikernels.compat


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder of the given files, with another cumm installed."""
    (tmp_path / "site" / "cumm").mkdir(parents=True)
    (tmp_path / "site" / "cumm" / "__init__.py").touch()

    def run(*arguments, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


IS_OURS = "import cumm; print('phikernels' in cumm.__file__.split('site')[-1], flush=True)"


def test_nothing_is_shadowed_without_install(python):
    assert python("-c", f"import phikernels.compat; {IS_OURS}").stdout == "False\n"


def test_it_holds_in_every_kind_of_child(python):
    train = f"""
        import multiprocessing, subprocess, sys

        def report():
            {IS_OURS}

        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                child = multiprocessing.get_context(method).Process(target=report)
                child.start()
                child.join()
            subprocess.run([sys.executable, "-c", {IS_OURS!r}])
            report()
    """
    done = python("-m", "phikernels.compat", "train.py", train=train)
    assert done.stdout.split() == ["True"] * 5, done.stderr


def test_it_holds_under_torchrun(python):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = python("-m", "phikernels.compat", *launcher, "train.py", train=IS_OURS)
    assert done.stdout.count("True") == 2, done.stderr


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_the_program_has_its_arguments_its_neighbours_and_its_exit_status(python, program):
    train = "import sys, neighbour; print(__name__, sys.argv[1:]); sys.exit(7)"
    done = python("-m", "phikernels.compat", *program, "--help", "-m", "--", "a b", train=train, neighbour="")
    assert (done.stdout, done.returncode) == ("__main__ ['--help', '-m', '--', 'a b']\n", 7)


def test_a_script_knows_its_place_as_it_does_under_python(python):
    train = """
        import atexit, sys
        place = sys.argv, sys.path[0], __file__
        atexit.register(lambda: print(sys.modules["__main__"].place))
    """
    assert python("-m", "phikernels.compat", "train.py", train=train).stdout == python("train.py").stdout != ""


def test_it_wins_over_a_copy_beside_the_script(python, tmp_path):
    (tmp_path / "site" / "train.py").write_text(IS_OURS)
    assert python("-m", "phikernels.compat", "site/train.py").stdout == "True\n"


@pytest.mark.parametrize("program", [["absent.py"], ["-m", "absent"], ["-m", ".absent"]])
def test_a_program_that_is_not_there_is_named(python, program):
    done = python("-m", "phikernels.compat", *program)
    assert done.returncode == 2 and repr(program[-1]) in done.stderr


def test_it_wins_over_a_library_that_was_imported_first_and_says_so(python):
    done = python("-c", f"import cumm, phikernels.compat as c; c.install(); {IS_OURS}")
    assert done.stdout == "True\n" and "cumm was already imported" in done.stderr


ORIGINS = """
    import importlib.util, pathlib
    for name in ("cumm", "torch_scatter", "torch_sparse"):
        spec = importlib.util.find_spec(name)
        print(bool(spec) and "peers" in pathlib.Path(spec.origin).parts)
"""


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ([], "True True False"),
        (["--only", "spconv"], "True False False"),
        (["--only", "torch_scatter,torch_sparse"], "False True True"),
    ],
)
def test_stand_ins_can_be_chosen_and_a_partial_one_leaves_the_real_library(python, tmp_path, options, is_ours):
    (tmp_path / "site" / "torch_sparse.py").touch()
    assert python("-m", "phikernels.compat", *options, "train.py", train=ORIGINS).stdout.split() == is_ours.split()


def test_an_unknown_stand_in_is_named(python):
    done = python("-m", "phikernels.compat", "--only", "spconf", "train.py", train="")
    assert done.returncode == 2 and "no stand-in 'spconf'; choose among spconv" in done.stderr


@pytest.mark.parametrize("name", ["spconv", "torch_scatter", "torch_cluster", "torch_sparse"])
def test_package_metadata_has_the_version_in_the_source(name):
    folder = phikernels.compat.FOLDER / name
    (found,) = importlib.metadata.distributions(name=name, path=[str(folder)])
    assert any(f'__version__ = "{found.version}"' in each.read_text() for each in (folder / name).glob("__*.py"))


def test_asking_whether_a_module_exists_is_no_error():
    with standing_in():
        assert importlib.util.find_spec("spconv.absent") is None
        assert importlib.util.find_spec("spconv.pytorch.conv") is not None


def test_installing_again_changes_nothing():
    with standing_in():
        before = importlib.import_module("cumm"), list(sys.path), os.environ["PYTHONPATH"]
        phikernels.compat.install("spconv", "torch_scatter")
        assert (importlib.import_module("cumm"), sys.path, os.environ["PYTHONPATH"]) == before


@pytest.mark.parametrize(
    ("statement", "error", "reason"),
    [
        ("import spconv.pytorch.quantization.intrinsic", ModuleNotFoundError, "int8 quantisation"),
        ("from spconv.pytorch import quantization", ModuleNotFoundError, "int8 quantisation"),
        ("from spconv.core_cc.csrc.sparse.all import SpconvOps", ModuleNotFoundError, "internals"),
        ("from spconv.pytorch import SparseConv5d", ImportError, "SparseConv5d"),
        ("from spconv.utils import points_to_voxel", ImportError, "points_to_voxel"),
        ("import spconv.utils; spconv.utils.Point2VoxelGPU3d", AttributeError, "PointToVoxel runs on a GPU"),
        ("from spconv.pytorch.ops import implicit_gemm; implicit_gemm()", NotImplementedError, "indice_conv"),
    ],
)
def test_a_name_that_is_not_provided_says_so(statement, error, reason):
    with standing_in(), pytest.raises(error, match=f"phikernels stands in for spconv.*{reason}"):
        exec(statement)
