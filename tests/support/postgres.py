"""Throwaway PostgreSQL servers and poolers on loopback, made from the installed binaries."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "s3cret-of-the-tests"
PGBOUNCER = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL and PgBouncer refuse to run as root.


def binaries():
    """The folder that holds `initdb`, or None."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return found and os.path.dirname(os.path.realpath(found))


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _url(port):
    return f"postgresql://kit:{PASSWORD}@127.0.0.1:{port}/postgres"


def _new_folder():
    folder = Path(tempfile.mkdtemp(prefix="kit-postgres-"))
    if _USER:
        shutil.chown(folder, _USER)
    return folder


class Server:
    """With `tls`, it has a self-signed `certificate` for 127.0.0.1. With `replica_of`, it is a hot standby."""

    def __init__(self, tls=False, replica_of=None):
        self._folder = _new_folder()
        self._data = self._folder / "data"
        self._tls, self._primary = tls, replica_of
        self.certificate = self._data / "server.crt"
        self.port = _free_port()
        self.url = _url(self.port)

    def __enter__(self):
        if self._primary:
            self._run("pg_basebackup", "-d", self._primary.url, "--write-recovery-conf", "--checkpoint=fast", "-N")
        else:
            password_file = self._folder / "password"
            password_file.write_text(PASSWORD)
            self._run("initdb", "-U", "kit", "-A", "md5", "--pwfile", password_file, "-E", "UTF8", "--no-locale", "-N")
        if self._tls:
            command = "openssl req -x509 -nodes -subj /CN=kit -addext subjectAltName=IP:127.0.0.1 -keyout server.key"
            command = [*command.split(), "-out", self.certificate]
            subprocess.run(command, user=_USER, cwd=self._data, check=True, capture_output=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate", check=False)
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c max_connections=300 -c ssl={self._tls}"
        self._run("pg_ctl", "start", "-w", "-o", options, "-l", self._folder / "log")

    def stop(self, mode="fast", check=True):
        """`mode="immediate"` is a crash: the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "-w", "-m", mode, check=check)

    def _run(self, program, *arguments, check=True):
        command = [os.path.join(binaries(), program), "-D", self._data, *arguments]
        subprocess.run(command, user=_USER, cwd=self._folder, check=check, stdout=subprocess.DEVNULL)


@contextmanager
def pgbouncer(server, **settings):
    """Gives the URL of a PgBouncer in front of `server`, with the stock configuration but for `settings`."""
    folder, port = _new_folder(), _free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "auth_file": "users"}
    settings |= {"auth_type": "md5", "log_connections": 0, "log_disconnections": 0}  # Nobody drains its log.
    lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
    (folder / "pgbouncer.ini").write_text("\n".join([*lines, *(f"{name} = {it}" for name, it in settings.items())]))
    (folder / "users").write_text(f'"kit" "{PASSWORD}"\n')
    with subprocess.Popen([PGBOUNCER, "pgbouncer.ini"], user=_USER, cwd=folder, stderr=subprocess.PIPE) as process:
        try:
            assert any(b"process up" in line for line in process.stderr), "PgBouncer did not start"
            yield _url(port)
        finally:
            process.kill()
            shutil.rmtree(folder)
