"""Who spoke, what each call quotes, and the paths that `trace` follows through them."""

import json
import re
import sys
import tarfile
from pathlib import Path

import pytest
from fake_server import Response

import simledger
from simledger import Event, LlmCalled

ROOT = Path(__file__).parent.parent
NEWS = "The old bridge over the river is cracked, and carts must use the ford."
MORE = "Nobody has told the miller yet. He will not be pleased about the delay to his flour."


def talk(*turns):
    """Each turn is an actor, a prompt and a reply. Gives the run and its calls' seqs."""
    replies = (turn[2] for turn in turns)

    @simledger.scenario(rules=lambda request: next(replies))
    async def scripted(run):
        for actor, prompt, _ in turns:
            await run.chat(prompt, actor=actor)

    run = simledger.record(scripted)
    return run, list(run.seqs(LlmCalled.tag))


def links(run):
    return [tuple(row.values()) for row in run.sql("SELECT source, target FROM flows ORDER BY ALL")]


@pytest.mark.parametrize(
    ("reply", "shown", "text"),
    [
        (NEWS, NEWS, NEWS),
        (f"{NEWS} {MORE}", MORE[:31], MORE[:30]),
        (f"{NEWS} {MORE}", NEWS[:41], "The old bridge over the river is cracked"),
        (f"{NEWS} {MORE}", f"{NEWS} {MORE}"[15:-13], f"{NEWS} {MORE}"[15:-14]),
        (json.dumps({"thought": MORE, "say": "Use the ford."}), "Use the ford.", "Use the ford."),
        (f"```json\n{json.dumps({'say': NEWS})}\n```", NEWS, NEWS),
        (NEWS, NEWS.replace(" ", "\n   "), NEWS),
        ('Café "Zoë"\nis shut', json.dumps(['Café "Zoë"\nis shut']), 'Café "Zoë"\nis shut'),
        (
            "古い橋にひびが入っています。",
            "彼は古い橋にひびが入っていますと言った",
            "古い橋にひびが入っています。",
        ),
        ("zx81", "zx81", "zx81"),
    ],
)
def test_a_quotation_is_found_in_each_of_its_forms(reply, shown, text):
    run, (first, second) = talk(
        ("ada", "Any news?", reply), ("bo", f"Heard: {shown} Reply.", "Oh.")
    )
    ends = {"source": first, "target": second, "source_actor": "ada", "target_actor": "bo"}
    rest = {"text": text, "kind": "quote", "candidates": []}
    assert run.sql("FROM flows") == [{"run": run.name} | ends | rest]


@pytest.mark.parametrize(
    ("reply", "later"),
    [
        (f"Understood. {NEWS}", f"Day 2. {NEWS}"),
        (NEWS, f"Day 2. {NEWS}"),
        ("2", "Day 2."),
        (MORE, "The miller does not know, and the late flour will annoy him."),
        (MORE, "Nobody has told the miller yet about the price of his new sacks."),
        (MORE, "The king will not be pleased about the rain."),
    ],
    ids=[
        "instructions",
        "an echo",
        "a number",
        "a paraphrase",
        "a shared opening",
        "a stock phrase",
    ],
)
def test_what_is_no_quotation(reply, later):
    run, _ = talk(("ada", f"Day 1. {NEWS}", reply), ("bo", later, "Oh."))
    assert links(run) == []


def test_words_that_a_reply_passes_on_are_that_replys_and_not_also_their_authors():
    relayed = f"Listen to this. {NEWS}"
    run, (a, b, c) = talk(("a", "News?", NEWS), ("b", NEWS, relayed), ("c", f"Hm: {relayed}", "Oh"))
    assert links(run) == [(a, b), (b, c)]


def test_of_replies_that_fit_equally_none_is_picked_unless_the_prompt_names_its_speaker():
    same = [("ada", "News?", NEWS), ("bo", "And you?", NEWS)]
    asked = [("cy", f"Someone said: {NEWS}", "Oh."), ("di", f"Bo said: {NEWS}", "Ah.")]
    run, (ada, bo, cy, di) = talk(*same, *asked)
    rows = run.sql("SELECT source, source_actor, target, candidates FROM flows ORDER BY target")
    assert [tuple(row.values()) for row in rows] == [
        (None, None, cy, [ada, bo]),
        (bo, "bo", di, []),
    ]
    lost = simledger.trace(run, "cy")
    assert lost.path == []
    assert "fit equally" in lost.note


class Noted(Event, tag="news.noted"):
    pass


def test_causes_carry_a_paraphrase_and_a_tool_does_not_hide_whose_words_it_returns():
    @simledger.scenario(rules=lambda request: NEWS if "News" in request.prompt else "Oh.")
    async def board(run):
        said = await run.chat("News?", actor="ada")
        await run.chat("A bridge broke.", actor="bo", causes=[run.emit(Noted(), causes=[said])])
        posts = await run.effect(lambda: f"Posts of the day: {said.text}", actor="cy")
        await run.chat(posts.value, actor="cy")

    rows = simledger.record(board).sql("SELECT source_actor, target_actor, kind FROM flows")
    expected = [("ada", "bo", "cause"), ("ada", "cy", "quote"), ("cy", "cy", "quote")]
    assert sorted(tuple(row.values()) for row in rows) == expected


CHATTING = """
import json, os, urllib.request

def ask(messages):
    body = json.dumps({"model": "small", "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    reply = json.load(urllib.request.urlopen(urllib.request.Request(url, body, headers)))
    messages.append(reply["choices"][0]["message"])
    return messages[-1]["content"]

said, chats = "Begin.", [[{"role": "system", "content": f"Side {n}."}] for n in range(2)]
for turn in range(4):
    chats[turn % 2].append({"role": "user", "content": said})
    said = ask(chats[turn % 2])
ask([{"role": "tool", "tool_call_id": "1", "content": "It is 12 degrees."}])
"""


def test_a_program_that_names_no_one_has_its_conversations_for_speakers(serve, cli):
    Path("duet.py").write_text(CHATTING)
    server = serve(lambda request: f"This is my reply number {len(server.requests)}.")
    run = simledger.exec([sys.executable, "duet.py"], base_url=server.url, name="p")
    one, two, three, four, alone = run.seqs(LlmCalled.tag)
    left, right = (f"conversation-{one}", "conversation"), (f"conversation-{two}", "conversation")
    rows = run.sql("SELECT actor, actor_from FROM calls ORDER BY seq")
    assert [tuple(row.values()) for row in rows] == [left, right, left, right, (None, None)]
    calls = [one, two, three, four]
    expected = [(a, b) for a in calls for b in calls if a < b]
    assert links(run) == [*expected, (run.get(alone, LlmCalled).data.prompt, alone)]
    assert f"{left[0]} made 2 calls" in cli(f"why p {left[0]}").out
    assert cli(f"why p {four}").out.startswith(f"{right[0]} asked")


RESPONDING = """
from openai import OpenAI

ask, items = OpenAI().responses.create, [{"role": "user", "content": "Look it up."}]
items += [item.to_dict() for item in ask(model="small", input=items).output]
items.append({"type": "function_call_output", "call_id": "c1", "output": "It is 12 degrees."})
ask(model="small", input="Go on.", previous_response_id=ask(model="small", input=items).id)
"""


def test_a_conversation_is_followed_through_the_items_and_ids_of_the_responses_api(serve):
    def answer(request):
        call = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
        output = [{"type": "reasoning", "id": "rs_1", "summary": []}, call]
        id = f"resp_{len(server.requests)}"
        return Response({"id": id, "status": "completed", "output": output, "usage": None})

    Path("agent.py").write_text(RESPONDING)
    server = serve(answer)
    run = simledger.exec([sys.executable, "agent.py"], base_url=server.url)
    one, two, three = run.seqs(LlmCalled.tag)
    assert run.sql("SELECT DISTINCT actor FROM calls") == [{"actor": f"conversation-{one}"}]
    assert links(run) == [(one, two), (run.get(two, LlmCalled).data.prompt, two), (two, three)]


def test_the_rumour_is_traced_through_the_example_script(serve, cli):
    def gossip(request):
        prompt = request["messages"][0]["content"]
        is_told = "mill" in prompt and not prompt.startswith("You are Ben")
        return "They say that the mill will close." if is_told else "What fine weather we have."

    command = [sys.executable, str(ROOT / "examples/rumour.py")]
    run = simledger.exec(command, base_url=serve(gossip).url, name="r")
    assert run.sql("SELECT DISTINCT actor_from FROM calls") == [{"actor_from": "object"}]
    found = cli("trace r --to Hana --text MILL --format json").json
    assert [step["actor"] for step in found["path"]] == ["Ada", "Cleo", "Dov", "Eli", "Fay", "Hana"]
    assert (found["others"], len(found["path"][0]["candidates"])) == (1, 2)
    assert [s.actor for s in simledger.trace(run, "Eli", from_="Ben").path] == ["Ben", "Dov", "Eli"]
    assert "No path to Ada" in cli("trace r --to Ada").out


@pytest.fixture
def relay():
    return talk(
        ("ada", "News?", NEWS),
        ("bo", f"So: {NEWS}", "Take care <b>at the crossing</b>."),
        ("cy", f"Well: {NEWS}", MORE),
        ("77", f"{MORE} Take care <b>at the crossing</b>.", "Thanks."),
    )


def test_a_label_chooses_the_steps_that_a_trace_may_take(relay):
    run, (ada, bo, cy, last) = relay
    any_way = simledger.trace(run, "@77")
    assert ([step.seq for step in any_way.path], any_way.others) == ([ada, bo, last], 1)
    assert "&lt;b&gt;" in any_way._repr_html_()
    judge = simledger.Model(
        lambda request: "no" if "Take care" in request.prompt else "yes", name="j"
    )
    simledger.label(run, name="news", ask="Is it news?", choices=["yes", "no"], model=judge)
    labelled = simledger.trace(run, last, label="news=yes")
    assert ([step.seq for step in labelled.path], labelled.others) == ([ada, cy, last], 0)
    assert "model-labelled" in labelled.note


def test_why_names_what_a_call_quotes_and_whom_an_agent_heard_and_reached(relay):
    run, (ada, bo, cy, last) = relay

    def rows(subject, title):
        [section] = (s for s in simledger.why(run, subject).sections if s.title == title)
        return section.rows

    assert [(row["seq"], row["actor"]) for row in rows(last, "Quotes")] == [(bo, "bo"), (cy, "cy")]
    assert [(row["actor"], row["first seq"]) for row in rows("cy", "Heard from")] == [("ada", ada)]
    assert [row["actor"] for row in rows("ada", "Reached")] == ["bo", "cy"]
    assert [row["seq"] for row in rows("@77", "Events")] == [last]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trace RUN --to adda", "Did you mean 'ada'"),
        ("trace RUN --to 77", "no call.*write @77"),
        ("trace RUN --to bo --from bo", "two different"),
        ("trace RUN --to bo --text '('", "--text takes a regular expression"),
        ("trace RUN --to bo --label news", "NAME=VALUE"),
        ("trace RUN --to bo --label news=yes", "no label 'news'.*simledger label"),
        ("why RUN adda", "the agent 'ada'"),
    ],
)
def test_bad_input(relay, cli, arguments, message):
    assert re.search(message, cli(arguments.replace("RUN", relay[0].name), expect=2).err)


@pytest.mark.parametrize("format", [1, 2])
def test_logs_of_earlier_formats_have_flows(format):
    with tarfile.open(ROOT / f"tests/format{format}/store.tar.gz") as archive:
        archive.extractall("old", filter="data")
    store = next(Path("old").glob("**/events.jsonl")).parent.parent
    query = """SELECT count(*) AS n, count_if(flows.source >= flows.target) AS backwards
        FROM flows JOIN calls ON calls.run = flows.run AND calls.seq = flows.target"""
    [row] = simledger.sql(query, store=store)
    assert (row["n"] > 0, row["backwards"]) == (True, 0)
