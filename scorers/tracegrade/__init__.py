"""Grade LLM applications, live in the collector and offline in `evaluate()`.

Every public name is importable from here. Each is loaded on first use, so an app that only traces
does not pay for judges.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Cheapest first. Each lists its public names in `__all__`.
_MODULES = (
    "errors",
    "assessments",
    "traces",
    "scoring",
    "tracing",
    "judges",
    "builtin",
    "registry",
    "saving",
    "evaluation",
)
# Not public, but release 0.1.0 exported them, so a scorer in its registry may use them.
_UNLISTED = ("is_genai_log", "traces_from_groups", "is_judge_call", "parse_rate_limits", "set_rate_share")

if TYPE_CHECKING:
    from tracegrade.assessments import *
    from tracegrade.builtin import *
    from tracegrade.errors import *
    from tracegrade.evaluation import *
    from tracegrade.judges import *
    from tracegrade.registry import *
    from tracegrade.saving import *
    from tracegrade.scoring import *
    from tracegrade.traces import *
    from tracegrade.tracing import *
else:

    def __getattr__(name):
        if name == "__all__":
            return __dir__()
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name in _MODULES or name == "keys":  # or `from tracegrade import keys` would search them all
            return import_module(f"{__name__}.{name}")
        if not name.startswith("_"):
            for module in (import_module(f"{__name__}.{part}") for part in _MODULES):
                if name in module.__all__ or (name in _UNLISTED and hasattr(module, name)):
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [name for part in _MODULES for name in import_module(f"{__name__}.{part}").__all__]
