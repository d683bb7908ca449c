"""What the handles of one open engine share."""

import asyncio
import os

from ..._authoring.context import forbid_workflow
from ..._model.errors import UsageError
from ..._replay import hooks
from ..base.committer import Committer
from ..base.environment import Environment
from ..base.settings import Settings
from ..base.telemetry import Telemetry
from .notifier import Notifier


class Client:
    def __init__(
        self, settings: Settings, committer: Committer, environment: Environment, telemetry: Telemetry
    ) -> None:
        self.settings = settings
        self.committer = committer
        self.environment = environment
        self.telemetry = telemetry
        self.notifier = Notifier(committer, environment)
        self.pid = os.getpid()
        self._loop = asyncio.get_running_loop()

    def check_usable(self, what: str) -> None:
        if os.getpid() != self.pid:
            raise UsageError("this engine was opened before fork(); open a new Engine in the child process")
        if hooks.running_loop() is not self._loop:
            forbid_workflow(what)
            raise UsageError(f"{what} was called from another event loop; open an Engine on that loop")
        self.committer.check_open()
