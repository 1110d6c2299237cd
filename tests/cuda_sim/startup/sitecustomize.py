"""Imports `fakegpu` right after torch, in every Python process that `run` leads to."""

import os
import sys
from importlib.machinery import PathFinder


class AfterTorch:
    """Importing torch here instead would cost seconds in processes that never need it."""

    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_both(module):
            import_torch(module)
            if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
                import fakegpu  # noqa: F401

        spec.loader.exec_module = import_both
        return spec


if os.environ.get("FAKE_GPU"):
    sys.meta_path.insert(0, AfterTorch())
