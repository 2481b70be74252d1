"""A scenario with a little of everything that the pages show, and an editor who writes markup."""

from pydantic import BaseModel

from simledger import (
    Candidate,
    EditProposed,
    Gate,
    PairEvaluated,
    Projection,
    Run,
    on,
    scenario,
)

MARKUP = '<script>document.title = "ran"</script></textarea><img src=x onerror="alert(1)">'
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhg"
    "GAWjR9awAAAABJRU5ErkJggg=="
)


class Config(BaseModel):
    rounds: int = 4
    wage: int = 10


class Drafts(Projection, name="drafts"):
    columns = {"draft": "str"}

    def __init__(self):
        self.latest = {}

    @on(EditProposed)
    def proposed(self, record):
        self.latest[record.data.after] = record.data.edit

    def history(self, record):
        yield (record.data.after,)


def drafts(run):
    """How often each draft was proposed."""
    import altair as alt

    rows = run.sql("SELECT draft, count(*) AS times FROM drafts_history GROUP BY 1 ORDER BY 1")
    axis = alt.Y("draft:N", title="Draft", axis=alt.Axis(labelLimit=900))
    return alt.Chart({"values": rows}).mark_bar().encode(alt.X("times:Q", title="Times"), axis)


@scenario(rules=lambda request: MARKUP, projections=[Drafts], figures={"drafts": drafts})
async def workshop(run: Run, config: Config):
    """Edits of even rounds gain, and are adopted."""
    for round in range(config.rounds):
        words = {"type": "text", "text": f"Improve the motto, Émile, in round {round}."}
        picture = {"type": "image_url", "image_url": {"url": PIXEL}}
        reply = await run.chat([{"role": "user", "content": [words, picture]}], actor="editor")
        edit = f"edit-{round}"
        proposal = run.emit(EditProposed(edit, "Try.", reply.text), actor="ada", causes=[reply])
        trial = run.emit(PairEvaluated(edit, 2.0 - round % 2 * 2, 1.0), causes=[proposal])
        adopted = Gate("margin").decide(run, [Candidate(proposal, [trial])], actor="ada")
        run.transfer("house", "ada" if adopted else "bo", config.wage, causes=[trial])
    return {"paid": config.rounds * config.wage + run.seed}
