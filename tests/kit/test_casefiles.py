import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi
from phikernels import testing
from phikernels.dispatcher.verification import by_label
from phikernels.registry.tables import registry
from phikernels.tensors.comparison import difference
from phikernels.testing.backward import backward_call, with_upstream
from phikernels.testing.casefiles import load_case, save_case
from phikernels.testing.cases import Case, sample_cases

# Written by the first release. They must open for ever, so they are never regenerated.
VERSION_1 = Path(__file__).parent / "version-1"


def answered(case):
    outputs = case.call.answers().results
    case = replace(case, outputs={name: value for name, value in outputs.items() if value is not None})
    if case.op.grad is None:
        return case
    case = with_upstream(case, outputs)
    backward = backward_call(case, outputs)
    return replace(case, gradients=backward.answers().results if backward else {})


def tensors_of(case):
    inputs = {f"input {position}": value for position, value in enumerate(case.inputs)}
    upstream = {f"upstream {name}": value for name, value in case.upstream.items()}
    return by_label(inputs | upstream | case.outputs | case.gradients)


@pytest.mark.parametrize("op", [op for op in registry.ops.values() if op.samples], ids=lambda op: op.name)
def test_every_sample_survives_a_file_in_bfloat16(op, tmp_path):
    for case in map(answered, sample_cases(op, np.dtype("bfloat16"))):
        save_case(case, tmp_path / "case.npz")
        loaded = load_case(tmp_path / "case.npz")
        assert (loaded.call.analysis.attrs, loaded.differentiable) == (case.call.analysis.attrs, case.differentiable)
        saved, found = tensors_of(case), tensors_of(loaded)
        assert found.keys() == saved.keys()
        assert not any(difference(name, found[name], saved[name]) for name in saved)


def test_tensors_named_like_parts_and_unusual_attributes_survive(scratch_registry, tmp_path):
    @phi.define_op("odd")
    def odd(values, indices, bias=None, *, table, scale, dtype):
        return values

    sparse = phi.sparse_coo([[1, 0]], [2.0, 3.0], (4,))
    attrs = {"table": np.arange(3), "scale": np.float32("inf"), "dtype": np.dtype("int8")}
    save_case(Case(registry.ops["odd"], (sparse, phi.tensor([7]), None), attrs), tmp_path / "odd.npz")
    case = load_case(tmp_path / "odd.npz")
    assert case.inputs[0].to_dense().numpy().tolist() == [3, 2, 0, 0]
    assert (case.inputs[1].numpy().tolist(), case.inputs[2]) == ([7], None)
    assert (case.attrs["table"].tolist(), case.attrs["scale"], case.attrs["dtype"]) == ([0, 1, 2], np.inf, "int8")


def test_files_of_version_1_open_and_pass():
    results = {str(check): check.run().status for check in testing.checks("reference", cases=VERSION_1)}
    assert list(results.values()) == ["passed"] * 6, results
    x = load_case(VERSION_1 / "sequence_pool.npz").inputs[0]
    assert (x.dtype, [level.numpy().tolist() for level in x.levels]) == ("bfloat16", [[0, 2, 3], [0, 2, 2, 3]])
    assert load_case(VERSION_1 / "relu.npz").inputs[0].layout is phi.Layout.NHWC


def write_mode_case(path, meta=(), **changes):
    """A case as an outside program writes one, with no version."""
    arrays = {
        "meta": json.dumps({"op": "mode", "attrs": {"axis": -1}, **dict(meta)}),
        "in_x": [7.0, 2.0, 7.0],
        "in_out_grad": 5.0,
        "out_values": 7.0,
        "out_indices": np.int64(2),
        "grad_x": [0.0, 0.0, 5.0],
    }
    np.savez(path, **{name: array for name, array in (arrays | changes).items() if array is not None})


@pytest.mark.parametrize(
    ("changes", "statuses"),
    [
        ({}, ["passed", "passed"]),
        ({"in_x": np.array([7, 2, 7], ">f8")}, ["passed", "passed"]),
        ({"out_values": 2.0}, ["failed", "passed"]),
        ({"grad_x": [5.0, 0.0, 0.0]}, ["passed", "failed"]),
    ],
)
def test_the_files_answers_are_what_counts(changes, statuses, tmp_path):
    write_mode_case(tmp_path / "case.npz", **changes)
    assert [check.run().status for check in testing.checks("reference", cases=tmp_path)] == statuses


@pytest.mark.parametrize(
    ("meta", "changes", "message"),
    [
        ({"version": 3}, {}, "format version 3"),
        ({"op": "mood"}, {}, "did you mean mode"),
        ({"op": ["mode"]}, {}, "must be a string"),
        ({"attrs": {"axes": 0}}, {}, "unknown attribute 'axes'"),
        ({"attrs": {"axis": 5}}, {}, "axis 5 is out of range"),
        ({"attrs": 3}, {}, "attrs in its meta must be an object"),
        ({"dtypes": {"in_x": "text"}}, {}, "numeric dtype"),
        ({}, {"in_x": None}, "x must be a tensor"),
        ({}, {"in_x": ["a"]}, "must be numeric"),
        ({}, {"in_x": np.array([{}])}, "allow_pickle"),
        ({}, {"out_value": 7.0}, "no use for its array out_value"),
        ({}, {"in_out_grad": None}, "no use for its array grad_x"),
    ],
)
def test_a_foreign_file_gets_one_message(meta, changes, message, cli):
    write_mode_case("case.npz", meta, **changes)
    result = cli("check", "--cases", ".")
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert "case.npz is not a usable case file" in result.output
    assert message in result.output


@pytest.mark.parametrize("meta", [None, 3, "{", "[1]", ["{}", "{}"]])
def test_a_file_without_a_proper_meta_is_refused(meta, tmp_path):
    np.savez(tmp_path / "case.npz", **({"x": 1} if meta is None else {"meta": meta}))
    with pytest.raises(phi.InvalidArgumentError, match="not a usable case file"):
        load_case(tmp_path / "case.npz")


def test_a_damaged_file_is_refused_or_reads_as_before(tmp_path):
    original, path = (VERSION_1 / "relu.npz").read_bytes(), tmp_path / "case.npz"
    expected = tensors_of(load_case(VERSION_1 / "relu.npz"))
    flipped = [original[:at] + bytes([original[at] ^ 0xFF]) + original[at + 1 :] for at in range(len(original))]
    refused = 0
    for content in [b"", b"text", original[:-30], *flipped]:
        path.write_bytes(content)
        try:
            found = tensors_of(load_case(path))
        except phi.InvalidArgumentError:
            refused += 1
        else:
            assert not any(difference(name, found[name], expected[name]) for name in found if found[name])
    assert refused > len(original) / 2


def test_a_zip_of_other_things_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "case.npz", "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(phi.InvalidArgumentError, match="no text named meta"):
        load_case(tmp_path / "case.npz")
