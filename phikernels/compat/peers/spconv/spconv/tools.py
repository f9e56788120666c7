"""spconv's timer, as in its CPU build, where it is always off. `phikernels.trace` shows the calls instead."""

from contextlib import nullcontext

from phikernels.compat.absent import missing_names


class CUDAKernelTimer:
    def __init__(self, enable: bool = True) -> None:
        self.enable, self._timer = False, None

    def namespace(self, name: str) -> nullcontext[None]:
        return nullcontext()

    def record(self, name: str, stream: int = 0) -> nullcontext[None]:
        return nullcontext()

    def get_all_pair_time(self) -> dict[str, float]:
        return {}

    @staticmethod
    def collect_by_name(name: str, res: dict[str, float]) -> dict[str, float]:
        return {key: time for key, time in res.items() if name in key.split(".")}


__getattr__ = missing_names(__name__)
