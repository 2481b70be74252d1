"""Replies and errors as real servers and proxies have sent them. None may be misread."""

import json
import re
from pathlib import Path

import pytest
from fake_apis import sse
from fake_server import Response, Stream, completion, error
from programs.sending import COMMAND, record_requests
from providers.programs import asking, elsewhere  # noqa: F401
from providers.services import ending, mistral_error
from providers.wires import ChatWire, MessagesWire, ResponsesWire, Said

import simledger
from simledger import Stopped

STREAMED_CHAT = ("chat/completions", ChatWire.body | {"stream": True})
STREAMED_RESPONSE = ("responses", ResponsesWire.body | {"stream": True})


def streamed(*deltas):
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    return Stream([*sse({"choices": [choice]} for choice in choices), "data: [DONE]\n\n"])


def in_turn(*replies):
    waiting = list(replies)
    return lambda request: waiting.pop(0)


def tool_delta(name=None, arguments="", **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}} | fields]}


@pytest.mark.parametrize("status", [408, 429, 502, 503, 529])
@pytest.mark.parametrize("words", ["image input", "maximum context length", "invalid api key"])
def test_a_status_that_will_pass_outranks_the_prose(serve, status, words):
    server = serve(in_turn(error(status, f"The {words} service is busy."), "yes"))
    run = simledger.record(asking("Hi."), model="m", base_url=server.url)
    assert run.results["result"] == ["yes"]


def test_streamed_tool_calls_are_told_apart_by_their_ids(serve):
    replies = [
        streamed(
            tool_delta("weather", '{"a":1}', index=0, id="x"),
            tool_delta("weather", '{"a":2}', index=0, id="y"),
        ),
        streamed(tool_delta("look", '{"a"', index=0, id="x"), tool_delta("look", ":3}", index=0)),
        streamed(
            tool_delta("look", '{"a"', index=0, id="x"), tool_delta(None, ":4}", index=0, id="z")
        ),
        streamed(tool_delta("look", '{"a":5}'), tool_delta("look", '{"a":6}')),
    ]
    run, _ = record_requests([STREAMED_CHAT] * 4, serve(in_turn(*replies)))
    found = [
        [
            (call["function"]["name"], json.loads(call["function"]["arguments"])["a"])
            for call in calls
        ]
        for calls in (row["tool_calls"] for row in run.sql("FROM calls ORDER BY seq"))
    ]
    looks = [[("look", 3)], [("look", 4)], [("look", 5), ("look", 6)]]
    assert found == [[("weather", 1), ("weather", 2)], *looks]


def test_a_streams_text_and_reasoning_are_found_wherever_they_are(serve):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = streamed(
        {"content": [thinking]}, {"content": [{"type": "text", "text": "Ye"}]}, {"content": "s."}
    )
    wire = ResponsesWire(None)
    whole = wire.whole(Said("Yes.", "Hm."), "m")
    emptied = wire.stream(whole, whole | {"output": []})
    thought = {"type": "response.reasoning_summary_text.delta", "delta": "Hm."}
    only_deltas = [*sse([thought]), *(part for part in emptied if "output_item" not in part)]
    server = serve(in_turn(parts, Stream(emptied), Stream(only_deltas)))
    run, _ = record_requests([STREAMED_CHAT, STREAMED_RESPONSE, STREAMED_RESPONSE], server)
    assert (
        run.sql("SELECT reply, reasoning FROM calls") == [{"reply": "Yes.", "reasoning": "Hm."}] * 3
    )


def test_a_custom_tool_call_and_every_choice_reach_sql(serve):
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "shell", "input": "ls"}
    both = [
        {"index": n, "message": {"content": text}, "finish_reason": "stop"}
        for n, text in enumerate("ab")
    ]
    chunks = ({"choices": [choice | {"delta": choice["message"]}]} for choice in reversed(both))
    server = serve(
        in_turn(
            Response(ResponsesWire(None).whole(Said(), "m") | {"output": [custom]}),
            Response({"choices": both}),
            Stream(sse(chunks)),
        )
    )
    two = ChatWire.body | {"n": 2}
    requests = [("responses", {"input": "Go."}), ("chat/completions", two)]
    run, _ = record_requests([*requests, ("chat/completions", two | {"stream": True})], server)
    first, *others = run.sql("SELECT tool_calls, choices FROM calls ORDER BY seq")
    assert first["tool_calls"][0]["custom"] == {"name": "shell", "input": "ls"}
    assert [row["choices"] for row in (first, *others)] == [[""], ["a", "b"], ["a", "b"]]
    simledger.replay(run, command=COMMAND)


@pytest.mark.parametrize("indices", [[0, 1, 0], [0, 1], [1, 2, 3]])
def test_embeddings_that_cannot_be_matched_to_their_texts_are_refused(serve, indices):
    data = [{"index": index, "embedding": [1.0]} for index in indices]
    server = serve(lambda request: Response({"data": data}))
    with pytest.raises(Stopped, match=re.escape(str(indices))):
        record_requests([("embeddings", {"input": list("abc")})], server, name="a")
    assert not simledger.load("a").seqs("text.embedded")


def failing_midway(code):
    wire = ResponsesWire(None)
    whole = wire.whole(Said("I was say"), "m")
    return Stream(
        wire.stream(whole | {"status": "failed", "error": {"code": code, "message": "No."}})
    )


@pytest.mark.parametrize("code", ["bio_policy", "misalignment_policy_violation", "invalid_prompt"])
def test_a_policy_failure_inside_a_stream_is_a_refusal_that_is_billed(serve, code):
    reply = failing_midway(code)
    run, got = record_requests(
        [STREAMED_RESPONSE], serve(in_turn(reply)), prices={"small": (1, 10)}
    )
    assert run.sql("SELECT outcome, cost FROM calls") == [{"outcome": "refused", "cost": 0.0004}]
    assert got == ["".join(reply.parts)]


def test_any_other_failure_inside_a_stream_can_be_rejected(serve):
    server = serve(lambda request: failing_midway("data_residency_mismatch"))
    with pytest.raises(Stopped, match="had read a part") as stop:
        record_requests([STREAMED_RESPONSE], server, name="a")
    [label] = [each.value for each in stop.value.remedies if each.name == "reject"]
    run = simledger.resume("a", command=COMMAND, base_url=server.url, reject=label)
    assert run.sql("SELECT outcome FROM calls") == [{"outcome": "rejected"}]


@pytest.mark.parametrize(
    ("reason", "outcome"),
    [
        ("compaction", "truncated"),
        ("pause_turn", "truncated"),
        ("reasoning_deadline_exceeded", "truncated"),
        ("schema_enforcement_failed", "invalid"),
    ],
)
def test_the_sdks_finish_reasons_are_outcomes(serve, reason, outcome):
    server = serve(lambda request: ending(reason))
    run = simledger.record(asking("Hi.", attempts=1), model="m", base_url=server.url)
    assert run.results["result"] == [outcome]


def test_a_compacted_conversation_is_not_taken_for_a_dropped_prompt(serve):
    whole = MessagesWire(None).whole(Said("Yes."), "m")
    whole["usage"]["input_tokens"] = 2000
    long = {"role": "user", "content": "The harbour was quiet. " * 5000}
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "Quiet."}]}
    requests = [
        ("messages", {"messages": [long], "context_management": {"edits": []}}),
        ("messages", {"messages": [long, summary, {"role": "user", "content": "And?"}]}),
    ]
    run, _ = record_requests(requests, server := serve(lambda request: Response(whole)))
    assert (run.sql("SELECT outcome FROM calls"), len(server.requests)) == (
        [{"outcome": "ok"}] * 2,
        2,
    )


def test_a_stream_that_fails_after_only_a_keep_alive_is_retried(serve):
    broken = Stream([": PROCESSING\n\n", *sse([{"error": {"code": 502, "message": "Host down"}}])])
    whole = streamed({"content": "Yes."})
    whole.parts.insert(0, ": PROCESSING\n\n")
    run, got = record_requests([STREAMED_CHAT], serve(in_turn(broken, whole)))
    assert (run.sql("SELECT reply FROM calls"), got) == (
        [{"reply": "Yes."}],
        ["".join(whole.parts)],
    )


def test_anthropics_spend_limit_stops_the_run_at_once(serve):
    details = {"error_code": "enforced_spend_limit_reached"}
    server = serve(lambda request: error(429, "Paused.", type="rate_limit_error", details=details))
    with pytest.raises(Stopped, match="quota is spent"):
        simledger.record(asking("Hi."), model="m", base_url=server.url)
    assert len(server.requests) == 1


def test_the_stream_options_that_a_budget_added_are_taken_back(serve):
    fault = {"type": "extra_forbidden", "loc": ["body", "stream_options"]}
    refusal = mistral_error(422, {"detail": [fault | {"msg": "Extra inputs are not permitted"}]})
    server = serve(lambda r: refusal if "stream_options" in r else streamed({"content": "Yes."}))
    request = (STREAMED_CHAT[0], STREAMED_CHAT[1] | {"max_tokens": 9})
    run, _ = record_requests([request] * 2, server, budget=1, prices={"small": (1, 1)})
    shown = run.sql("SELECT reply, adaptations FROM calls")
    assert shown == [{"reply": "Yes.", "adaptations": ["no stream_options"]}] * 2
    assert len(server.requests) == 3


def test_a_reply_cannot_be_replaced_in_a_conversation_that_the_provider_keeps(serve):
    server = serve(ResponsesWire(lambda request: Said("Yes.")))
    bodies = [{"input": "One."}, {"input": "Two.", "previous_response_id": "the last"}]
    run, _ = record_requests([("responses", body) for body in bodies], server)
    first, last = run.seqs("llm.called")
    options = {"reply": "No.", "command": COMMAND, "base_url": server.url}
    with pytest.raises(simledger.BadInput, match="previous_response_id"):
        simledger.what_if(run, first, **options)
    assert simledger.what_if(run, last, **options).new == 0
    assert len(server.requests) == 2


def test_retries_warnings_and_stops_are_kept_beside_the_log(serve, capsys):
    refusal = error(400, "Unrecognized request argument supplied: seed")
    server = serve(in_turn(error(503, "Busy\x1b[2J."), refusal, completion("yes")))
    with pytest.raises(simledger.OverBudget):
        simledger.record(
            asking("A.", "B."), name="a", model="m", base_url=server.url, max_calls=1, concurrency=1
        )
    lines = list(map(json.loads, Path("runs/a/diagnostics.jsonl").read_text().splitlines()))
    kinds = [(line["event"], line["level"]) for line in lines]
    assert kinds == [("retry", "warning"), ("adaptation", "warning"), ("stop", "error")]
    assert (lines[0]["attempt"], lines[0]["timestamp"][:2]) == (1, "20")
    assert "answered 503: Busy\\x1b[2J." in capsys.readouterr().err
