"""Experiments. An experiment is an OpenTelemetry service name, under which runs are grouped."""

import os
from typing import NamedTuple

from tracegrade.errors import ConfigError

_DEFAULT_SERVICE = "tracegrade-evaluate"
_current: str | None = None


class Experiment(NamedTuple):
    """What `set_experiment` gives. Its id is its name."""

    name: str
    experiment_id: str


def set_experiment(experiment_name: str | None = None, experiment_id: str | None = None) -> Experiment:
    """Group this process's runs from now on under a name, which also is the service of the traces that they make."""
    global _current
    name = experiment_name or experiment_id
    if not isinstance(name, str) or not name.strip():
        raise ConfigError("set_experiment takes a name, such as the service name of the application.")
    _current = name
    return Experiment(name, name)


def current_experiment() -> str | None:
    return _current or os.environ.get("OTEL_SERVICE_NAME") or None


def service_name() -> str:
    return current_experiment() or _DEFAULT_SERVICE
