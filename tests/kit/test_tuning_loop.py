"""`record`, `bench --cases` and `tune`, on scripts that know nothing of them."""

import errno
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi
from phikernels.testing.casefiles import load_case

# Written by the release that brought the format. It must open for ever, so it is never regenerated.
TUNED_1 = Path(__file__).parent / "tuned-1.json"
IMPORTS = "import os, sys\nimport numpy as np\nimport phikernels as phi\n"


def relu(ctx, x):
    return np.maximum(x.data, 0)


def slow_when(is_slow):
    """Make a kernel that is slow on some of the calls of `two_sizes`."""
    return lambda ctx, x: time.sleep(0.02 * (x.shape in ((10, 8), (5000, 8)) and is_slow(x))) or relu(ctx, x)


def ones(rows, width=8):
    return np.ones((rows, width), np.float32)


@pytest.fixture
def record(cli, monkeypatch):
    """Records a script into the folder `calls`, on `reference`."""
    for command in ("bench", "tune"):
        monkeypatch.setattr(f"phikernels.cli.{command}.SECONDS_EACH", 0.01)

    def run(source, *flags, arguments=()):
        Path("script.py").write_text(IMPORTS + source)
        with phi.options(backends=["reference"]):
            return cli("record", "-o", "calls", *flags, "script.py", *arguments)

    return run


@pytest.fixture
def two_sizes(record):
    record("for rows in (10, 5000): phi.ops.relu(np.ones((rows, 8), 'float32'))")


def saved():
    return [load_case(path) for path in sorted(Path("calls").iterdir())]


def test_one_case_is_saved_for_each_distinct_call(record):
    result = record(
        "for rows in (100, 130, 90, 5000): phi.ops.relu(np.ones((rows, 8), 'float32'))\n"
        "phi.ops.relu(np.ones((100, 16), 'float32')[:, ::4])\n"
        "phi.ops.relu(np.ones((100, 8)))\n"
        "for axis in (0, 1, -1): phi.ops.mode(np.ones((3, 3)), axis=axis)\n"
    )
    found = sorted((each.op.name, str(each.inputs[0].meta), *each.attrs.values()) for each in saved())
    assert found == [
        *(("mode", "float64[3, 3]", axis, False) for axis in (0, 1)),
        *(("relu", meta) for meta in ("float32[100, 4]", "float32[100, 8]", "float32[5000, 8]", "float64[100, 8]")),
    ]
    assert result.exit_code == 0
    assert re.search(r"\nrelu +reference +6 +[\d.,]+ +[\d.,]+ +0 +1 +4\n", result.output)


def test_fallbacks_are_counted_and_device_calls_are_saved(record, toy, cli):
    toy()
    Path("script.py").write_text(IMPORTS + "phi.ops.mode(phi.tensor([1.0, 1.0], place='toy'))")
    with phi.options(fallback="allow"):
        assert re.search(r"\nmode +\w+ +1 .* 1 +1 +1\n", cli("record", "-o", "calls", "script.py").output)
    assert saved()[0].inputs[0].numpy().tolist() == [1, 1]


def test_arguments_are_saved_as_they_were_before_an_in_place_call_and_failed_calls_are_not(record):
    record(
        "x = np.ones(3)\nphi.ops.add_(x, x)\n"
        "try: phi.ops.graph_send_recv(x, [9], [0])\nexcept IndexError: phi.ops.graph_send_recv(x, [2], [0])\n"
    )
    add, graph = saved()
    assert (add.inputs[0].numpy().tolist(), graph.inputs[1].numpy().tolist()) == ([1, 1, 1], [2])


def test_the_script_runs_as_under_python(record):
    Path("sibling.py").write_text("VALUE = 7")
    source = "import sibling\nprint(__name__, sys.argv[1:], sibling.VALUE)\nos.mkdir('sub'), os.chdir('sub')\n"
    result = record(source + "phi.ops.relu([1.0])\nos.chdir('..')", arguments=["-o", "--help"])
    del sys.modules["sibling"]
    assert result.output.startswith("__main__ ['-o', '--help'] 7\n")
    assert len(saved()) == 1


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(3)", 3, ""),
        ("sys.exit('gave up')", 1, "gave up"),
        ("phi.ops.mode([])", 1, 'script.py", line 5, in <module>'),
        ("raise KeyboardInterrupt", 130, ""),
    ],
)
def test_a_script_that_ends_badly_keeps_its_status_and_its_cases(ending, status, message, record):
    result = record(f"phi.ops.relu([1.0])\n{ending}")
    assert (result.exit_code, message in result.stderr, len(saved())) == (status, True, 1)
    assert "Saved 1 case" in result.stdout


def test_the_total_is_kept_within_the_limit(record):
    result = record("for width in (100, 101, 102, 1): phi.ops.relu(np.ones((50, width)))", "--limit", "0.1")
    assert sum(path.stat().st_size for path in Path("calls").iterdir()) <= 100_000
    assert sorted(each.inputs[0].shape[1] for each in saved()) == [1, 100, 101]
    assert "Did not save 1 case of relu: the total would pass --limit" in result.output


def test_an_attribute_that_always_changes_does_not_fill_the_folder(record, monkeypatch):
    monkeypatch.setattr("phikernels.tuning.recording.MAX_SIGNATURES_PER_OP", 3)
    result = record("for step in range(9): phi.ops.full(shape=[1], value=step / 10, dtype='float32')")
    assert (len(saved()), "an op gets at most 3 signatures" in result.output) == (3, True)


def test_a_full_disk_spoils_neither_the_script_nor_the_folder(record, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    source = "phi.ops.relu([1.0])\nprint('finished')"
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", fill_the_disk)
        result = record(source)
    assert (result.exit_code, "finished" in result.stdout, "No space left" in result.stderr) == (2, True, True)
    assert saved() == []
    assert [record(source).exit_code, record(source).exit_code, len(saved())] == [0, 0, 1]


def test_tune_never_chooses_a_kernel_that_is_right_only_once(two_sizes, acme, cli):
    buffers = {}
    acme("relu")(slow_when(lambda x: True))
    acme("relu", variant="reusing")(lambda ctx, x: buffers.setdefault(x.shape, relu(ctx, x)))
    acme("relu", variant="racy")(lambda ctx, x: relu(ctx, x) + np.float32(1e-6 * ctx.threads))
    result = cli("tune", "--cases", "calls", "-o", "kernels.json", "--backend", "acme")
    assert "FAILED relu on acme/reusing" in result.output
    assert "FAILED relu on acme/racy" in result.output
    assert [each["variant"] for each in json.loads(Path("kernels.json").read_text())["choices"]] == [None, None]


def test_tune_makes_no_choice_where_no_values_were_compared(record, acme, cli):
    phi.define_op("acme.noise", random=True)(lambda x: x)
    phi.register_kernel("acme.noise", backend="reference", dtypes="float32")(relu)
    for op in ("relu", "acme.noise"):
        acme(op)(lambda ctx, x: np.zeros(x.shape, x.dtype))
    record("phi.ops.acme.noise(np.ones(3, 'float32'))\nphi.ops.relu(np.ones(0, 'float32'))")
    result = cli("tune", "--cases", "calls", "-o", "kernels.json", "--backend", "acme")
    assert (result.exit_code, result.output.count("none"), Path("kernels.json").exists()) == (1, 2, False)


def test_tune_chooses_by_size_and_the_choices_hold_on_other_calls(two_sizes, acme, cli):
    acme("relu", variant="small")(slow_when(lambda x: x.shape[0] > 100))
    acme("relu", variant="large")(slow_when(lambda x: x.shape[0] <= 100))
    assert cli("tune", "--cases", "calls", "-o", "new/kernels.json", "--backend", "acme").exit_code == 0
    with phi.options(tuned="new/kernels.json"):
        winners = [phi.explain("relu", x).kernel.variant for x in (ones(13), ones(6100), ones(13, 9))]
    assert winners == ["small", "large", None]


@pytest.mark.parametrize("fault", [lambda x: np.zeros_like(x.data), lambda x: os._exit(1)])
def test_a_wrong_kernel_is_reported_and_never_ranked_or_chosen(fault, two_sizes, acme, cli):
    acme("relu")(slow_when(lambda x: True))
    acme("relu", variant="cheat")(lambda ctx, x: fault(x) if x.shape == (5000, 8) else relu(ctx, x))
    table = cli("bench", "--cases", "calls", "--backend", "acme").output
    assert [row.split()[-1] for row in table.splitlines()[1:3]] == ["?", "WRONG"]
    records = json.loads(cli("bench", "--cases", "calls", "--backend", "acme", "--json").stdout)
    assert [(each["variant"], each["status"]) for each in records if each["variant"]] == [("cheat", "unchecked")]
    result = cli("tune", "--cases", "calls", "-o", "kernels.json", "--backend", "acme")
    assert "FAILED relu on acme/cheat, for float32-5000x8" in result.output
    assert [each["variant"] for each in json.loads(Path("kernels.json").read_text())["choices"]] == [None, None]


def test_bench_does_not_time_a_kernel_that_is_wrong_on_its_workload(acme, cli):
    acme("relu", supports=lambda x: None if x.shape[0] >= 10**5 else "too small")(lambda ctx, x: np.zeros_like(x.data))
    result = cli("bench", "--op", "relu", "--backend", "acme", "--json")
    assert (json.loads(result.stdout), "FAILED relu on acme" in result.stderr) == ([], True)


def test_tune_keeps_the_old_file_when_it_has_no_choice_or_cannot_write(two_sizes, acme, cli, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("kernels.json").write_text("old")
    acme("relu")(lambda ctx, x: -x.data)
    command = "tune", "--cases", "calls", "-o", "kernels.json", "--backend"
    assert cli(*command, "acme").exit_code == 1
    with monkeypatch.context() as patch:
        patch.setattr("phikernels.cli.tune.as_text", fail)
        result = cli(*command, "reference")
    assert (result.exit_code, "kernels.json: No space left" in result.stderr) == (2, True)
    assert (Path("kernels.json").read_text(), sorted(os.listdir())) == ("old", ["calls", "kernels.json", "script.py"])
    assert cli(*command, "reference").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record script.py", "Missing option '-o'"),
        ("record -o new absent.py", "there is no file 'absent.py'"),
        ("record -o new python script.py", "name the script itself"),
        ("record -o new -m absent", "there is no module 'absent'"),
        ("record -o script.py script.py", "cannot write in script.py"),
        ("record -o new --limit nan script.py", "--limit must be a number"),
        ("record -o new --limit -1 script.py", "--limit must be a number"),
        ("tune -o new", "Missing option '--cases'"),
        ("tune --cases absent -o new", "absent does not exist"),
        ("tune --cases . -o new", "nothing to tune"),
        ("tune --cases script.py -o new", "script.py is not a usable case file"),
        ("tune --cases calls -o calls", "calls is a folder"),
        ("tune --cases calls -o script.py/new", "not a folder"),
        ("tune --cases calls -o new --backend acne", "unknown backend 'acne'"),
        ("bench --cases calls --op mode", "nothing to time"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(arguments, message, two_sizes, cli):
    result = cli(*arguments.split())
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert message in result.stderr
    assert sorted(os.listdir()) == ["calls", "script.py"]


def test_the_stored_tuned_file_still_decides(acme):
    acme("relu", variant="wide")(relu)
    x = phi.sparse_coo(np.stack([0 * np.arange(60)] * 3 + [np.arange(60)]), ones(60, 2), (1, 1, 1, 70, 2))
    with phi.options(tuned=TUNED_1):
        decisions = phi.explain("relu", ones(900, 64)), phi.explain("sparse_maxpool", x, kernel_sizes=1)
    assert [each.kernel.label for each in decisions] == ["acme/wide", "reference"]
    assert all("tuned-1.json" in each.chosen_by for each in decisions)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tuned_file_may_come_from_windows(encoding, acme, tmp_path):
    acme("relu", variant="wide")(relu)
    (tmp_path / "kernels.json").write_text(TUNED_1.read_text().replace("cpu", "CPU"), encoding, newline="\r\n")
    with phi.options(tuned=tmp_path / "kernels.json"):
        assert phi.explain("relu", ones(900, 64)).kernel.variant == "wide"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "has version 3"),
        ('"choices"', '"choice"', 'no list of "choices"'),
        ('"variant": "wide"', '"varient": "wide"', r'choices\[0\] needs "variant"'),
        ('"backend": "acme"', '"backend": "acme", "backend": "cpu"', 'has the key "backend" twice'),
        ('"x": 1000', '"x": "1000"', "must be counts"),
        ('"x": "float32[*, 64] dense"', '"x": 64', "must look like"),
        ("64] dense", "64]\\u00a0dense", r"must look like .* got 'float32.*xa0dense'"),
        ('"sizes": {"x": 1000}', '"sizes": {}', r"choices\[0\] has no size for x"),
        ("]}", "", "it is not valid JSON"),
    ],
)
def test_a_damaged_tuned_file_is_refused(old, new, message, tmp_path):
    (tmp_path / "kernels.json").write_text(TUNED_1.read_text().replace(old, new))
    with pytest.raises(phi.InvalidArgumentError, match=message), phi.options(tuned=tmp_path / "kernels.json"):
        pass


SPCONV_SCRIPT = """
import sys, torch, spconv.pytorch as spconv
cells = torch.randperm(4096, generator=torch.manual_seed(int(sys.argv[1])))[: int(sys.argv[1])]
sites = torch.stack([0 * cells, cells // 256, cells // 16 % 16, cells % 16], 1).int()
net = spconv.SparseSequential(spconv.SubMConv3d(2, 4, 3), spconv.SparseConv3d(4, 4, 2, 2))
net(spconv.SparseConvTensor(torch.randn(len(sites), 2), sites, [16] * 3, 1)).features.sum().backward()
"""


def test_the_whole_loop_on_a_script_for_spconv(cli):
    pytest.importorskip("torch")
    Path("train.py").write_text(SPCONV_SCRIPT)

    def backends_of(folder, sites, **variables):
        command = [sys.executable, "-m", "phikernels", "record", "-o", folder, "-m", "phikernels.compat", "train.py"]
        output = subprocess.check_output([*command, sites], env=os.environ | variables, text=True)
        return re.findall(r"^(sparse_conv3d\w*) +(\w+) +2 ", output, re.MULTILINE)

    assert len(backends_of("calls", "300", PHIKERNELS_BACKENDS="reference")) == 2
    assert "4 case files, 4 passed" in cli("check", "--cases", "calls", "--backend", "reference").output
    assert cli("tune", "--cases", "calls", "-o", "kernels.json", "--backend", "reference").exit_code == 0
    tuned = backends_of("next", "410", PHIKERNELS_TUNED="kernels.json")
    assert sorted(tuned) == [("sparse_conv3d", "reference"), ("sparse_conv3d_grad", "reference")]
