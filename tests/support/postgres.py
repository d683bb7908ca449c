"""A throwaway PostgreSQL server on loopback, made from the installed binaries."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile

PASSWORD = "s3cret-of-the-tests"


def binaries():
    """The folder that holds `initdb`, or None."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return found and os.path.dirname(os.path.realpath(found))


class Server:
    def __init__(self):
        self._folder = tempfile.mkdtemp(prefix="kit-postgres-")
        self._data = os.path.join(self._folder, "data")
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://kit:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        password_file = os.path.join(self._folder, "password")
        with open(password_file, "w") as file:
            file.write(PASSWORD)
        if self._user:
            for path in (self._folder, password_file):
                shutil.chown(path, self._user)
        self._run("initdb", "-U", "kit", "-A", "md5", "--pwfile", password_file, "-E", "UTF8", "--no-locale", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate", check=False)
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c max_connections=300"
        self._run("pg_ctl", "start", "-w", "-o", options, "-l", os.path.join(self._folder, "log"))

    def stop(self, mode="fast", check=True):
        """`mode="immediate"` is a crash: the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "-w", "-m", mode, check=check)

    def _run(self, program, *arguments, check=True):
        command = [os.path.join(binaries(), program), "-D", self._data, *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=check, stdout=subprocess.DEVNULL)
