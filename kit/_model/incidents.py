"""A failure as an error tracker wants it. It is never stored."""

from contextvars import Context

import msgspec


class Incident(msgspec.Struct, eq=False):
    """An exception with its frames, and the context in which it was raised, where Sentry keeps its scope."""

    error: BaseException
    context: Context
