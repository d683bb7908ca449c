"""Sorting the parameters of a PostgreSQL URL, which may have been written for any client."""

import os
import re
import ssl
from functools import cached_property
from urllib.parse import parse_qsl, urlencode

from ..._model.errors import UsageError

MALFORMED = (
    "the PostgreSQL URL is malformed; write postgresql://user:password@host:port/database, "
    "and percent-encode special characters"
)
# The part that messages show. Anything looser would take pieces of a misplaced or unescaped password for it.
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d*)?"
_URL = re.compile(rf"\w+://(?:[^@/?#]*@)?(?P<where>{_HOST}(?:,{_HOST})*(?:/[^@?#=]*)?)(?:\?(?P<query>[^@#]*))?")
_SCHEMA = "kit"
_CONNECT_SECONDS = 5
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_SPELLINGS = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}

_FOR_ASYNCPG = {
    *("host", "port", "dbname", "database", "user", "password", "passfile", "service", "target_session_attrs"),
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib"),
}
_OTHER_CLIENTS_TUNING = {
    # libpq's. kit has heartbeats and timeouts of its own, and always speaks UTF-8.
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
    *("client_encoding", "fallback_application_name", "load_balance_hosts", "sslcompression"),
    # Prisma's, SQLAlchemy's and Supabase's.
    *("pgbouncer", "connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size"),
    *("prepared_statement_cache_size", "async_fallback", "supa", "workaround"),
}
_LACKING = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "require_auth": (),
    "requirepeer": (),
    "requiressl": ("0",),
    "sslaccept": ("accept_invalid_certs",),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
    "sslidentity": (),
    "sslsni": ("1",),
}
"""Security settings that asyncpg lacks, each with the values that ask nothing of it."""


class Url:
    def __init__(self, text: str) -> None:
        if (parts := _URL.fullmatch(text)) is None:
            raise UsageError(MALFORMED)
        given = _parameters(parts["query"] or "")
        self.schema = given.pop("schema", _SCHEMA)
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", self.schema):
            raise UsageError("the URL's schema= must be a short name of lower-case letters, digits and underscores")
        self.label = f"postgresql://{parts['where']}" + ("" if self.schema == _SCHEMA else f"?schema={self.schema}")
        self.application = given.pop("application_name", "")
        self.connect_timeout = _seconds(given.pop("connect_timeout", str(_CONNECT_SECONDS)))
        settings, routing = _split_options(given.pop("options", ""))
        self.startup = {"options": routing} if routing else {}
        """What has to be sent on connecting."""
        _refuse_what_is_lacking(given)
        _settle_sslmode(given)
        self._trusts_system = given.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system"
        if self._trusts_system:
            _check_fits_system_roots(given)
        self._connection = {name: given.pop(name) for name in given.keys() & _FOR_ASYNCPG}
        self.dsn = f"{text.partition('?')[0]}?{urlencode(self._connection)}"
        self.settings = {name: it for name, it in (settings | given).items() if name not in _OTHER_CLIENTS_TUNING}
        """The server's own settings. It refuses a name that it does not know."""

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        """None leaves TLS to asyncpg, which knows all but `sslrootcert=system`."""
        if not self._trusts_system:
            return None
        context = ssl.create_default_context()
        context.set_alpn_protocols(["postgresql"])
        if certificate := self._tls_option("sslcert"):
            context.load_cert_chain(certificate, self._tls_option("sslkey"), self._connection.get("sslpassword", ""))
        return context

    def check_files(self) -> None:
        """The ssl module's own error does not say which file it missed."""
        for name in ("sslrootcert", "sslcert", "sslkey", "sslcrl"):
            if (path := self._connection.get(name, "system")) != "system" and not os.path.exists(path):
                raise FileNotFoundError(f"its {name}= is {path}, and there is no such file")

    def _tls_option(self, name: str) -> str | None:
        return self._connection.get(name, os.environ.get(f"PG{name.upper()}"))


def _parameters(query: str) -> dict[str, str]:
    pairs = parse_qsl(query)
    hosts = [value for name, value in pairs if name == "host"]  # SQLAlchemy repeats host= to name several.
    return dict(pairs) | ({"host": ",".join(hosts)} if hosts else {})


def _seconds(text: str) -> float | None:
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UsageError("the URL's connect_timeout= must be a number of seconds, or 0 for no limit")
    return float(text) or None


def _split_options(options: str) -> tuple[dict[str, str], str]:
    """The settings in libpq's `options`, and the rest, by which a host's proxy may route the connection."""
    setting = re.compile(r"(?<!\S)(?:-c\s*|--)([\w.-]+)=((?:\\.|\S)*)")
    settings = {name.replace("-", "_"): re.sub(r"\\(.)", r"\1", value) for name, value in setting.findall(options)}
    return settings, setting.sub("", options).strip()


def _refuse_what_is_lacking(given: dict[str, str]) -> None:
    for name, harmless in _LACKING.items():
        if name in given and given.pop(name) not in harmless:
            raise UsageError(
                f"kit cannot honour the URL's {name}=, which its driver lacks; remove it. To make sure of the "
                "server by its certificate, use sslmode=verify-full&sslrootcert=system"
            )


def _settle_sslmode(given: dict[str, str]) -> None:
    """Fold other clients' `ssl=` into `sslmode=`, which may be the stricter of the two."""
    modes = []
    for name in ("ssl", "sslmode"):
        if name in given:
            spelling = given.pop(name).lower().replace("_", "-")
            if (mode := _SSL_SPELLINGS.get(spelling, spelling)) not in _SSL_MODES:
                raise UsageError(f"the URL's {name}= must be one of {', '.join(_SSL_MODES)}")
            modes.append(mode)
    if modes != sorted(modes, key=_SSL_MODES.index):
        raise UsageError("the URL's ssl= and sslmode= disagree; keep only sslmode=")
    if modes:
        given["sslmode"] = modes[-1]


def _check_fits_system_roots(given: dict[str, str]) -> None:
    # Anybody can get a certificate from a public authority, so only the host's name proves anything.
    if given.get("sslmode", "verify-full") != "verify-full":
        raise UsageError("sslrootcert=system needs sslmode=verify-full")
    for name in ("sslcrl", "ssl_min_protocol_version", "ssl_max_protocol_version"):
        if name in given:
            raise UsageError(f"kit cannot honour the URL's {name}= with sslrootcert=system; name the root's file")
