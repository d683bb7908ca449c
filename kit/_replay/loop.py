"""The event loop that each run has to itself: a FIFO queue, the time of the last event, and no I/O.

The order in which it runs callbacks decides how histories replay, so that order is part of the format.
"""

import asyncio
import atexit
import ctypes
import math
import sys
import threading
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from types import FrameType, MethodType
from typing import Any, NoReturn, Protocol

from .._model.errors import UsageError
from . import hooks, stacks
from .handles import Handle
from .inlining import InlineTask, Relay, jumps_the_queue
from .scopes import Scopes
from .tasks import Branch, Deferred, Future, GatheringFuture, Task

_live: set["Loop"] = set()
"""Keeps runs from the garbage collector, which would run their `finally` blocks outside any run."""


class Owner(Protocol):
    def start_timer(self, when: float, name: str, handle: Handle) -> Any: ...
    def report(self, message: str, error: BaseException | None) -> None: ...
    def misused(self, error: UsageError) -> UsageError: ...
    def intruded(self) -> None: ...


class _Running(threading.local):
    """Whose loop runs in this thread. Much quicker to read than asyncio's own record, on 3.11."""

    owner: Any = None


running = _Running()


def misuse(what: str, line: str | None = None) -> UsageError:
    line = line or stacks.users_line(traceback.walk_stack(sys._getframe()))
    error = UsageError(f"workflow code cannot use {what}, at {line}; move this into a @kit.step")
    return error if running.owner is None else running.owner.misused(error)


def foreign_future(line: str | None) -> UsageError:
    return misuse("a future, lock or queue of another event loop", line)


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, owner: Owner) -> None:
        self.owner: Owner | None = owner
        """None once the loop has closed, so that no cycle is left for the collector."""
        self.now = 0.0
        self.tasks: dict[Task[Any], None] = {}
        self.callbacks_run = 0
        self.when_idle: list[Callable[[], bool]] = []
        """Each is called whenever nothing is ready, and says whether it has changed that."""
        self._ready: deque[Handle] = deque()
        self.scopes = Scopes(self._ready)
        self._generators: list[AsyncGenerator[Any, Any]] = []
        self._prune_generators_at = 64
        self._unstarted: list[Any] = []
        self._inlines = False
        self._no_task = Branch("c", 0)
        self._outside: tuple[Any, Any, Any, asyncio.Task[Any] | None] | None = None
        self._hosts_exception: BaseException | None = None
        self.closed = False
        _live.add(self)

    # Driving

    def __enter__(self) -> None:
        host = hooks.running_loop()
        host_task = hooks.leave_task(host) if hooks.TASK_IS_PER_THREAD else None
        self._outside = host, running.owner, sys.get_asyncgen_hooks(), host_task
        sys.set_asyncgen_hooks(self._keep_generator, None)
        hooks.set_running_loop(self)
        running.owner, self._hosts_exception = self.owner, sys.exception()

    def __exit__(self, *_: object) -> None:
        assert self._outside is not None
        host, running.owner, generator_hooks, host_task = self._outside
        self._outside = self._hosts_exception = None
        hooks.set_running_loop(host)
        sys.set_asyncgen_hooks(*generator_hooks)
        if host_task is not None:
            hooks.enter_task(host_task)

    def run_until(self, count: int) -> bool:
        """Run callbacks until `callbacks_run` reaches `count`. Returns whether the loop went idle first."""
        ready, scopes = self._ready, self.scopes
        while self.callbacks_run < count:
            if scopes.polls:
                scopes.poll_if_due(self.invoke)
            if ready:
                self.callbacks_run += 1
                self.invoke(ready.popleft())
            elif not self.when_idle or not any(proceed() for proceed in self.when_idle):
                return True
        return False

    def invoke(self, handle: Handle) -> None:
        if handle.live:
            try:
                handle.context.run(handle.callback, *handle.args)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:
                self.call_exception_handler({"message": "a callback raised", "exception": error})
        if self.scopes.wakeups:
            self.scopes.release_wakeups()

    @contextmanager
    def jumping_the_queue(self) -> Iterator[None]:
        before = len(self._ready)
        yield
        self._ready.rotate(len(self._ready) - before)

    def branch(self) -> Branch:
        task = hooks.current_task(self)
        if isinstance(task, Task):
            task.handling = sys.exception() is not self._hosts_exception
            return task.branch
        if task is None:
            return self._no_task
        error = UsageError("a task made with asyncio.Task() cannot replay; use asyncio.create_task()")
        raise error if self.owner is None else self.owner.misused(error)

    def is_vacant(self) -> bool:
        return not self.tasks and not self._generators

    def close_generators(self) -> bool:
        """Start closing the async generators that were left unfinished. Returns whether there were any."""
        unfinished, self._generators = self._open_generators(), []
        for generator in unfinished:
            self.create_task(generator.aclose())
        return bool(unfinished)

    def _keep_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        # Held until the workflow ends, because when one is collected is not repeatable.
        if len(self._generators) >= self._prune_generators_at:
            self._generators = self._open_generators()
            self._prune_generators_at = 64 + 2 * len(self._generators)
        self._generators.append(generator)

    def _open_generators(self) -> list[AsyncGenerator[Any, Any]]:
        return [it for it in self._generators if it.ag_frame is not None]  # type: ignore[attr-defined]

    def close(self) -> None:
        """Unwind every task. One that will not end is left suspended, and is never finalised."""
        if self.closed:
            return
        self.closed = True
        self.when_idle.clear()
        if not self.is_vacant():
            with self:
                for _ in range(100):
                    for task in list(self.tasks):
                        task.cancel()
                    self.run_until(self.callbacks_run + 1000 + 10 * len(self.tasks))
                    if not self.tasks and not self.close_generators():
                        break
        if self.tasks:
            _never_finalise(self)
        _live.discard(self)
        self.owner = None

    # What asyncio and anyio call

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        handle = Handle(callback, args, copy_context() if context is None else context)
        if self._outside is None:
            self._intruded()
        elif args and type(callback) is MethodType and hooks.is_anyio_poll(callback):
            self.scopes.add_poll(handle)
        elif self._inlines and args and jumps_the_queue(args[0]):
            self._ready.appendleft(handle)
        else:
            self._ready.append(handle)
            if not args and self.tasks and hooks.rejects_a_future(callback, self):
                foreign_future(stacks.line_of(self.branch()))  # The task is about to raise that at its await.
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if hooks.running_loop() is self:
            return self.call_soon(callback, *args, context=context)
        self._intruded()
        return Handle(callback, args, Context(), live=False)

    def _intruded(self) -> None:
        if (owner := self.owner) is not None and not self.closed:
            owner.intruded()

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        name = "sleep" if hooks.is_sleep(sys._getframe(1)) else "deadline"
        return self._start_timer(self.now + delay, name, callback, args, context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self._start_timer(when, "deadline", callback, args, context)

    def _start_timer(self, when: float, name: str, callback: Any, args: Any, context: Context | None) -> Any:
        if math.isnan(when):
            raise UsageError("a delay or deadline cannot be NaN")
        handle = Handle(callback, args, copy_context() if context is None else context)
        return handle if self.owner is None else self.owner.start_timer(when, name, handle)

    def create_future(self) -> asyncio.Future[Any]:
        caller = sys._getframe(1)
        if hooks.is_wrap_future(caller):
            raise misuse("a thread's future")
        if any(future.get_loop() is not self for future in hooks.wait_input(caller)):
            raise misuse("a future of another event loop")
        if hooks.is_wait_fors_own(caller):
            self._inlines = True
            return Relay(loop=self)
        if hooks.keeps_future_private(caller):
            return asyncio.Future(loop=self)
        future: Future[Any] = Future(loop=self)
        future.rank = self.branch().next_hash()
        return future

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **_: Any) -> Task[Any]:
        caller = hooks.asyncio_caller(sys._getframe(1))
        if caller is not None and hooks.is_wait_for(caller):
            # Later Pythons use no task here, so this one counts as its caller.
            with self.jumping_the_queue():
                return self.start_task(coro, self.branch(), name, context, InlineTask)
        if caller is not None:
            coro = self._in_given_order(coro, caller)
        return self.start_task(coro, self.branch().spawn(), name, context)

    def start_task(
        self, coro: Any, branch: Branch, name: Any = None, context: Any = None, kind: type[Task[Any]] = Task
    ) -> Task[Any]:
        coro = coro.coroutine() if isinstance(coro, Deferred) else coro
        task = kind(coro, branch, self, name or f"Task-{branch.path}", context)
        branch.tasks += (task,)
        self.tasks[task] = None
        if blocks := getattr(hooks.current_task(self), "blocks", ()):
            task.blocks = blocks
            for block in blocks:
                block[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: Task[Any]) -> None:
        del self.tasks[task]
        branch = task.branch
        branch.tasks = tuple(it for it in branch.tasks if it is not task) if len(branch.tasks) > 1 else ()
        for block in task.blocks:
            block.pop(task, None)

    def _in_given_order(self, coro: Any, caller: FrameType) -> Any:
        """`as_completed` starts coroutines in address order. Start them in the order given instead."""
        given = hooks.as_completed_input(caller)
        if given is None:
            return coro
        if not self._unstarted and isinstance(given, Collection) and not isinstance(given, set | frozenset):
            coroutines = [item for item in dict.fromkeys(given) if not asyncio.isfuture(item)]
            if all(map(asyncio.iscoroutine, coroutines)):
                self._unstarted = coroutines[::-1]
        if self._unstarted:
            return self._unstarted.pop()
        if isinstance(coro, Deferred):
            return coro
        line = stacks.users_line(traceback.walk_stack(caller))
        raise UsageError(
            f"as_completed, at {line}, would start these coroutines in an order that cannot replay; "
            "pass it a list of them, or wrap each in asyncio.create_task()"
        )

    def time(self) -> float:
        return self.now

    def is_running(self) -> bool:
        return self._outside is not None

    def is_closed(self) -> bool:
        return self.closed

    def get_debug(self) -> bool:
        if (caller := sys._getframe(1)).f_code is hooks.GATHERING_INIT:
            future = caller.f_locals["self"]
            future.__class__, future.rank = GatheringFuture, self.branch().next_hash()
        return False

    def get_task_factory(self) -> None:
        return None

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self.owner is not None:
            self.owner.report(context["message"], context.get("exception"))


def _refuse(what: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise misuse(what)

    return method


for _name, _method in vars(asyncio.AbstractEventLoop).items():
    if not _name.startswith("_") and _name not in vars(Loop):
        _what = "threads" if _name == "run_in_executor" else "real I/O"
        setattr(Loop, _name, _refuse(f"{_what} (loop.{_name})"))


def _never_finalise(loop: Loop) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loop))


@atexit.register
def _spare_live_runs() -> None:
    for loop in _live:
        _never_finalise(loop)
