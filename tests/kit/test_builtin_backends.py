import pytest

from phikernels import testing


@pytest.mark.parametrize("check", [*testing.checks("reference"), *testing.checks("cpu")], ids=str)
def test_kernel_conforms_and_declines_nothing(check, tmp_path):
    result = check.run(tmp_path)
    assert (result.status, result.declined) == ("passed", 0), result.reason


def test_every_golden_case_passes(backend, golden_dir, cli):
    result = cli("check", "--backend", backend, "--cases", golden_dir)
    count = len(list(golden_dir.glob("*.npz")))
    assert result.exit_code == 0, result.output
    assert f"{backend}: {count} case files, {count} passed" in result.output
