"""Python imports this as it starts, in every process under `nibblemoe run`, which puts this folder on PYTHONPATH.

It calls `register` once transformers has been imported, so a process that never imports it pays nothing.
"""

import importlib.util
import os
import sys


class _Watcher:
    """An import finder that finds nothing of its own."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "transformers":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def _register() -> None:
    """Not an ImportError, which tools take to mean that transformers is absent."""
    if importlib.util.find_spec("nibblemoe") is None:
        raise RuntimeError(f"`nibblemoe run` needs nibblemoe in the environment of {sys.executable}")
    from nibblemoe.integrations import register

    register()


def _run_shadowed() -> None:
    """The environment's own sitecustomize, if it has one."""
    here, this = os.path.dirname(__file__), sys.modules.pop("sitecustomize")
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())  # type: ignore[arg-type]
    _run_shadowed()
