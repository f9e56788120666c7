"""The calls that `phikernels check` tries. A gradient op gets its calls from those of its forward op."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from phikernels.testing import Nondifferentiable

Samples = Iterator[tuple[Sequence[Any], Any]]


def _normal(dtype: Any) -> Callable[..., Any]:
    rng = np.random.default_rng(0)
    return lambda *shape: np.asarray(rng.standard_normal(shape), dtype)


def stack(dtype: Any) -> Samples:
    draw = _normal(dtype)
    for count, shape, axis in ((1, (3,), 0), (3, (2, 5), 1), (4, (2, 3), -1), (2, (), 0), (2, (0, 3), 1)):
        yield ([draw(*shape) for _ in range(count)],), {"axis": axis}


def unbind(dtype: Any) -> Samples:
    draw = _normal(dtype)
    for shape, axis in (((3,), 0), ((2, 5), 1), ((2, 3, 4), -2), ((1, 7), 0), ((2, 0), 0)):
        yield (draw(*shape),), {"axis": axis}


def meshgrid(dtype: Any) -> Samples:
    draw = _normal(dtype)
    for lengths in ((3,), (2, 5), (4, 1, 3)):
        yield ([draw(length) for length in lengths],), {}


def scale_(dtype: Any) -> Samples:
    draw = _normal(dtype)
    yield (draw(3, 17),), {"scale": 2.5, "bias": -1}
    yield (draw(5),), {"scale": -3, "bias": 0.5, "bias_after_scale": False}
    yield (draw(),), {"bias": 1}
    yield (draw(0, 2),), {}


def sgd_(dtype: Any) -> Samples:
    draw, rate = _normal(dtype), np.array([0.1], dtype)
    yield (draw(3, 17), rate, draw(3, 17), None), {}
    yield (draw(4), rate, draw(4), draw(4)), {}
    param = draw(2, 3)
    yield (param, rate, draw(2, 3), param.astype(np.float64)), {"multi_precision": True}


def check_finite_and_unscale_(dtype: Any) -> Samples:
    draw, scale = _normal(dtype), np.array([1024], dtype)
    yield ([draw(3, 4), draw(5)], scale), {}
    for spoiler in (np.nan, -np.inf):
        yield ([draw(3), np.array([1, spoiler], dtype), draw(2)], scale), {}


def eye(dtype: Any) -> Samples:
    for rows, columns in ((3, -1), (2, 5), (4, 1), (0, 3)):
        yield (), {"num_rows": rows, "num_columns": columns, "dtype": dtype}


def uniform(dtype: Any) -> Samples:
    for shape, seed in (((50, 40), 0), ((2000,), 7), ((), 0), ((0, 2), 1)):
        yield (), {"shape": shape, "dtype": dtype, "min": -2, "max": 3.0, "seed": seed}


def topk(dtype: Any) -> Samples:
    draw = _normal(dtype)
    yield (draw(9),), {}
    yield (draw(3, 40),), {"k": 5}
    yield (draw(6, 2, 3),), {"k": 6, "axis": 0, "largest": False}
    for largest in (True, False):
        yield Nondifferentiable((np.array([1, np.nan, 3, 1, 3, -np.inf], dtype),), {"k": 4, "largest": largest})


def layer_norm(dtype: Any) -> Samples:
    draw = _normal(dtype)
    yield (draw(4, 17), draw(17), draw(17)), {}
    yield (draw(2, 3, 5), draw(15), None), {"epsilon": 1e-3}
    yield (draw(2, 3, 5), None, draw(5)), {"begin_norm_axis": 2}
    yield (draw(3, 8), None, None), {}


def transpose(dtype: Any) -> Samples:
    draw = _normal(dtype)
    for shape, perm in (((4,), [0]), ((2, 5), [1, 0]), ((2, 3, 4), [1, -1, 0]), ((0, 3), [1, 0])):
        yield (draw(*shape),), {"perm": perm}


def cast(dtype: Any) -> Samples:
    x = 10 * _normal(dtype)(3, 5)
    for target in ("float16", "bfloat16", "float32", "float64", "int32", "bool", "complex64"):
        yield (x,), {"dtype": target}
