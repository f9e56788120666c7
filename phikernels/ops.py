"""Every op as a function with its own signature and docstring: `phikernels.ops.mode(x, axis=-1)`.

An op in a namespace is reached as `phikernels.ops.acme.stack`.
"""

from phikernels.registry.namespaces import Namespace as _Namespace

_top = _Namespace("", lambda op: op.function)
__getattr__, __dir__ = _top.__getattr__, _top.__dir__
