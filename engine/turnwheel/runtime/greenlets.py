"""What gevent needs, loaded only under it. Nothing else uses asyncio's hooks for task switching."""

import sys
from asyncio import (
    AbstractEventLoop,
    _enter_task,
    _get_running_loop,
    _leave_task,
    _set_running_loop,
    current_task,
)
from typing import Any


def hide_from_other_greenlets(loop: AbstractEventLoop) -> None:
    """gevent's threads share one real thread, in which asyncio allows only one running loop.

    So `loop` and its task stop counting as running whenever they give way to gevent.
    """
    hub, greenlet = sys.modules["gevent"].get_hub(), sys.modules["greenlet"]
    suspended = task = None

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        nonlocal suspended, task
        origin, target = greenlets
        if target is suspended:
            suspended = None
            _set_running_loop(loop)
            if task:
                _enter_task(loop, task)
        elif target is hub and _get_running_loop() is loop:
            suspended, task = origin, current_task(loop)
            if task:
                _leave_task(loop, task)
            _set_running_loop(None)
        if earlier_tracer:
            earlier_tracer(event, greenlets)

    earlier_tracer = greenlet.settrace(on_switch)
