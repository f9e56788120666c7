"""Has a hook whose signature is not the hook's."""

import phikernels as phi


@phi.hookimpl
def phikernels_backends(verbose):
    return [phi.Backend("mishooked", place="cpu", priority=50)]
