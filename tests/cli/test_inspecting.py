import json
import re

import numpy as np
import pytest

import phikernels as phi
from phikernels.registry.tables import registry


def right_relu(ctx, x):
    return np.maximum(x.data, 0)


def wrong_relu(ctx, x):
    return np.maximum(x.data, 0) + 1


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


def section(result, backend):
    return next(part for part in result.stdout.split("\n\n") if part.startswith(f"{backend} "))


def test_version_is_the_packages(cli):
    assert cli("--version").stdout == f"phikernels {phi.__version__}\n"


def test_help_names_every_command(cli):
    listed = " ".join(line.split()[0] for line in cli("--help").stdout.partition("Commands:\n")[2].splitlines())
    assert listed == "list show explain backends demo check bench run record tune compile new-backend"


def test_list_json_has_one_record_for_each_kernel(cli):
    records = json.loads(cli("list", "--json").stdout)
    assert len(records) == len(phi.kernels())
    assert {"op": "mode", "backend": "reference", "layout": "any", "dtype": "int32", "available": True} in records
    assert {record["backend"] for record in records} >= {"reference", "cpu", "cuda"}


def test_list_filters_combine(cli):
    filters = ["--backend", "reference", "--layout", "RAGGED", "--dtype", "Float64"]
    records = json.loads(cli("list", "*_grad", *filters, "--json").stdout)
    assert [record["op"] for record in records] == ["add_grad", "relu_grad", "sequence_pool_grad"]


def test_list_says_when_nothing_matches(cli):
    assert cli("list", "mode", "--layout", "ragged").stdout == "No kernel matches.\n"
    assert json.loads(cli("list", "nothing*", "--json").stdout) == []


def test_list_marks_a_backend_that_cannot_run(cli, acme):
    acme("relu", right_relu, probe=lambda: "no [bold]widget[/] found")
    result = cli("list", "relu")
    assert ["relu", "acme", "any", "float32", "unavailable"] in rows(result)
    assert "acme is unavailable: no [bold]widget[/] found" in result.stdout
    assert [record["available"] for record in json.loads(cli("list", "--backend", "acme", "--json").stdout)] == [False]


def test_show_gives_signature_docstring_gradient_support_and_source(cli, acme):
    acme("relu", right_relu)
    result = cli("show", "relu")
    assert result.stdout.startswith("relu(x) -> out\n\nTake `max(x, 0)`")
    assert "Gradient op: relu_grad" in result.stdout
    headings = next(row for row in rows(result) if row[:2] == ["backend", "layout"])
    marks = next(row for row in rows(result) if row[:2] == ["acme", "any"])
    assert [dtype for dtype, mark in zip(headings, marks, strict=True) if mark == "yes"] == ["float32"]
    assert f"{__file__}:{right_relu.__code__.co_firstlineno}" in result.stdout


def test_an_op_with_no_kernel_can_be_shown_and_explained(cli, scratch_registry):
    phi.define_op("bare")(lambda x, *, size: x)
    assert cli("show", "bare").stdout.startswith("bare(x, *, size) -> out")
    assert cli("explain", "bare").stdout.startswith("bare has no kernel for (cpu, dense, float32)")


def test_every_op_is_shown_and_has_a_winner_by_default(cli):
    for op in {kernel.key.op for kernel in phi.kernels(backend="reference")}:
        assert cli("show", op).stdout.startswith(f"{op}(")
        assert re.match(rf"{op} for \(cpu, \w+, float32\) runs on ", cli("explain", op).stdout)


def test_explain_prints_the_decision_of_a_real_call(cli):
    assert cli("explain", "mode", "--dtype", "int64").stdout.startswith(str(phi.explain("mode", np.arange(3))))


def test_explain_picks_a_dtype_that_the_op_takes(cli, scratch_registry):
    phi.define_op("parity")(lambda x: x)
    phi.register_kernel("parity", backend="reference", dtypes=["uint8"])(lambda ctx, x: x.data % 2)
    assert cli("explain", "parity").stdout.startswith("parity for (cpu, dense, uint8) runs on reference")


def test_explain_says_why_nothing_takes_a_dtype(cli):
    result = cli("explain", "sparse_maxpool", "--dtype", "int8")
    assert result.stdout.startswith("sparse_maxpool has no kernel for (cpu, sparse_coo, int8)")
    assert re.search("reference +takes .*float32", result.stdout)


def test_explain_warns_that_a_kernel_may_decline(cli, acme):
    acme("relu", right_relu, supports=lambda x: "never")
    assert "acme may decline" in cli("explain", "relu").stdout


@pytest.mark.parametrize("place", ["gpu", "cuda:0"])
def test_explain_needs_no_device(cli, place):
    reason = registry.unavailable(registry.backends["cuda"]) if phi.kernels(backend="cuda") else "no cuda kernels"
    result = cli("explain", "mode", "--place", place)
    assert result.stdout.startswith("mode for (gpu:0, dense, float32) runs on ")
    assert (reason or "wins") in result.stdout


def test_backends_json_gives_name_available_and_reason(cli, acme):
    acme("relu", right_relu, probe=lambda: "no widget found")
    records = json.loads(cli("backends", "--json").stdout)
    assert {"name": "reference", "available": True, "reason": None} in records
    assert {"name": "acme", "available": False, "reason": "no widget found"} in records


def test_backends_gives_versions_and_devices_and_computes_on_each(cli):
    result = cli("backends")
    assert f"numpy=={np.__version__}" in result.stdout
    for fact in (f"phikernels {phi.__version__}", "threads: ", "ran relu in float32, and agrees with reference"):
        assert fact in section(result, "cpu")


def test_backends_reports_a_backend_that_computes_wrongly(cli, acme):
    acme("relu", wrong_relu)
    assert re.search("FAILED.*wrong_relu.*disagrees with reference", section(cli("backends"), "acme"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lst", "unknown command 'lst'; did you mean list?"),
        ("list mdoe", "unknown op 'mdoe'; did you mean mode"),
        ("list --backend refrence", "unknown backend 'refrence'; did you mean reference?"),
        ("list --layout csr", "unknown layout 'csr'"),
        ("list --dtype float33", "dtype must be a numeric dtype, got 'float33'"),
        ("list --colour", "--colour"),
        ("show", "Missing argument 'OP'"),
        ("show mode*", "unknown op 'mode*'"),
        ("explain Mode", "unknown op 'Mode'; did you mean mode"),
        ("explain mode --place tpu", "unknown place 'tpu'"),
        ("explain mode --place gpu:x", "place must look like cpu or gpu:0"),
        ("explain mode --layout csr", "unknown layout 'csr'"),
        ("explain mode --dtype str", "dtype must be numeric"),
        ("demo --place tpu", "unknown place 'tpu'"),
        ("demo --steps 1", "--steps"),
    ],
)
def test_a_usage_mistake_is_one_line_and_status_2(mistake, arguments, message):
    assert message in mistake(*arguments.split())


def test_list_shows_every_backend_that_is_named(cli):
    records = json.loads(cli("list", "relu", "--backend", "cpu", "--backend", "reference", "--json").stdout)
    assert {record["backend"] for record in records} == {"cpu", "reference"}


def test_list_missing_gives_what_a_port_lacks(cli, acme):
    acme("relu", right_relu)
    records = json.loads(cli("list", "relu*", "--missing", "--backend", "acme", "--dtype", "float32", "--json").stdout)
    layouts = {record["layout"] for record in records if record["op"] == "relu"}
    assert ("any" in layouts, "ragged" in layouts) == (False, True)
    assert {"op": "relu_grad", "backend": "acme", "layout": "any", "dtype": "float32", "available": True} in records
    assert cli("list", "mode", "--missing", "--backend", "cpu").stdout == "No kernel is missing.\n"


def test_variants_composite_kernels_and_namespaces_are_shown(cli, acme):
    phi.define_op("ns.clip")(lambda x: x)
    acme("ns.clip", right_relu, variant="wide", priority=3)
    acme("ns.absent", right_relu)
    phi.register_kernel("ns.clip", backend="composite", dtypes=["float64"])(lambda ctx, x: phi.ops.relu(x))
    assert [row[:2] for row in rows(cli("list", "ns"))[1:3]] == [["ns.clip", "acme/wide"], ["ns.clip", "composite"]]
    assert json.loads(cli("list", "ns.clip", "--json").stdout)[0]["variant"] == "wide"
    assert ["acme/wide", "any", "yes", "-", "priority", "3"] in rows(cli("show", "ns.clip"))
    assert [each["priority"] for each in json.loads(cli("show", "ns.clip", "--json").stdout)["kernels"]] == [3, 0]
    assert "runs on composite" in cli("explain", "ns.clip", "--dtype", "float64", "--place", "gpu").stdout
    report = cli("backends")
    assert re.search(r"variants wide\n.*not installed: ns.absent", section(report, "acme"))
    assert "on any place" in section(report, "composite")


def test_explain_asks_kernels_about_shapes(cli, acme):
    acme("relu", right_relu, variant="wide", supports=lambda x: None if x.shape[-1] >= 64 else "too narrow")
    wide, narrow = (json.loads(cli("explain", "relu", "--shape", each, "--json").stdout) for each in ("9x64", "[9, 8]"))
    assert (wide["kernel"]["variant"], narrow["kernel"]["backend"]) == ("wide", "cpu")
    assert {"backend": "acme", "reason": "variant wide declines: too narrow", "cause": "declined"} in narrow["rejected"]


def test_explain_strict_fails_only_if_nothing_can_serve(cli):
    cli("explain", "mode", "--strict")
    assert (
        json.loads(cli("explain", "mode", "--dtype", "int8", "--strict", "--json", status=1).stdout)["kernel"] is None
    )


CALLS = [
    "graph_send_recv --shape 50x8 --shape 200 --shape dst_index=200:int32 --attr pool_type=max --attr out_size=7",
    "sparse_conv3d --shape 1x9x9x9x4:sparse_coo:100 --shape 3x3x3x4x8 --attr subm=true",
    "sequence_pool --shape 50x8:ragged:6 --attr pooltype=SUM",
    "sparse_matmul --shape 20x30:sparse_csr:50 --shape 30x4",
    "concat --shape 2x3 --shape 5x3",
    "full --attr shape=2,3 --attr value=1 --attr dtype=float32",
]


@pytest.mark.parametrize("call", CALLS)
def test_explain_and_bench_take_the_same_shapes(cli, call):
    op, *flags = call.split()
    assert f"{op} for (gpu:0, " in cli("explain", op, *flags, "--place", "gpu").stdout
    (record,) = json.loads(cli("bench", "--op", op, *flags, "--backend", "reference", "--json").stdout)
    assert (record["op"], record["dtype"], record["seconds"] > 0) == (op, "float32", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("list --missing", "--missing needs a --backend"),
        ("explain relu --shape 3x-1", "--shape must look like 1000x64"),
        ("explain relu --shape 3:half-ish", "'half-ish' is neither a dtype nor a layout"),
        ("explain relu --shape 3 --shape 3", "relu takes one shape for each of (x)"),
        ("explain relu --shape y=3", "relu takes one shape for each of (x)"),
        ("explain relu --shape 3x3:nchw", "layout nchw does not go with these numbers"),
        ("explain relu --shape 3x3:sparse_coo", "needs its axes and its sites"),
        ("explain relu --shape 3x3:sparse_coo:10", "the number of sites is 10"),
        ("explain add --shape 3", "add needs a --shape for y too"),
        ("explain add --shape 3 --shape 4", "y must have the shape"),
        ("explain mode --shape 3 --attr axis", "--attr must look like axis=0"),
        ("explain mode --shape 3 --attr axes=0", "unknown attribute 'axes'; did you mean axis?"),
        ("explain mode --shape 3 --attr x=0", "x is given twice"),
        ("bench --shape 3", "need --op to name one op"),
        ("bench --op relu --shape 100000x100000", "the number of elements of x is 10,000,000,000"),
    ],
)
def test_a_mistake_in_a_shape_is_named(mistake, arguments, message):
    assert message in mistake(*arguments.split())


@pytest.mark.parametrize("name", ["[/b]", "../:smile:{0}", "red\x1b[31m\r"])
def test_a_plugins_names_stay_text(cli, scratch_registry, name, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    phi.register_backend(phi.Backend(name, place="cpu", priority=20))
    variant = name.replace("/", "")
    phi.register_kernel("relu", backend=name, dtypes="float32", variant=variant)(wrong_relu)
    checking = ["check", "--backend", name, "--save", tmp_path / "failures"]
    shown = name.replace("\x1b", "\\x1b").replace("\r", "\\r")
    others = "list relu", "show relu", "explain relu", "backends", "bench --op relu --shape 3"
    for result in (cli(*checking, status=1), *(cli(*each.split()) for each in others)):
        assert shown in result.stdout
        assert "red\x1b[31m" not in result.output
    assert json.loads(cli(*checking, "--json", status=1).stdout)[0]["backend"] == name
    assert [path.parent for path in tmp_path.rglob("*.npz")] == [tmp_path / "failures"]
