"""Messages between the scheduler and a worker process."""

import asyncio
import socket

import numpy as np

from rasterbatch_workers.runtime.channel import Channel, Pickled


def test_large_arrays_arrive_whole_also_inside_a_pickled_message():
    large = np.arange(400_000)

    async def exchange():
        sender, receiver = [await Channel.over(end) for end in socket.socketpair()]
        sender.send(Pickled.of({"large": large}))
        sender.send(large.reshape(2, -1).T)
        messages = await receiver.receive()
        await sender.close()
        await receiver.close()
        return messages

    pickled, transposed = asyncio.run(exchange())

    assert len(pickled.data) < 1000
    assert (pickled.load()["large"] == large).all()
    assert (transposed == large.reshape(2, -1).T).all()
