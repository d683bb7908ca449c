"""A loopback proxy in front of the tests' own server, which loses what a network might."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, port):
        self.url = None
        self.lose = lambda request: None
        """Given a client's bytes, may say "request", "answer", or "the rest" to stall once they are sent."""
        self._port = port
        self._pairs = []
        self._relays = []

    def drop_clients(self, tell_server=True):
        for client, server in self._pairs:
            client.close()
            if tell_server:
                server.close()

    async def relay(self, from_client, to_client):
        self._relays.append(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        self._pairs.append((to_client, to_server))
        loss = None

        async def upstream():
            nonlocal loss
            while not loss and (request := await from_client.read(2**20)):
                if (loss := self.lose(request)) == "request":
                    to_client.close()  # The server is not told, so its transaction stays open.
                else:
                    to_server.write(request)
            if not loss and not to_client.is_closing():
                to_server.close()

        async def downstream():
            while (answer := await from_server.read(2**20)) and loss != "answer":
                if not loss and not to_client.is_closing():
                    to_client.write(answer)
            to_client.close()

        await asyncio.gather(upstream(), downstream(), return_exceptions=True)

    async def close(self):
        self.drop_clients()
        await asyncio.gather(*self._relays)
        for pair in self._pairs:
            for writer in pair:
                with suppress(ConnectionError):
                    await writer.wait_closed()


@asynccontextmanager
async def proxy_for(url):
    port = urlsplit(url).port
    proxy = Proxy(port)
    async with await asyncio.start_server(proxy.relay, "127.0.0.1", 0) as listener:
        proxy.url = url.replace(f":{port}/", f":{listener.sockets[0].getsockname()[1]}/")
        try:
            yield proxy
        finally:
            await proxy.close()
