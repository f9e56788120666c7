"""Which calls a tuned choice serves, which kernels `tune` may choose, and what it does to an existing file."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi

# Each was written by the release that brought its version. They must open for ever, so they are never regenerated.
TUNED_1, TUNED_2 = (Path(__file__).parent / f"tuned-{version}.json" for version in (1, 2))


@pytest.fixture
def tune(cli, monkeypatch):
    """Tunes one call of relu, of the given shape, into k.json."""
    monkeypatch.setattr("phikernels.cli.tune.SECONDS_EACH", 0.01)

    def run(shape, backend="reference"):
        np.savez("case.npz", meta=json.dumps({"op": "relu"}), in_x=np.ones(shape, "float32"))
        return cli("tune", "--cases", "case.npz", "-o", "k.json", "--backend", backend)

    return run


def is_tuned(path, *shape):
    with phi.options(tuned=path):
        return bool(phi.explain("relu", np.ones(shape, "float32")).chosen_by)


def choices():
    return [
        (each["op"], each["backend"], each["variant"]) for each in json.loads(Path("k.json").read_text())["choices"]
    ]


@pytest.mark.parametrize(
    ("tuned", "served", "others"),
    [
        ((1, 100, 64), [(1, 101, 64), (2, 150, 64), (1, 30, 64)], [(1, 100, 65), (3, 300, 64), (1, 9, 64), (100, 64)]),
        ((2, 16, 100), [(2, 16, 101), (2, 16, 128)], [(2, 16, 1000)]),
    ],
)
def test_any_axis_may_be_a_size(tuned, served, others, tune):
    tune(tuned)
    assert [shape for shape in [*served, *others] if is_tuned("k.json", *shape)] == served


def test_in_a_file_of_version_1_only_the_first_axis_is_a_size(tmp_path):
    (tmp_path / "k.json").write_text(
        TUNED_1.read_text()
        .replace("*, 64", "*, 100, 64")
        .replace('"acme", "variant": "wide"', '"reference", "variant": null')
    )
    assert [is_tuned(tmp_path / "k.json", 900, tokens, 64) for tokens in (100, 101)] == [True, False]


def test_the_stored_file_of_version_2_still_decides():
    assert [is_tuned(TUNED_2, 1, 101, width) for width in (64, 65)] == [True, False]


def test_a_choice_from_before_an_attribute_holds_for_its_default_or_if_it_is_implied(acme, tmp_path):
    phi.define_op("acme.pick", implied={"rule": "old"})(lambda x, *, rule="new", mode="plain": x)
    acme("acme.pick")(lambda ctx, x, *, rule, mode: x.data.copy())
    (tmp_path / "k.json").write_text(TUNED_1.read_text().replace("relu", "acme.pick").replace('"wide"', "null"))
    with phi.options(tuned=tmp_path / "k.json"):
        calls = [{}, {"rule": "old"}, {"mode": "other"}]
        decisions = [phi.explain("acme.pick", np.ones((900, 64), "f"), **attrs) for attrs in calls]
    assert [bool(each.chosen_by) for each in decisions] == [True, True, False]


def test_a_choice_holds_when_the_call_leaves_out_an_input_that_is_not_read(cli):
    x, ends, counts = np.ones((9, 2), "f"), np.arange(9), np.ones(9, "int32")
    arrays = {"in_out_grad": x, "in_x": x, "in_out": x, "in_src_index": ends, "in_dst_index": ends}
    meta = json.dumps({"op": "graph_send_recv_grad", "attrs": {"pool_type": "SUM"}})
    np.savez("case.npz", meta=meta, in_dst_count=counts, **arrays)
    cli("tune", "--cases", "case.npz", "-o", "k.json", "--backend", "reference")
    with phi.options(tuned="k.json"):
        assert phi.explain("graph_send_recv_grad", x, x, None, ends, ends, None, pool_type="SUM").chosen_by


def test_tuning_into_a_file_replaces_only_the_choices_for_the_same_calls(tune):
    shutil.copy(TUNED_1, "k.json")
    assert "2 stayed and 0 went" in tune((10, 64)).output
    assert "2 stayed and 1 went" in tune((900, 64)).output
    assert choices() == [("sparse_maxpool", "reference", None), *[("relu", "reference", None)] * 2]


@pytest.mark.parametrize(("old", "new"), [('"version": 1', '"version": 9'), ("]}", "")])
def test_a_tuned_file_that_cannot_be_read_is_not_overwritten(old, new, tune):
    text = TUNED_1.read_text().replace(old, new)
    Path("k.json").write_text(text)
    assert (tune((10, 64)).exit_code, Path("k.json").read_text()) == (2, text)


@pytest.mark.usefixtures("full_effort")
def test_a_kernel_that_fails_only_on_a_variation_is_not_chosen_and_loses_its_earlier_choice(tune, acme):
    acme("relu")(lambda ctx, x: time.sleep(0.002 * (x.shape == (10, 8))) or np.maximum(x.data, 0))
    acme("relu", variant="wide")(lambda ctx, x: np.maximum(x.data, 0) + np.float32(x.shape[-1:] == (64,)))
    shutil.copy(TUNED_1, "k.json")
    assert "with 64 columns of x" in tune((10, 8), "acme").output
    assert choices() == [("sparse_maxpool", "reference", None), ("relu", "acme", None)]
