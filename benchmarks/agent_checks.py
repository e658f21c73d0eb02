"""How often the checks that need no model fire on public runs of agents, failed and successful.

    python benchmarks/agent_checks.py TAU_BENCH AGENTRX

The two folders are clones of github.com/sierra-research/tau-bench and github.com/microsoft/AgentRx. Each run becomes
one trace. Magentic-One records no tool calls, so there each order to one of its agents stands for a call.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracegrade import AllowedTools, NoToolErrors, NoToolLoops, Scorer, Trace
from tracegrade.evaluation.datasets.steps import with_steps
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import Runner

Calls = list[dict[str, Any]]
Runs = list[tuple[bool, Calls]]  # whether each succeeded, and its calls
MAGENTIC_AGENTS = ["WebSurfer", "FileSurfer", "Assistant", "ComputerTerminal"]


def read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def tau_runs(path: Path) -> Runs:
    return [(run["reward"] == 1, list(tau_calls(run["traj"]))) for run in read(path)]


def tau_calls(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    asked = {}
    for message in messages:
        asked |= {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
        if message["role"] == "tool":
            call = asked[message["tool_call_id"]]
            yield {"name": call["name"], "arguments": json.loads(call["arguments"]), "result": message["content"]}


def magentic_runs(data: Path) -> Runs:
    failed = read(data / "ground_truth/magentic_one_ground_truth.json")
    runs = (read(data / f"magentic_dataset/{run['trajectory_id']}.json") for run in failed)
    return [(False, list(magentic_calls(messages))) for messages in runs]


def magentic_calls(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    order = None
    for message in messages:
        if "->" in message["role"]:
            order = message["content"]
        elif message["role"] in MAGENTIC_AGENTS:
            yield {"name": message["role"], "arguments": {"order": order}, "result": message["content"]}


def offered(tau_bench: Path, domain: str) -> list[str]:
    return [file.stem for file in (tau_bench / f"tau_bench/envs/{domain}/tools").glob("[a-z]*.py")]


def fired(check: Scorer, runs: list[Calls]) -> str:
    traces = [with_steps(Trace.from_values("task", "reply"), None, calls, None) for calls in runs]
    outcomes = [Runner(check).score(Case(trace)) for trace in traces]
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        sys.exit(f"{check.name} failed: {error.error_message}")
    count = sum(outcome.passed is False for outcome in outcomes)
    return f"{count} ({count / len(runs):.0%})"


def main(tau_bench: Path, agentrx: Path) -> None:
    retail = agentrx / "data/tau_retail"
    successful_retail = [run for run in tau_runs(retail / "tau_dataset_full.json") if run[0]]
    sets = {
        "tau-bench, airline": (
            tau_runs(tau_bench / "historical_trajectories/gpt-4o-airline.json"),
            offered(tau_bench, "airline"),
        ),
        "AgentRx, retail": (
            tau_runs(retail / "tau_dataset_failed.json") + successful_retail,
            offered(tau_bench, "retail"),
        ),
        "AgentRx, Magentic-One": (magentic_runs(agentrx / "data"), MAGENTIC_AGENTS),
    }
    print("| Runs | Count | With no call | `NoToolErrors` | `NoToolLoops` | `AllowedTools` |\n" + "|---" * 6 + "|")
    for name, (runs, tools) in sets.items():
        for succeeded, label in (False, "failed"), (True, "successful"):
            if chosen := [calls for outcome, calls in runs if outcome is succeeded]:
                counts = [fired(check, chosen) for check in (NoToolErrors(), NoToolLoops(), AllowedTools(tools=tools))]
                print(f"| {name}: {label} | {len(chosen)} | {chosen.count([])} | {' | '.join(counts)} |")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
