import pytest

from tests.pool import DEVICE
from tsharded_kernels.multi_tensor import MultiTensorKernel


@pytest.fixture(params=["gpu tiling", "interpreter tiling"] if DEVICE == "cpu" else ["gpu tiling"])
def tiling(request, monkeypatch):
    """The interpreter has large blocks of its own, so it is also made to use the GPU's."""
    if request.param == "gpu tiling":
        monkeypatch.setattr(MultiTensorKernel, "tiling_on", lambda kernel, device: kernel.tiling)
