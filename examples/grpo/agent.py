"""An ordinary agent with one tool. It knows nothing of training: only its base URL is special."""

import json

from openai import AsyncOpenAI

LOOK_UP = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Get a person's record.",
        "parameters": {"type": "object", "properties": {"name": {"type": "string"}}},
    },
}
MOST_TURNS = 3
MOST_TOKENS = 32


def look_up(directory: dict, arguments: str) -> dict:
    try:
        return directory[json.loads(arguments)["name"]]
    except (ValueError, KeyError, TypeError):
        return {"error": "No such person."}


async def answer(client: AsyncOpenAI, question: str, directory: dict, seed: int) -> str:
    messages = [{"role": "user", "content": question}]
    for turn in range(MOST_TURNS):
        reply = await client.chat.completions.create(
            model="agent",
            messages=messages,
            tools=[LOOK_UP],
            max_tokens=MOST_TOKENS,
            seed=seed + turn,
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            record = json.dumps(look_up(directory, call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": record})
    return ""
