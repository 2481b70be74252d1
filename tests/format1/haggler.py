"""The server of `haggling.py`. Formats 1 and 2 read some of its replies differently."""

from fake_server import completion

REPLIES = [
    '```json\n{"amount": 1}\n```\nMine: {"amount": 5}',
    'We have \\frac{1}{2}, so {"amount": 3}',
    '{"amount": 4}',
]


def answer(request):
    if "tools" not in request:
        days = request["messages"][0]["content"].count("On day")
        return completion(REPLIES[days % 3], reasoning_content="Hmm.")
    if len(request["messages"]) > 1:
        return "I saw fish."
    call = {"id": "abc", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return completion(None, "tool_calls", tool_calls=[call])
