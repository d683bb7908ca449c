"""Durable workflows for asyncio, embedded in your own process."""

from ._authoring.children import Child, start
from ._authoring.context import current, logger, now, patched, random, resource, uuid
from ._authoring.fan_out import Outcome, fan_out
from ._authoring.messages import Feed, Question, Request, Signal, send
from ._authoring.saga import Saga
from ._authoring.sleeping import sleep, sleep_until
from ._authoring.steps import step
from ._authoring.workflows import Call, Workflow, continue_as_new, workflow
from ._engine.client.copying import copy_database
from ._engine.client.history import Checkpoint, History
from ._engine.client.info import RunInfo, ScheduleInfo
from ._engine.client.run import FeedEntry, Run
from ._engine.engine import Engine
from ._model.errors import (
    CompensationError,
    Error,
    InboxFull,
    PayloadError,
    ReceiveTimeout,
    RunBlocked,
    RunCancelled,
    RunClosed,
    RunExists,
    RunNotFound,
    RunTerminated,
    RunTimedOut,
    StandInError,
    StepTimeout,
    StorageError,
    UsageError,
)
from ._model.queues import RunQueue
from ._model.records import Status

__all__ = [
    "Call",
    "Checkpoint",
    "Child",
    "CompensationError",
    "Engine",
    "Error",
    "Feed",
    "FeedEntry",
    "History",
    "InboxFull",
    "Outcome",
    "PayloadError",
    "Question",
    "ReceiveTimeout",
    "Request",
    "Run",
    "RunBlocked",
    "RunCancelled",
    "RunClosed",
    "RunExists",
    "RunInfo",
    "RunNotFound",
    "RunQueue",
    "RunTerminated",
    "RunTimedOut",
    "Saga",
    "ScheduleInfo",
    "Signal",
    "StandInError",
    "Status",
    "StepTimeout",
    "StorageError",
    "UsageError",
    "Workflow",
    "continue_as_new",
    "copy_database",
    "current",
    "fan_out",
    "logger",
    "now",
    "patched",
    "random",
    "resource",
    "send",
    "sleep",
    "sleep_until",
    "start",
    "step",
    "uuid",
    "workflow",
]
