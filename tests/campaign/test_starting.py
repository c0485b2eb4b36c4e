"""What the campaign found: a daemon exited if it started during an election, or while one node was down."""

import asyncio

from nats_sinks.config.transport import NatsConfig
from nats_sinks.jetstream.connection import Connection
from tests.support.proxy import Proxy

NO_LEADER = b'{"error":{"code":503,"err_code":10008,"description":"JetStream system temporarily unavailable"}}'


def test_a_request_waits_out_an_election(server):
    answers = [NO_LEADER, NO_LEADER, b'{"streams":1}']

    async def answer(request):
        await request.respond(answers.pop(0))

    async def ask():
        async with Connection(NatsConfig(url=server.url, stream="S", consumer="c", domain="electing")) as link:
            await link.client.subscribe("$JS.electing.API.INFO", cb=answer)
            return await link.api("INFO")

    assert asyncio.run(ask()) == {"streams": 1}


def test_a_node_that_hangs_up_does_not_hide_the_others(server):
    async def connect(urls):
        async with Connection(NatsConfig(urls=urls, stream="S", consumer="c")) as link:
            return link.address

    with Proxy(server.port) as down:
        down.refusing = True
        for _ in range(20):  # The order of the nodes is random.
            assert asyncio.run(connect([f"nats://127.0.0.1:{down.port}", server.url])) == server.url
