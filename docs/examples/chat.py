"""A streaming chat that outlives its process: `python chat.py MODEL [RUN_ID]`."""

import sys

from turnwheel import AgentDefinition, RunResult, create_agent, window


def printable(text: str) -> str:
    return "".join(c for c in text if c.isprintable() or c in "\n\t")


def main(model: str, run_id: str | None = None, **options) -> None:
    with create_agent(
        AgentDefinition("chat", model, shape_messages=window(40)), **options
    ) as agent:
        if run_id:
            agent.continue_run(run_id)  # finishes a turn that a crash cut short
        for line in filter(None, map(str.strip, sys.stdin)):
            for item in agent.stream(line, run=run_id):
                if isinstance(item, RunResult):
                    run_id = item.run.id
                    print()
                elif item.event_type == "model.text.delta":
                    print(printable(item.details["text"]), end="", flush=True)
                elif item.event_type == "model.deltas.discarded":
                    print(" [cut off; trying again]")
    print(f"Saved as {run_id}")


if __name__ == "__main__":
    main(*sys.argv[1:])
