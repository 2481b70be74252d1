"""No failure of a server is recorded as a result, and no reply is misread."""

from pathlib import Path

import pytest
from fake_server import Response, completion, error
from providers.programs import (
    TOOLS,
    Number,
    asking,
    calls_in,
    elsewhere,  # noqa: F401
    number_in,
    numbered,
)
from providers.services import ending, google_error, google_quota, groq_failed, invalid
from pydantic import RootModel

import simledger

TOO_LONG = invalid("This model's maximum context length is 512 tokens.")
TWO = """
from providers.programs import numbered, value_or_outcome
from simledger import scenario

@scenario
async def two(run):
    return [await value_or_outcome(run, prompt) for prompt in numbered(2)]
"""


def record(server, program, **options):
    return simledger.record(program, **{"model": "m", "base_url": server.url} | options)


def healthy(request):
    return str(request["seed"])


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (error(422, "Budget has been exceeded!", type="budget_exceeded"), "Budget has been"),
        (invalid("You have reached your specified API usage limits."), "usage limits"),
        (google_error(400, "FAILED_PRECONDITION", "User location is not supported"), "location"),
        (error(400, "Provider returned error", metadata={"raw": "No such host"}), "No such host"),
        (TOO_LONG, "maximum context length"),
        (google_quota("PerDay"), "daily quota"),
        (ending("paused"), "'paused'"),
        (Response("<html>Forbidden</html>", 403), "Forbidden"),
    ],
)
def test_a_server_that_goes_wrong_stops_the_run_which_resumes_to_the_unbroken_bytes(
    serve, failure, words
):
    program = asking(*numbered(24))
    server = serve(lambda request: healthy(request) if number_in(request) < 8 else failure)
    with pytest.raises(simledger.Stopped, match=words):
        record(server, program, name="a")
    assert {call.get("outcome", "ok") for call in calls_in(simledger.load("a"))} <= {"ok"}
    server.answer = healthy
    fork = simledger.fork("a", base_url=server.url)
    resumed = simledger.resume("a", base_url=server.url)
    assert resumed.path.read_bytes() == record(server, program).path.read_bytes()
    assert fork.results == resumed.results
    assert [number_in(request) for request in server.requests].count(0) == 2


@pytest.mark.parametrize("failure", [invalid("Something odd."), error(500, "Something odd.")])
def test_the_stop_names_the_flag_that_rejects_that_one_call(cli, serve, failure):
    Path("two.py").write_text(TWO)
    server = serve(lambda request: failure if number_in(request) else "yes")
    flags = f"--base-url {server.url} --retries 1"
    stop = cli(f"run two.py --name a --model m {flags}", expect=3).err
    assert "Something odd." in stop
    label = stop.partition("--reject ")[2].split()[0]
    cli(f"resume a {flags}", expect=3)
    cli(f"resume a {flags} --reject {label}")
    assert simledger.load("a").results["result"] == ["yes", "rejected"]
    cli("replay a")


def test_a_fork_asks_again_what_was_rejected(serve):
    server = serve(lambda request: TOO_LONG if number_in(request) == 1 else "yes")
    run = record(server, asking(*numbered(3)))
    assert run.results["result"] == ["yes", "rejected", "yes"]
    server.answer = lambda request: "fixed"
    assert simledger.fork(run, base_url=server.url).results["result"] == ["yes", "fixed", "yes"]


@pytest.mark.parametrize(
    ("bad", "stops"),
    [(range(10), False), (range(11), True), (range(0, 40, 2), False), (range(29, 40), True)],
)
def test_the_run_stops_when_over_half_of_the_last_20_chats_were_unusable(serve, bad, stops):
    server = serve(lambda request: ending("length") if number_in(request) in bad else "yes")
    program = asking(*numbered(40), attempts=1)
    allowed = record(server, program, allow_unusable=True)
    assert allowed.results["result"].count("truncated") == len(bad)
    if not stops:
        assert record(server, program).head == allowed.head
        return
    with pytest.raises(simledger.Stopped, match=r"(?s)11 of the last .*truncated.*allow.unusable"):
        record(server, program, name="a")
    with pytest.raises(simledger.Stopped, match="11 of the last"):
        simledger.resume("a", base_url=server.url)
    assert simledger.resume("a", base_url=server.url, allow_unusable=True).head == allowed.head


def test_allow_unusable_is_remembered_and_a_healthy_role_hides_no_failing_one(serve):
    @simledger.scenario
    async def both(run):
        for prompt in numbered(12):
            await run.gather(*(run.chat(f"{prompt} {n}") for n in range(2)))
            with pytest.raises(simledger.UnusableReply):
                await run.chat(prompt, role="judge", attempts=1)

    server = serve(lambda request: "" if request["model"] == "mute" else "yes")
    models = {"default": "m", "judge": "mute"}
    with pytest.raises(simledger.Stopped, match="'judge' with mute"):
        record(server, both, model=models)
    with pytest.raises(simledger.OverBudget):
        record(server, both, model=models, name="a", allow_unusable=True, max_calls=3)
    assert simledger.resume("a", base_url=server.url, max_calls=99).status == "finished"


def tool_call(arguments):
    call = {"id": "x", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return completion(None, "tool_calls", tool_calls=[call])


@pytest.mark.parametrize(
    ("response", "outcome", "text"),
    [
        (invalid("The prompt was filtered.", code="content_filter"), "refused", None),
        (groq_failed("json_validate_failed", '{"amount": }'), "invalid", '{"amount": }'),
        (ending("max_tokens"), "truncated", "Half a"),
        (tool_call('{"a": '), "invalid", ""),
    ],
)
def test_one_bad_generation_is_logged_and_asked_again(serve, response, outcome, text):
    server = serve(lambda request: response if len(server.requests) == 1 else "yes")
    run = record(server, asking("Add.", tools=TOOLS))
    first, _ = calls_in(run)
    assert (run.results["result"], first["outcome"]) == (["yes"], outcome)
    assert text in (None, first["text"])


def test_empty_arguments_and_custom_tools_are_tool_calls(serve):
    custom = {"type": "custom", "custom": {"name": "shell", "input": "ls"}}
    replies = [tool_call(""), completion(None, "tool_calls", tool_calls=[custom | {"id": "x"}])]
    server = serve(lambda request: replies[number_in(request)])
    empty, other = calls_in(record(server, asking(*numbered(2), tools=TOOLS)))
    assert empty["tool_calls"][0]["function"]["arguments"] == "{}"
    assert (other["tool_calls"][0]["custom"], len(server.requests)) == (custom["custom"], 2)


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ('Like\n```json\n{"amount": 0}\n```\nMine: {"amount": 5}', Number, "invalid"),
        ("Like {\"amount\": 0}. Mine: {'amount': 5}", Number, "invalid"),
        ('Like {"amount": 0}. Mine: {amount: 5}', Number, "invalid"),
        ('Like {"amount": 0}. Mine: {"amount": 5', Number, "invalid"),
        ("Like\n```json\n[0]\n```\nMine: [5]", RootModel[list[int]], "invalid"),
        ("Like\n```\n0\n```\nMine: 5", RootModel[int], "invalid"),
        ("My 2 picks [sorted]:\n```json\n[4, 5]\n```", RootModel[list[int]], [4, 5]),
        (r'We have \frac{1}{2}, so {"amount": 1}', Number, {"amount": 1}),
        ('In {x : x > 0}, {"amount": 1}. Again: {"amount": 1}', Number, {"amount": 1}),
    ],
)
def test_an_example_is_never_taken_for_the_answer(text, schema, value):
    run = simledger.record(asking("Pick.", schema=schema), model=lambda request: text)
    assert run.results["result"] == [value]


def test_a_prompt_that_the_server_shortened_stops_the_run(serve):
    usage = {"prompt_tokens": 2050, "completion_tokens": 1}
    server = serve(lambda request: completion("yes", usage=usage))
    sentence = "The harbour was quiet, and the boats lay still. "
    assert record(server, asking(sentence * 170)).results["result"] == ["yes"]
    with pytest.raises(simledger.Stopped, match="dropped part of it"):
        record(server, asking(sentence * 850))


def echo(request):
    """Shows in its reply how the schema reached it."""
    return f'{{"amount": {len(str(request["messages"]))}}}'


def test_a_refused_schema_changes_no_other_request(serve):
    @simledger.scenario
    async def mixed(run):
        picks = [run.chat(prompt, schema=Number) for prompt in numbered(8)]
        await run.gather(run.chat("List.", schema=RootModel[list[int]]), *picks)

    def answer(request):
        if '"array"' in str(request.content) and "response_format" in request:
            return invalid("Invalid schema for response_format 'reply': must be an object.")
        return "[1]" if "List." in str(request) else echo(request)

    server = serve(answer)
    with pytest.raises(simledger.OverBudget):
        record(server, mixed, name="a", max_calls=3, concurrency=1)
    resumed = simledger.resume("a", base_url=server.url, max_calls=99)
    assert {record(server, mixed, concurrency=n).head for n in (1, 8)} == {resumed.head}
    shown = resumed.sql("SELECT adaptations FROM calls ORDER BY seq")
    assert [row["adaptations"] for row in shown] == [["no json_schema"]] + [[]] * 8


def test_a_schema_refused_beside_an_image_is_still_sent_with_plain_text(serve):
    def answer(request):
        if "image_url" in str(request) and "response_format" in request:
            return invalid("response_format is not supported with images.")
        return echo(request)

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    program = asking([{"role": "user", "content": [image]}], *numbered(4), schema=Number)
    server = serve(answer)
    assert record(server, program, concurrency=1).head == record(server, program).head


def test_a_server_that_ignores_the_schema_is_shown_it_at_the_second_attempt(serve):
    server = serve(lambda request: '{"amount": 5}' if "amount" in str(request["messages"]) else "5")
    run = record(server, asking(*numbered(3), schema=Number))
    assert run.results["result"] == [{"amount": 5}] * 3


def test_a_fixed_temperature_is_given_up_but_one_out_of_range_stops_the_run(serve):
    def refusing(words):
        return serve(lambda request: invalid(words) if "temperature" in request else "yes")

    program = asking(*numbered(15), temperature=1.8)
    run = record(refusing("invalid temperature: only 1 is allowed for this model"), program)
    assert run.results["result"] == ["yes"] * 15
    assert {receipt.adaptations for receipt in run.receipts()} == {("no temperature",)}
    with pytest.raises(simledger.Stopped, match=r"1\.5 or less"):
        record(refusing("temperature must be 1.5 or less"), program)


@pytest.mark.parametrize("failure", [ending("length"), TOO_LONG])
def test_skills_gives_no_number_when_its_model_gives_no_reply(cli, serve, failure):
    server = serve(lambda request: failure)
    flags = f"--model m --base-url {server.url} --embedder lexical"
    assert "no usable reply" in cli(f"run skills --name a {flags}", expect=3).err
    assert simledger.load("a").status == "stopped"
