import errno
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kit import kinds

import phikernels as phi
from phikernels import testing
from phikernels.dispatcher.verification import by_label
from phikernels.registry.tables import registry
from phikernels.tensors.comparison import difference
from phikernels.testing.backward import backward_call, with_upstream
from phikernels.testing.casefiles import load_case, save_case
from phikernels.testing.cases import Case, sample_cases
from phikernels.testing.writing import file_name

# Written by the release that brought each version. They must open for ever, so they are never regenerated.
VERSION_1 = Path(__file__).parent / "version-1"
VERSION_2 = Path(__file__).parent / "version-2"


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
def test_every_sample_survives_a_file(op, tmp_path):
    dtype = "bfloat16" if phi.kernels(op.name, dtype="bfloat16") else "float32"
    for case in map(answered, sample_cases(op, np.dtype(dtype))):
        save_case(case, tmp_path / "case.npz")
        loaded = load_case(tmp_path / "case.npz")
        assert repr(loaded.call.analysis.attrs) == repr(case.call.analysis.attrs)
        assert loaded.differentiable == case.differentiable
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
        ({"attributes": {"axis": 0}}, {}, "unknown key 'attributes'; did you mean attrs?"),
        ({"dtype": {"in_x": "float16"}}, {}, "unknown key 'dtype'; did you mean dtypes?"),
        ({"Layouts": {}}, {}, "unknown key 'Layouts'; did you mean layouts?"),
        ({"verison": 3}, {}, "unknown key 'verison'; did you mean version?"),
        ({"differentiable": "yes"}, {}, "differentiable in its meta must be True or False"),
        ({"dtypes": {"x": "float16"}}, {}, "dtypes in its meta names 'x'"),
        ({"layouts": {"in_y": "nchw"}}, {}, "layouts in its meta names 'in_y'"),
        ({"version": 2, "lists": {"in_y": 2}}, {}, "lists in its meta names 'in_y'"),
        ({"version": 2, "lists": {"in_x": 10**9}}, {}, "the length of in_x is 1,000,000,000"),
        ({}, {"out_values": [7.0]}, "the expected values is float64[1], but the op infers float64[]"),
        ({}, {"out_indices": np.int32(2)}, "the expected indices is int32[], but the op infers int64[]"),
        ({}, {"in_out_grad": [5.0, 5.0]}, "the gradient of values is float64[2]"),
        ({}, {"in_out_grad": np.float32(5)}, "out_grad"),
        ({}, {"grad_x": [5.0]}, "the expected x_grad is float64[1]"),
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
            assert not any(difference(name, found[name], expected[name]) for name in found if found[name] is not None)
    assert refused > len(original) / 2


def test_a_zip_of_other_things_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "case.npz", "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(phi.InvalidArgumentError, match="no text named meta"):
        load_case(tmp_path / "case.npz")


def test_every_kind_of_case_survives_a_file(every_kind, tmp_path):
    for name, (_, rules, _) in kinds.OPS.items():
        for dtype in kinds.DTYPES.get(name, ["float32"]) if "samples" in rules else ():
            (case,) = map(answered, sample_cases(registry.ops[f"k.{name}"], np.dtype(dtype)))
            save_case(case, tmp_path / "case.npz")
            loaded = load_case(tmp_path / "case.npz")
            saved, found = tensors_of(case), tensors_of(loaded)
            assert (loaded.call.analysis.attrs, found.keys()) == (case.call.analysis.attrs, saved.keys())
            assert not any(difference(label, found[label], saved[label], {None: 0}) for label in saved)


def test_a_case_of_version_1_is_written_as_version_2_with_the_same_arrays(tmp_path):
    for path in VERSION_1.iterdir():
        save_case(load_case(path), tmp_path / "again.npz")
        with np.load(path) as old, np.load(tmp_path / "again.npz") as new:
            assert (json.loads(new["meta"].item())["version"], set(new.files)) == (2, set(old.files))


def test_files_of_version_2_open_and_pass(every_kind):
    results = {str(check): check.run().status for check in testing.checks("reference", cases=VERSION_2)}
    assert list(results.values()) == ["passed"] * 10, results
    cases = {path.stem: load_case(path) for path in VERSION_2.iterdir()}
    assert [x.shape for x in cases["list"].inputs[0]] == [(4, 5)] * 3
    assert list(cases["two-gradients"].upstream) == ["sin", "cos"]
    assert list(cases["in-place"].outputs) == ["param", "velocity"]
    assert cases["no-input"].outputs["out"].dtype == "int4"
    assert cases["complex-attribute"].attrs["value"] == 1j
    assert cases["csr"].inputs[0].cols.numpy().tolist() == [2, 0, 1]
    x, rulebook, *_ = cases["rulebook"].inputs
    assert (rulebook.sites, rulebook.geometry.strides) == (x.indices, (1, 1, 2))


def test_keys_that_resemble_none_of_ours_pass(tmp_path):
    write_mode_case(tmp_path / "case.npz", dict.fromkeys(["note", "date", "author", "np_version", "revision"], "any"))
    assert load_case(tmp_path / "case.npz").attrs == {"axis": -1}


def test_a_key_that_is_given_twice_is_refused(tmp_path):
    np.savez(tmp_path / "case.npz", meta='{"op": "mode", "attrs": {"axis": 0}, "attrs": {}}', in_x=[1.0])
    with pytest.raises(phi.InvalidArgumentError, match='the key "attrs" twice'):
        load_case(tmp_path / "case.npz")


@pytest.mark.parametrize("command", ["check", "bench", "tune -o kernels.json"])
def test_an_index_out_of_range_is_the_files_fault(command, cli):
    arrays = {"in_x": np.ones((2, 1)), "in_src_index": [0, 5], "in_dst_index": [0, 1]}
    np.savez("far.npz", meta='{"op": "graph_send_recv"}', **arrays)
    result = cli(*command.split(), "--cases", "far.npz")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "far.npz is not a usable case file: src_index[1] is 5" in result.stderr


def test_the_files_that_macos_adds_are_not_cases(tmp_path):
    write_mode_case(tmp_path / "case.npz")
    (tmp_path / "._case.npz").write_bytes(b"attributes")
    assert len(testing.checks("reference", cases=tmp_path)) == 2


def test_a_full_disk_leaves_no_file_and_the_next_try_works(acme, cli, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    acme("relu")(lambda ctx, x: np.abs(x.data))
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez_compressed", fill_the_disk)
        assert "could not be saved: [Errno 28] No space left" in cli("check", "--backend", "acme").output
    assert list(Path("phikernels-failures").iterdir()) == []
    assert "saved as" in cli("check", "--backend", "acme").output
    assert cli("check", "--backend", "acme", "--cases", "phikernels-failures").exit_code == 1


def test_different_names_give_different_file_names():
    names = [file_name(text) for text in ("a/b", "a%2Fb", "a\\b", "\udc80", "x" * 300, "x" * 301)]
    assert len(set(names)) == len(names)
    assert all(len(name) < 250 and name.isascii() and not set(name) & set("/\\") for name in names)
