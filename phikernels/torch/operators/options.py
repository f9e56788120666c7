"""Numbers each set of options that a compiled forward pass runs under, so that its graph can pass them on.

The number also tells the thread of the forward pass, whose traces record the backward pass.
"""

import itertools

import torch

from phikernels.dispatcher.settings import Settings
from phikernels.errors import InvalidArgumentError

MAX_NUMBERED = 1024

_numbers: dict[tuple[Settings, int], int] = {}
_serial = itertools.count()


def as_tensor(options: Settings, thread: int) -> torch.Tensor:
    number = _numbers.get((options, thread))
    if number is None:
        number = _numbers.setdefault((options, thread), next(_serial))
        for oldest in list(_numbers)[:-MAX_NUMBERED]:
            _numbers.pop(oldest, None)
    return torch.tensor(number, device="cpu")


def from_tensor(tensor: torch.Tensor) -> tuple[Settings, int]:
    wanted = int(tensor)
    for options, number in _numbers.copy().items():
        if number == wanted:
            return options
    raise InvalidArgumentError(
        f"the options of this backward pass are gone: over {MAX_NUMBERED} other sets were used since its forward pass"
    )
