"""Evaluates both versions of the agent with the same scorers, and compares them."""

import sys

import agent_v1
import agent_v2
from checks import SCORERS
from crm import REQUESTS

from tracegrade import TracegradeError, compare_evaluations, evaluate, set_experiment


def main() -> None:
    set_experiment("email-agent")
    first = evaluate(data=REQUESTS, predict_fn=agent_v1.write_email, scorers=SCORERS, name="email-v1")
    print(f"\nWhat the judges hold against the first version:\n{first.reason or 'nothing'}\n")
    second = evaluate(data=REQUESTS, predict_fn=agent_v2.write_email, scorers=SCORERS, name="email-v2")
    comparison = compare_evaluations(second.run_id, first.run_id)
    print(comparison)
    print(f"Open {comparison.save_report('email-comparison.html')} to read each email beside its predecessor.")


if __name__ == "__main__":
    try:
        main()
    except TracegradeError as error:
        sys.exit(str(error))
