"""All that kit knows about the insides of asyncio and anyio. `_engine/self_check.py` tries it on the real thing."""

import asyncio
import sys
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

from .._model.errors import UsageError


def unsupported(subject: str) -> UsageError:
    return UsageError(
        f"kit relies on the insides of {subject} to replay workflows exactly, and they have changed in this "
        f"environment (Python {sys.version.split()[0]}). Upgrade kit, or go back to the earlier Python or anyio."
    )


def _private(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise unsupported(f"asyncio, such as {name},")
    return getattr(owner, name)


running_loop: Callable[[], asyncio.AbstractEventLoop | None] = _private(asyncio, "_get_running_loop")
set_running_loop: Callable[[asyncio.AbstractEventLoop | None], None] = _private(asyncio, "_set_running_loop")

_TASKS_MODULE = vars(asyncio.tasks)
current_task: Callable[[asyncio.AbstractEventLoop], asyncio.Task[Any] | None] = (
    asyncio.current_task if sys.version_info >= (3, 12) else _private(asyncio.tasks, "_current_tasks").get
)
"""On 3.11, `asyncio.current_task` is a slower way to read that dict."""
GatheringFuture = _private(asyncio.tasks, "_GatheringFuture")
GATHERING_INIT = GatheringFuture.__init__.__code__
"""`gather` makes its future itself. The loop hears of it only as this code asks whether it is debugging."""
_WAIT = _private(asyncio.tasks, "_wait").__code__
_ON_TASK_DONE = _private(asyncio.TaskGroup, "_on_task_done").__code__
_ANYIO_THREAD_WAIT = "run_sync_in_worker_thread"
_WRAP_FUTURE = asyncio.wrap_future.__code__
TASK_IS_PER_THREAD = sys.version_info >= (3, 14)
"""From 3.14, a task of one loop must step aside while another loop runs inside it."""


def leave_task(loop: asyncio.AbstractEventLoop | None) -> asyncio.Task[Any] | None:
    task = asyncio.current_task(loop) if loop else None
    if loop and task:
        asyncio._leave_task(loop, task)
    return task


def enter_task(task: asyncio.Task[Any]) -> None:
    asyncio._enter_task(task.get_loop(), task)


def awaited_by(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    return task._fut_waiter  # type: ignore[attr-defined, no-any-return]


def asyncio_caller(frame: FrameType | None) -> FrameType | None:
    """The outermost of the `asyncio.tasks` frames that start at `frame`: the function that the user called."""
    caller = None
    while frame is not None and frame.f_globals is _TASKS_MODULE:
        caller = frame
        if frame.f_code.co_name in ("wait_for", "as_completed", "__init__"):
            break
        frame = frame.f_back
    return caller


def is_wait_for(caller: FrameType) -> bool:
    """On 3.11 alone, `wait_for` runs its coroutine in a task."""
    return caller.f_code.co_name == "wait_for"


def is_wait_fors_own(frame: FrameType) -> bool:
    return frame.f_globals is _TASKS_MODULE and frame.f_code.co_name in ("wait_for", "_cancel_and_wait")


def as_completed_input(caller: FrameType) -> Iterable[Any] | None:
    """What was passed to `as_completed`, if that is the caller."""
    if caller.f_code.co_qualname == "as_completed":
        return caller.f_locals["fs"]  # type: ignore[no-any-return]
    if caller.f_code.co_qualname == "_AsCompletedIterator.__init__":
        return caller.f_locals["aws"]  # type: ignore[no-any-return]
    return None


def wait_input(frame: FrameType) -> Iterable[asyncio.Future[Any]]:
    """What was passed to `wait`, if that is the caller. It does not check which loop they belong to."""
    return frame.f_locals["fs"] if frame.f_code is _WAIT else ()


def group_that_will_not_uncancel(frame: FrameType) -> asyncio.TaskGroup | None:
    """Before 3.13, a `TaskGroup` that cancels its parent while that waits to leave it never takes this back."""
    if frame.f_code.co_name == "cancel" and frame.f_back is not None:
        frame = frame.f_back
    if sys.version_info < (3, 13) and frame.f_code is _ON_TASK_DONE and frame.f_locals["self"]._exiting:
        return frame.f_locals["self"]  # type: ignore[no-any-return]
    return None


def has_emptied(group: asyncio.TaskGroup) -> bool:
    return not vars(group)["_tasks"]


def has_exit_flag(group: asyncio.TaskGroup) -> bool:
    return hasattr(group, "_exiting")


def is_sleep(frame: FrameType) -> bool:
    return frame.f_code is asyncio.sleep.__code__


def keeps_future_private(frame: FrameType) -> bool:
    """Whether a library makes this future for its own use. How many it makes varies with its version."""
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("asyncio.", "anyio.", "kit.")) and frame.f_code.co_name != "shield"


def is_wrap_future(frame: FrameType) -> bool:
    return frame.f_code is _WRAP_FUTURE


def is_foreign_future_error(error: BaseException) -> bool:
    text = str(error) if type(error) in (RuntimeError, ValueError) else ""
    return "to a different loop" in text or "bound to a different event loop" in text


def rejects_a_future(callback: object, loop: asyncio.AbstractEventLoop) -> bool:
    """A task that awaits a future schedules its own next step only if it cannot wait for that future."""
    task = current_task(loop)
    if task is None or type(callback).__name__ != "TaskStepMethWrapper" or callback.__self__ is not task:  # type: ignore[attr-defined]
        return False
    awaited: Any = task.get_coro()
    while inner := getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None):
        awaited = inner
    return type(awaited).__name__ == "FutureIter"


def is_anyio_poll(callback: object) -> bool:
    """A cancelled anyio scope schedules this again and again until its tasks have left it."""
    return getattr(callback, "__name__", None) == "_deliver_cancellation"


def is_anyio_cancel(message: object) -> bool:
    return isinstance(message, str) and message.startswith("Cancelled via cancel scope")


def is_in_anyio_group(task: asyncio.Task[Any]) -> bool:
    return any(getattr(callback, "__module__", "").startswith("anyio.") for callback, _ in task._callbacks or ())


def is_anyio_thread_wait(frame: FrameType) -> bool:
    return frame.f_code.co_name == _ANYIO_THREAD_WAIT


def knows_anyio_threads(backend: ModuleType) -> bool:
    return hasattr(backend.backend_class, _ANYIO_THREAD_WAIT)
