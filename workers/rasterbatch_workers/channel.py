"""Pickled messages between the scheduler and a process that it started."""

import asyncio
import pickle
import socket
from typing import Any

_LENGTH_BYTES = 8


class Channel:
    """One end of a socket pair. Messages that are sent close together travel together."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, linger_s: float
    ) -> None:
        self._reader, self._writer, self._linger_s = reader, writer, linger_s
        self._outbox: list[Any] = []

    @classmethod
    async def over(cls, end: socket.socket, *, linger_s: float = 0) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end, limit=2**22), linger_s)

    def send(self, message: Any) -> None:
        """Queue a message. What is unsent is bounded by the units that the scheduler lets run."""
        if not self._outbox:
            asyncio.get_running_loop().call_later(self._linger_s, self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._writer.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> list[Any]:
        """Return the next messages, or none once the other end has gone."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            messages: list[Any] = pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return []
        return messages

    async def close(self) -> None:
        self._flush()
        self._writer.close()
        try:
            await self._writer.wait_closed()
        except ConnectionError:
            return
