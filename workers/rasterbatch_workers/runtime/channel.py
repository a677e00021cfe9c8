"""Pickled messages between the scheduler and a process that it started."""

import asyncio
import pickle
import socket
from typing import Any

_LENGTH_BYTES = 8


class Channel:
    """One end of a socket pair. Messages sent in one event-loop iteration go in one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._outbox: list[Any] = []

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end, limit=2**22))

    def send(self, message: Any) -> None:
        """Queue a message. The scheduler's limit on running units bounds the queue."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._writer.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> list[Any]:
        """Return the next batch of messages, or an empty list once the other end has closed."""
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
