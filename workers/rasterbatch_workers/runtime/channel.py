"""Pickled messages between the scheduler and a process that it started."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

_LENGTH_BYTES = 8
_LARGE_BYTES = 2**20


class Pickled(NamedTuple):
    """A pickled value whose large arrays are kept apart, so that they are never copied."""

    data: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, value: Any, dumps: Callable[..., bytes] = pickle.dumps) -> "Pickled":
        buffers: list[pickle.PickleBuffer] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LARGE_BYTES:
                return True
            buffers.append(buffer)
            return False

        return cls(dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside), buffers)

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


def _encoded(number: int) -> bytes:
    return number.to_bytes(_LENGTH_BYTES)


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
            data, buffers = Pickled.of(messages)
            self._writer.write(_encoded(len(buffers)) + _encoded(len(data)) + data)
            for buffer in buffers:
                self._writer.write(_encoded(buffer.raw().nbytes))
                self._writer.write(buffer.raw())

    async def receive(self) -> list[Any]:
        """Return the next batch of messages, or an empty list once the other end has closed."""
        try:
            count = await self._read_number()
            data = await self._reader.readexactly(await self._read_number())
            buffers = [await self._read_buffer() for _ in range(count)]
        except (asyncio.IncompleteReadError, ConnectionError):
            return []
        messages: list[Any] = Pickled(data, buffers).load()
        return messages

    async def _read_number(self) -> int:
        return int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))

    async def _read_buffer(self) -> bytearray:
        buffer = bytearray(await self._read_number())
        for start in range(0, len(buffer), _LARGE_BYTES):
            size = min(_LARGE_BYTES, len(buffer) - start)
            buffer[start : start + size] = await self._reader.readexactly(size)
        return buffer

    async def close(self) -> None:
        self._flush()
        self._writer.close()
        try:
            await self._writer.wait_closed()
        except ConnectionError:
            return
