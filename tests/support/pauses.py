import asyncio
import time


async def despite_a_pause(work, seconds):
    """Blocks the event loop once the work has begun, as a burst of requests would."""
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    time.sleep(seconds)
    return await task
