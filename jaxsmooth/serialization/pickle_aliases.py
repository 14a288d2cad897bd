"""The module paths that pickles of format 1 refer to, for classes that have since moved."""

import sys
from types import ModuleType


def register_pickle_aliases(classes_by_module: dict[str, tuple[type, ...]]) -> None:
    """Make each old module importable, containing only the listed classes."""
    for name, classes in classes_by_module.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({cls.__name__: cls for cls in classes})
