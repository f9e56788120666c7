"""Loads convolution weights that were saved with their axes in another order, as spconv 1 and 2.1 saved them."""

import threading
import weakref
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError

# spconv's names for the order of a weight's axes: K is the output channels, RS the kernel and C the input channels.
LAYOUTS = ("KRSC", "RSCK", "RSKC")
_OUTPUT_AXES = {"KRSC": 0, "RSCK": -1, "RSKC": -2}


def weight_shape(layer: Any, layout: str) -> tuple[int, ...]:
    outputs, inputs = layer.out_channels, layer.in_channels // layer.groups
    if layout == "KRSC":
        return (outputs, *layer.kernel_size, inputs)
    return (*layer.kernel_size, inputs, outputs) if layout == "RSCK" else (*layer.kernel_size, outputs, inputs)


def converted(layer: Any, key: str, saved: torch.Tensor, layout: str) -> torch.Tensor:
    """Return a weight that was saved in `layout`, in the layer's own."""
    own, shape = layer._dialect.layout, weight_shape(layer, layout)
    if saved.shape != shape:
        raise InvalidArgumentError(f"{key} has shape {tuple(saved.shape)}, but in {layout} it would be {shape}")
    if layer.conv1x1:
        # Every version of spconv reads this weight's memory in the same way.
        return saved.reshape(weight_shape(layer, own))
    return saved.movedim(_OUTPUT_AXES[layout], _OUTPUT_AXES[own]).contiguous()


class _Loading(threading.local):
    """What the weights of one checkpoint have shown of its layout.

    torch shows a layer only its own entries. All the layers get the same list of errors, by which a load is known.
    """

    errors: list[str] | None = None
    # The layouts of the weights that fit only one. A checkpoint of spconv 2.1 can have two.
    seen: set[str]
    # The weights that fit several, none of which has been seen. This outlives the load, so it holds a layer weakly,
    # and a saved weight only if the layer could not take it as it is.
    waiting: list[tuple[weakref.ref[Any], str, torch.Tensor | None, list[str]]]
    # The weights that were converted by another's layout: the layouts that they fit, and the error if a second comes.
    inferred: list[tuple[list[str], str]]


_loading = _Loading()


def adapt_weight(layer: Any, state_dict: dict[str, Any], key: str, errors: list[str]) -> None:
    """Convert the layer's weight in a state dict that is being loaded, by the layout of the whole checkpoint.

    A weight whose shape leaves a doubt waits for one that does not. If none comes, it is in the layer's own layout if
    that fits, and otherwise an error.
    """
    if _loading.errors is not errors:
        _loading.errors, _loading.seen, _loading.waiting, _loading.inferred = errors, set(), [], []
    saved, own = state_dict.get(key), layer._dialect.layout
    fits = [layout for layout in LAYOUTS if getattr(saved, "shape", None) == weight_shape(layer, layout)]
    if saved is None or not fits:
        return
    if len(fits) == 1:
        _settle(fits[0], errors)
    seen = [layout for layout in fits if layout in _loading.seen]
    is_same_in_all = layer.conv1x1 or layer.out_channels == 1
    if own in seen or (own in fits and is_same_in_all):
        return
    if len(seen) == 1 or is_same_in_all:
        state_dict[key] = converted(layer, key, saved, (seen or fits)[0])
        _loading.inferred += [] if is_same_in_all else [(fits, _doubt(key, saved, fits))]
        return
    _loading.waiting.append((weakref.ref(layer), key, None if own in fits else saved, fits))
    # With `assign=True` this becomes the weight, which `_settle` may write.
    if own in fits:
        state_dict[key] = saved.clone()
    else:
        errors.append(_doubt(key, saved, fits))
        state_dict[key] = saved.new_zeros(layer.weight.shape) if layer.weight.is_meta else layer.weight


def _settle(layout: str, errors: list[str]) -> None:
    if layout not in _loading.seen:
        errors += [doubt for fits, doubt in _loading.inferred if layout in fits and doubt not in errors]
    _loading.seen.add(layout)
    waiting, _loading.waiting = _loading.waiting, [each for each in _loading.waiting if layout not in each[3]]
    # Layers may share a weight, so all are read before any is written.
    due = [
        (layer, key, layer.weight.detach().clone() if kept is None else kept, fits)
        for reference, key, kept, fits in waiting
        if (layer := reference()) is not None and layout in fits and layout != layer._dialect.layout
    ]
    for layer, key, saved, fits in due:
        errors[:] = [each for each in errors if each != _doubt(key, saved, fits)]
        _loading.inferred.append((fits, _doubt(key, saved, fits)))
        with torch.no_grad():
            layer.weight.copy_(converted(layer, key, saved, layout))


def _doubt(key: str, saved: torch.Tensor, fits: list[str]) -> str:
    return (
        f"{key} has shape {tuple(saved.shape)}, which fits the layouts {' and '.join(fits)}, and no other weight tells "
        "which it is. spconv 1 saved RSCK, and spconv 2.1 RSKC. Load the result of "
        "phikernels.torch.nn.convert_checkpoint(model, state_dict, layout), or under phikernels.compat set "
        "SPCONV_SAVED_WEIGHT_LAYOUT."
    )
