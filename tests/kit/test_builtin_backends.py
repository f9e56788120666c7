"""The one run of the kit on the built-in host backends. tests/cuda runs it on `cuda`."""

import pytest

import phikernels as phi
from phikernels import testing
from phikernels.registry.tables import registry

COMPOSITES = {kernel.key.op for kernel in phi.kernels(backend="composite") if registry.ops[kernel.key.op].is_built_in}
CHECKS = [*testing.checks("reference"), *testing.checks("cpu")]
CHECKS += [check for op in sorted(COMPOSITES) for check in testing.checks("composite", op)]


# A small share of the variations, in one dtype. `phikernels check --backend cpu` runs them all.
EFFORTS = {("cpu", "float32"): 0.005}


@pytest.mark.usefixtures("full_effort")
@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_kernel_conforms_and_declines_nothing(check, tmp_path):
    result = check.run(tmp_path, effort=EFFORTS.get((check.key.backend, check.key.dtype.name), 0))
    assert (result.status, result.declined) == ("passed", 0), result.reason


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_every_golden_case_passes(name, golden_dir, cli):
    result = cli("check", "--backend", name, "--cases", golden_dir)
    count = len(list(golden_dir.glob("*.npz")))
    assert result.exit_code == 0, result.output
    assert f"{name}: {count} case files, {count} passed" in result.output
