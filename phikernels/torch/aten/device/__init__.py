"""`use_device`: a plugin's place as a device of torch."""

import contextlib
import os
import re
import threading

import numpy as np
import torch

from phikernels.errors import BackendUnavailableError, InvalidArgumentError
from phikernels.registry.places import as_place, kind_of
from phikernels.torch import internals
from phikernels.torch.aten.device import blocks, manners, serving
from phikernels.torch.memory import devices

# torch knows these types of device, but has no code for them, and lets the extra device take their names.
UNUSED_NAMES = ("opencl", "opengl")
# torch unregisters the device's kernels if their server is collected.
_servers: list[object] = []
_lock = threading.Lock()


def use_device(place: str) -> torch.device:
    """Make a plugin's place torch's extra device, for the rest of the process, and return that device.

    After `use_device("chip")`, `model.to("chip")` works, and each of torch's operators runs by a kernel of the place's
    backends, else by torch's decomposition if they have its parts, else on the host under the option `fallback`.
    torch has room for one such device, with the index 0. After `use_device("chip:1")`, that is the place `chip:1`.

    It also turns off three things that cannot work with such a device: autograd's threads for this thread's backward
    passes, the fast path of `torch.backends.mha`, and the Hub kernels of transformers, unless USE_HUB_KERNELS is set.
    """
    found = as_place(place)
    kind = kind_of(found)
    with _lock:
        _check_torch()
        name = next(filter(_is_free, (kind.name, *kind.aliases)), None)
        if name is None:
            raise InvalidArgumentError(
                f"use_device: {kind.name} cannot name a new device, since torch takes only letters and underscores, "
                "and no name of its own. A plugin can give its PlaceKind such a name in `aliases`"
            )
        # A place that cannot run here says so now, while torch is unchanged.
        kind.empty((0,), np.dtype(np.float32), found.device)
        memory = blocks.DeviceMemory(torch.device("privateuseone", 0), found)
        internals.add_device(name, manners.DeviceModule(memory))
        devices.EXTRA[memory.device] = memory
        server = serving.Server(memory)
        _servers.append(server)
        server.register()
        manners.adopt(memory, server.library, server.others)
    # transformers loads kernels from its hub by default, and their loader raises on a device that is not on its list.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # Autograd counts its threads at the first backward pass, which may have come before this device.
    torch.autograd.set_multithreading_enabled(False)
    return memory.device


def _check_torch() -> None:
    if taken := internals.extra_device_name():
        raise InvalidArgumentError(
            f"use_device: torch has room for one extra device in a process, and that is already {taken}"
        )
    if not internals.can_add_device():
        raise BackendUnavailableError(f"use_device: torch {torch.__version__} is too old for it; install torch 2.13")


def _is_free(name: str) -> bool:
    with contextlib.suppress(RuntimeError):
        return torch.device(name).type in UNUSED_NAMES
    return bool(re.fullmatch(r"[a-z_]+", name)) and not hasattr(torch, name)
