"""Makes the adapters importable under the other libraries' own names."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_OWN_NAMES = (
    "corex_moe_topk_softmax",
    "cutedsl.bridge",
    "cutedsl.custom_ops",
    "cutedsl.kernel.moe.torch_scaled_grouped_mm",
    "cutedsl.runner",
    "dsv4.layers.grouped_linear",
    "dsv4.ops.rope",
    "grouped_moe_gemv",
    "ix_attn_bridge",
    "ix_full_bridge",
    "ix_moe_bridge",
    "ixformer.functions",
)
# Each served module, and the module of this package that it is.
MODULES = {name: name for name in _OWN_NAMES} | {
    "vllm.corex_moe_topk_softmax": "corex_moe_topk_softmax",
    "vllm.nvfp4_cutedsl": "cutedsl.runner",
}
_PACKAGES = {name.rsplit(".", depth)[0] for name in MODULES for depth in range(1, name.count(".") + 1)}


def install() -> None:
    """Serve the other libraries' module names in this process, wherever no real module has them.

    Nothing is written to disk or imported. A package that is installed stays itself, and gains the modules it lacks.
    """
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())  # last, so that it is asked only about what nothing else can find


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MODULES and name not in _PACKAGES:
            return None
        # A package has no folder, or Python would load the adapters in it a second time.
        return ModuleSpec(name, self, origin="nibblemoe.compat", is_package=name in _PACKAGES)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MODULES:
            sys.modules[module.__name__] = import_module(f"nibblemoe.compat.{MODULES[module.__name__]}")
        else:
            vars(module)["__getattr__"] = partial(_child, module.__name__)


def _child(package: str, name: str) -> ModuleType:
    """So that `import ixformer` is enough for `ixformer.functions`."""
    if (child := f"{package}.{name}") in MODULES or child in _PACKAGES:
        return import_module(child)
    raise AttributeError(f"{package} is a stand-in from nibblemoe.compat, and has no attribute {name!r}")
