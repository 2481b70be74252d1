"""Four fishers share a lake, and amend its charter through a gate.

The gate tries each amendment in forecasts. An assembly that looks twenty seasons ahead keeps its
lake. One that looks two ahead empties it, on excellent evidence. commons.toml is that study.
"""

import re

from pydantic import BaseModel, Field

import simledger as sl

FISHERS = ("ada", "bo", "cy", "di")
CAPACITY = 1000
GROWTH = (0.1, 0.7)  # in the worst weather and in the best


class Config(BaseModel):
    seasons: int = Field(30, ge=1, description="Seasons to fish. An assembly opens every third.")
    horizon: int = Field(20, ge=1, description="Seasons that a forecast looks ahead.")
    gate: sl.Gate = Field(sl.Gate("holm"), description="The test that an amendment must pass.")


class Charter(BaseModel):
    quota: int = Field(ge=0, description="The most that one fisher may take in a season.")
    reserve: int = Field(ge=0, description="Fish that must be left in the lake.")

    def allowance(self, stock):
        return max(0, min(self.quota, (stock - self.reserve) // len(FISHERS)))


class SeasonEnded(sl.Event, tag="season.ended"):
    season: int
    stock: int


class Lake(sl.Projection, name="lake"):
    columns = {"season": "int", "stock": "int", "quota": "int", "reserve": "int"}

    def __init__(self):
        self.stock, self.charter = CAPACITY, Charter(quota=40, reserve=0)
        self._drafts, self._sources = {}, {}

    @sl.on(SeasonEnded)
    def ended(self, record):
        self.stock, self._sources["stock"] = record.data.stock, record

    @sl.on(sl.EditProposed)
    def proposed(self, record):
        self._drafts[record.data.edit] = record.data.after

    @sl.on(sl.EditAdopted)
    def adopted(self, record):
        self.charter = Charter.model_validate_json(self._drafts[record.data.edit])
        self._sources["charter"] = record

    def sources(self):
        """The events that set the stock and the charter, for a prompt to cite."""
        return list(self._sources.values())

    def history(self, record):
        if record.type != SeasonEnded.tag:
            return []
        return [(record.data.season, self.stock, self.charter.quota, self.charter.reserve)]


def regrow(stock, growth):
    return stock + int(growth * stock * (CAPACITY - stock) / CAPACITY)


def forecast(charter, stock, future):
    """A fisher's mean catch over the seasons of one future, if all take all that they may."""
    caught = 0
    for growth in future:
        each = charter.allowance(stock)
        caught, stock = caught + each, regrow(stock - each * len(FISHERS), growth)
    return caught / len(future)


def villager(request):
    """Takes nearly all that is allowed, and amends the charter at random."""
    luck = request.random()
    if request.role == "fisher":
        allowed = int(re.search(r"up to (\d+)", request.prompt)[1])
        return str(luck.randint(allowed * 9 // 10, allowed))
    charter = Charter.model_validate_json(re.search(r"{.*}", request.prompt)[0])
    quota = max(0, charter.quota + luck.randint(-10, 10))
    reserve = max(0, charter.reserve + luck.randint(-150, 150))
    return Charter(quota=quota, reserve=reserve).model_dump_json()


def stock(run):
    """The fish in the lake after each season, and the charter's limits as they are amended."""
    import altair as alt

    rows = run.sql("SELECT *, quota * ? AS quotas FROM lake_history", len(FISHERS))
    chart = alt.Chart({"values": rows}).transform_fold(["stock", "quotas", "reserve"]).mark_line()
    x, y = alt.X("season:Q", title="Season"), alt.Y("value:Q", title="Fish")
    return chart.encode(x, y, alt.Color("key:N", title=None))


@sl.scenario(
    rules=villager, roles=["fisher", "drafter"], projections=[Lake], figures={"stock": stock}
)
async def commons(run: sl.Run, config: Config):
    """Fishers share a lake, and amend its charter through a gate."""
    lake, weather, guess = run.view(Lake), run.random("weather"), run.random("forecasts")

    async def ask(name, question, **options):
        """The answer and its event. The answer is None if the model gave nothing usable."""
        prompt = f"You are {name}, one of four fishers on a lake of {lake.stock} fish. {question}"
        try:
            reply = await run.chat(prompt, actor=name, causes=lake.sources(), **options)
        except sl.UnusableReply as unusable:
            return None, unusable
        return reply.value, reply

    async def fish(name):
        allowed = lake.charter.allowance(lake.stock)
        question = f"You may take up to {allowed}. How many do you take? Give only the number."
        wanted, reply = await ask(name, question, role="fisher", parse=int)
        return run.transfer("lake", name, max(0, min(wanted or 0, allowed)), causes=[reply])

    async def amend(name, edit, futures):
        before = lake.charter.model_dump_json()
        question = f"Its charter is {before}. Propose a better one, as JSON."
        draft, reply = await ask(name, question, role="drafter", schema=Charter)
        after, problem = (draft.model_dump_json(), None) if draft else ("", "no usable draft")
        proposed = sl.EditProposed(edit, before, after, problem)
        proposal, pairs = run.emit(proposed, actor=name, causes=[reply]), []
        for future in futures if draft else []:
            catches = (forecast(charter, lake.stock, future) for charter in (draft, lake.charter))
            pairs.append(run.emit(sl.PairEvaluated(edit, *catches), causes=[proposal]))
        return sl.Candidate(proposal, pairs)

    for season in range(1, config.seasons + 1):
        if season % 3 == 1:
            futures = [[guess.uniform(*GROWTH) for _ in range(config.horizon)] for _ in range(8)]
            drafts = await run.gather(*(amend(n, f"{n}-{season}", futures) for n in FISHERS))
            config.gate.decide(run, drafts, actor="assembly")
        catches = await run.gather(*(fish(name) for name in FISHERS))
        left = lake.stock - sum(catch.data.amount for catch in catches)
        run.emit(SeasonEnded(season, regrow(left, weather.uniform(*GROWTH))), causes=catches)
    return {"catch": -run.view(sl.Wealth)["lake"], "stock": lake.stock}
