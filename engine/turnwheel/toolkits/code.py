"""Code mode: the model writes Python that calls its tools, and that code runs as a program."""

from __future__ import annotations

import json
import keyword
import re
from collections import deque
from collections.abc import Callable, Iterable
from textwrap import indent
from typing import TYPE_CHECKING, Any, get_type_hints

from turnwheel import (
    MAX_VALUE_BYTES,
    ConfigError,
    InvalidValue,
    Steps,
    Tool,
    ToolFailed,
    after_fork,
    define_program,
    define_tool,
)

if TYPE_CHECKING:
    from pydantic_monty import ExternalResult, FunctionSnapshot

_MOST_PRINTED = 50_000
_BYTES_PER_ITEM = 16
_GUIDE = """\
Run Python code that calls the functions below. You get its last expression and what it printed. \
Do a whole job in one go, with loops and conditions, and give back only what you need. Pass \
arguments by keyword, with no await. A call that fails or is rejected raises RuntimeError. If a \
function shows no return type, look at one result first: it may be text, even of JSON. The \
code has no files, network or packages, and keeps no variables for the next time."""
# This differs each time that code passes a limit, which a replay would take for a change.
_MEASURED = re.compile(r"(?<=limit exceeded: )[^>\n]+(?=> )")
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}

# The sandbox's library starts threads at its first use. A fork loses them, and would hang.
_has_threads = _has_lost_threads = False


def _note_fork() -> None:
    global _has_lost_threads
    _has_lost_threads = _has_threads


after_fork(_note_fork)


def code_tool(
    tools: Iterable[Tool | Callable[..., Any]],
    *,
    id: str = "run_code",
    max_calls: int = 1000,
    max_seconds: float = 10,
    max_memory: int = 256 * 2**20,
    parallel: bool | None = None,
    background: bool = False,
) -> Tool:
    """One tool that runs the model's Python in a sandbox, where `tools` are functions.

    Each call that the code makes is validated, gated and saved. `max_seconds` counts only the
    code's own work, and `max_memory` is in bytes. It needs the extra `code`.
    """
    try:
        import pydantic_monty  # noqa: F401
    except ImportError:
        raise ConfigError("code_tool needs its extra: pip install 'turnwheel[code]'.") from None
    if not (max_seconds > 0 and max_memory > 0):
        raise ConfigError("max_seconds and max_memory must be above 0.")
    functions: dict[str, Tool] = {}
    for given in tools:
        tool: Tool = define_tool(given)
        if functions.setdefault(name := _python_name(tool.id), tool) is not tool:
            raise ConfigError(f"Two tools would be the function {name!r}. Rename or drop one.")

    async def run_code(code: str, steps: Steps) -> dict[str, Any]:
        return await _Script(functions, steps).run(code, max_calls, max_seconds, int(max_memory))

    stubs = (_stub(name, tool) for name, tool in functions.items())
    return define_program(
        run_code,
        tools=[*functions.values()],
        max_calls=max_calls,
        id=id,
        description="\n\n".join([_GUIDE, *stubs]),
        parallel=parallel,
        background=background,
    )


class _Script:
    """One piece of code, in a sandbox process of its own."""

    def __init__(self, functions: dict[str, Tool], steps: Steps) -> None:
        self._functions, self._steps, self._printed = functions, steps, ""

    async def run(self, code: str, calls: int, seconds: float, memory: int) -> dict[str, Any]:
        import pydantic_monty as monty

        global _has_threads
        if _has_lost_threads:
            raise ToolFailed(
                "The sandbox cannot start, because this process was forked from one that had run "
                "code. Whoever runs this agent must start its workers before that, or spawn them."
            )
        _has_threads = True
        limits = monty.ResourceLimits(
            max_feed_duration_secs=seconds, max_memory=memory, max_suspensions=calls + 1000
        )
        policy = monty.OSPolicy(
            datetime=self._steps.started_at,
            random_start={"seed": self._steps.random.getrandbits(63)},
            sleep="call_host",  # Nothing answers it, so a sleep is an error.
        )
        # As inputs, the functions take the place of any builtins of the same names.
        inputs = {name: _stand_in(name) for name in self._functions}
        try:
            with monty.Monty() as pool, pool.checkout(limits=limits, os_policy=policy) as session:
                paused = session.feed_start(code, inputs=inputs, print_callback=self._print)
                while not isinstance(paused, monty.MontyComplete):
                    if isinstance(paused, monty.FunctionSnapshot) and not paused.is_os_function:
                        paused = paused.resume(await self._answer(paused))
                    else:
                        paused = paused.resume_auto()
                output = _within_bounds(paused.output)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise self._failure(_MEASURED.sub("", error.display())) from None
        except monty.MontyCrashedError as error:
            raise self._failure(f"The sandbox died. Try simpler code. {error}") from None
        return {"result": output, "printed": self._printed} if self._printed else {"result": output}

    async def _answer(self, call: FunctionSnapshot) -> ExternalResult:
        name = call.function_name
        if name not in self._functions:
            known = ", ".join(self._functions)
            return {"exception": NameError(f"{name} is not defined. The functions: {known}.")}
        if call.args:
            return {"exception": TypeError(f"{name} takes only keyword arguments.")}
        step = self._steps.call(self._functions[name], **_within_bounds(call.kwargs))
        try:
            return {"return_value": await step}
        except ToolFailed as error:
            if error.outcome == "unknown" or error.partial:  # A retry could repeat an effect.
                raise self._failure(f"The code was stopped. {error.message}") from None
            return {"exception": RuntimeError(error.message)}

    def _print(self, stream: str, text: str) -> None:
        if len(self._printed) <= _MOST_PRINTED:
            self._printed += text
            if len(self._printed) > _MOST_PRINTED:
                self._printed = f"{self._printed[:_MOST_PRINTED]}\n(The rest is left out.)"

    def _failure(self, problem: str) -> ToolFailed:
        printed = f"\nIt had printed:\n{self._printed}" if self._printed else ""
        return ToolFailed(f"{problem[-_MOST_PRINTED:]}{printed}")


def _stand_in(name: str) -> Callable[[], None]:
    """The sandbox knows a function by its name, and pauses when the code calls it."""

    def function() -> None: ...

    function.__name__ = name
    return function


def _within_bounds(value: Any) -> Any:
    """A small value can hold one part many times over, and so be vast as JSON."""
    size, parts = 0, [value]
    while parts:
        part = parts.pop()
        if isinstance(part, str | bytes):
            size += len(part)
        elif isinstance(part, dict | list | tuple | set | frozenset | deque):
            parts += [*part, *part.values()] if isinstance(part, dict) else part
            size += _BYTES_PER_ITEM * len(part)
        elif isinstance(part, int):
            size += part.bit_length() // 3
        if size > MAX_VALUE_BYTES:
            raise InvalidValue(f"A value is past the limit of {MAX_VALUE_BYTES:,} bytes.")
    return value


def _python_name(tool_id: str) -> str:
    name = re.sub(r"^(?=\d)|-", "_", tool_id)
    return f"{name}_" if keyword.iskeyword(name) else name


def _stub(name: str, tool: Tool) -> str:
    """A tool as a function's heading. Whatever that cannot say is given as JSON Schema."""
    schema, notes = tool.parameters, [tool.description]
    parameters = []
    if all(map(_is_simple, schema.get("properties", {None: None}).items())):
        for key, part in schema["properties"].items():
            default = "" if key in schema.get("required", ()) else f" = {part.get('default')!r}"
            parameters.append(f"{key}: {_TYPES[part['type']]}{default}")
            notes += [f"{key}: {part['description']}"] if "description" in part else []
        parameters[:0] = ["*"] if parameters else []
    else:
        parameters.append("**arguments")
        notes.append(f"arguments: {_compact(schema)}")
    returns, result = "", _result_schema(tool)
    if _is_simple(("result", result)):
        returns = f" -> {_TYPES[result['type']]}"
    elif result:
        notes.append(f"returns: {_compact(result)}")
    docstring = indent('"""{}"""'.format("\n".join(filter(None, notes))), "    ")
    return f"def {name}({', '.join(parameters)}){returns}:\n{docstring}"


def _is_simple(parameter: tuple[str | None, Any]) -> bool:
    key, part = parameter
    if not (key and key.isidentifier() and isinstance(part, dict)) or keyword.iskeyword(key):
        return False
    says_no_more = part.keys() <= {"type", "description", "default", "title"}
    return says_no_more and str(part.get("type")) in _TYPES


def _result_schema(tool: Tool) -> dict[str, Any]:
    """Code can use a result only if its author knows the form, which an annotation may give."""

    def probe(result: Any) -> None: ...

    try:
        probe.__annotations__["result"] = get_type_hints(tool.function)["return"]
        schema = define_tool(probe).parameters
    except (ConfigError, KeyError, NameError, TypeError):
        return {}
    shared = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {**schema["properties"]["result"], **shared}


def _compact(schema: dict[str, Any]) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
