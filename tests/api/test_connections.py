import asyncio

from vlmfarm_api.connections import Turnstile


def test_healthz_overtakes_a_crowd_and_a_request_that_hangs_stops_no_other():
    started = []

    async def app(scope, receive, send):
        started.append(scope["path"])
        await asyncio.Event().wait()

    async def arrive():
        turnstile, paths = Turnstile(app), ["/jobs"] * 100 + ["/healthz"]
        requests = [asyncio.create_task(turnstile({"path": path}, None, None)) for path in paths]
        while len(started) < len(requests):
            await asyncio.sleep(0)

    asyncio.run(asyncio.wait_for(arrive(), 60))

    assert started.index("/healthz") == 0
