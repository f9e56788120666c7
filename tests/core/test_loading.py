"""The order of plugin loading, and what is left when it is cut short."""

import importlib
import sys
import warnings

import pytest
from core.mocks import X, add_backend, register, scale_kernel, server

import phikernels as phi
from phikernels.registry import discovery

DECLARES = """
@phi.hookimpl
def phikernels_backends():
    return [phi.Backend("{name}", place="cpu", priority=30)]
"""
LOADS = """
@phi.hookimpl
def phikernels_load_kernels(backend):
    if backend == "{backend}":
        import {name}_kernels
"""
REGISTERS = """
@phi.register_kernel("scale", backend="{backend}", dtypes=["{dtype}"], override={override})
def kernel(ctx, x):
    return x.data * {factor}
"""
INTERRUPTS_ONCE = """
if not hasattr(phi.ops.scale, "was_interrupted"):
    phi.ops.scale.was_interrupted = True
    raise KeyboardInterrupt
"""


def registers(backend, factor=1, dtype="float32", override=False):
    return REGISTERS.format(backend=backend, factor=factor, dtype=dtype, override=override)


@pytest.fixture
def plugin(add_plugin):
    """A plugin whose `kernels` module is imported for `backend`, which it declares if that is its own name."""

    def add(name, kernels, backend=None, top=""):
        hooks = ("" if backend else DECLARES) + LOADS
        add_plugin(name, top + hooks.format(name=name, backend=backend or name))
        add_plugin(f"{name}_kernels", kernels, is_entry_point=False)

    return add


def test_kernels_load_only_when_their_backend_is_a_candidate(plugin):
    plugin("lazy", registers("lazy"))
    with phi.options(backends=["reference"]):
        server("mode")
    assert "lazy_kernels" not in sys.modules
    assert server() == "lazy"


@pytest.mark.parametrize("first", ["early", "early_kernels"])
def test_a_program_may_import_a_plugins_modules_itself(plugin, first):
    plugin("early", registers("early"))
    importlib.import_module(first)
    assert server() == "early"


def test_a_call_made_while_a_plugin_is_imported_does_not_hide_it_afterwards(plugin):
    register(scale_kernel)
    plugin("eager", registers("eager"), top="from core.mocks import server\nfirst = server()\n")
    assert importlib.import_module("eager").first == "acme"
    assert server() == "eager"


def test_a_script_meets_a_backends_kernels_even_before_its_first_call(plugin):
    plugin("owner", registers("owner"))
    with pytest.raises(phi.DuplicateKernelError, match=r"owner_kernels\.kernel"):
        register(scale_kernel, "owner")


def test_a_backends_own_kernels_load_before_another_plugins_override(plugin):
    plugin("guest", registers("owner", 3, override=True), backend="owner")
    plugin("owner", registers("owner", 2))
    assert phi.ops.scale(X).numpy().tolist() == [3, 6]


def test_in_a_collision_the_guest_fails_and_not_the_backends_owner(plugin):
    plugin("guest", registers("owner", 3), backend="owner")
    plugin("owner", registers("owner", 2))
    with pytest.warns(phi.PluginWarning, match="guest failed to load: DuplicateKernelError"):
        assert phi.ops.scale(X).numpy().tolist() == [2, 4]


def test_a_plugin_that_fails_late_loses_the_kernels_that_it_added_early(add_plugin):
    register(scale_kernel)
    add_plugin("late_kernels", registers("acme", 3, override=True), is_entry_point=False)
    add_plugin("late", LOADS.format(name="late", backend="acme") + "    elif backend == 'reference':\n        1 / 0\n")
    with pytest.warns(phi.PluginWarning, match="ZeroDivisionError"):
        assert phi.ops.scale(X).numpy().tolist() == [1, 2]


def test_a_failed_plugin_leaves_nothing_and_keeps_its_cause(plugin):
    register(scale_kernel)
    plugin("half", registers("half") + "phi.define_op('extra')(lambda x: x)\nraise OSError('no library')")
    with pytest.warns(phi.PluginWarning):
        assert server() == "acme"
    assert phi.kernels(backend="half") == [] and not hasattr(phi.ops, "extra")
    with phi.options(backends=["half"]), pytest.raises(phi.BackendUnavailableError, match="OSError: no library"):
        server()


def test_one_plugins_warning_made_an_error_does_not_fail_another(plugin):
    plugin("sound", "", top=registers("acme"))
    plugin("broken", "", top="raise OSError('no library')\n")
    with warnings.catch_warnings(action="error"), pytest.raises(phi.PluginWarning, match="broken failed"):
        server()
    assert server() == "acme"
    assert [each.name for each in discovery.plugins()[-2:] if each.failure] == ["broken"]


@pytest.mark.parametrize("stage", ["import", "kernels"])
def test_ctrl_c_during_loading_is_no_failure_and_the_next_call_finishes_the_job(plugin, stage):
    top, between = (INTERRUPTS_ONCE, "") if stage == "import" else ("", INTERRUPTS_ONCE)
    plugin("slow", registers("slow", dtype="float64") + between + registers("slow"), top=top)
    with pytest.raises(KeyboardInterrupt):
        server()
    assert server() == server(x=X.astype("float64")) == "slow"


@pytest.mark.parametrize(("presses", "completes"), [(1, True), (2, False)])
@pytest.mark.parametrize("importer", ["plugin", "kernels", "probe"])
def test_ctrl_c_waits_for_an_import_unless_it_is_pressed_twice(
    plugin, add_plugin, ctrl_c_raises, importer, presses, completes
):
    add_plugin("library", "import signal\n" + "signal.raise_signal(signal.SIGINT)\n" * presses, is_entry_point=False)
    if importer == "probe":
        add_backend("slow", probe=lambda: importlib.import_module("library") and None)
    else:
        top, inner = ("import library\n", "") if importer == "plugin" else ("", "import library\n")
        plugin("slow", inner + registers("slow"), top=top)
    with pytest.raises(KeyboardInterrupt):
        server()
    assert ("library" in sys.modules) == completes
    if completes:
        assert server() == "slow"


def test_a_namespace_is_found_without_building_an_error(scale, add_plugin, monkeypatch):
    add_plugin("late", "phi.define_op('late.same')(lambda x: x)")
    monkeypatch.setattr(discovery, "suggest", pytest.fail)
    assert phi.ops.late.same.__name__ == "same" and phi.ops.phi.relu is phi.ops.relu


@pytest.mark.parametrize("suffix", ["", "_grad"])
def test_another_librarys_name_for_an_op_leads_to_it(scale, suffix):
    phi.define_op("acme.same", grad="acme.same_grad", known_as=("identity", "copy"))(lambda x: x)
    with pytest.raises(phi.UnknownOpError, match=f"'copy{suffix}'; here it is named acme.same{suffix}$"):
        phi.dispatch(f"copy{suffix}", X)
