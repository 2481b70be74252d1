"""Hands cells to a pool, within the study's one budget and its one limit on calls in flight."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from fractions import Fraction

from simledger.engine.access import Access, Meter
from simledger.events.errors import SimledgerError
from simledger.studies.allowances import Amount, Purse
from simledger.studies.manifest import Account, Cell, StudyFolder
from simledger.studies.orders import Order, Outcome
from simledger.studies.planning import Plan
from simledger.studies.pools import INTERRUPTED, MAX_WORKERS, Pool

_TICK_S = 0.1
_MAX_LOSSES = 3  # a cell that loses this many workers is probably what kills them
_MAX_STOPS_IN_A_ROW = 3  # of one model's cells, before its server is taken to be down


@dataclass
class Progress:
    cells: int
    finished: int
    unfinished: int = 0  # failed, or stopped for this sweep
    running: int = 0
    calls: int = 0
    usd: float = 0.0


@dataclass
class _Sitting:
    cell: Cell
    loan: Amount
    concurrency: int
    appetite: Fraction
    had_all_it_could: bool  # its loan was as large as the open seats allowed
    was_alone: bool
    meter: Meter | None = None

    def note(self, meter: Meter) -> None:
        self.meter = meter


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        folder: StudyFolder,
        account: Account,
        purse: Purse,
        pool: Pool,
        access: Access,
        switch_endpoint: bool,
    ) -> None:
        self._plan, self._folder, self._account, self._purse = plan, folder, account, purse
        self._pool, self._access, self._switch_endpoint = pool, access, switch_endpoint
        self._uses_a_server = any(setup.served for setup in plan.setups.values())
        self._waiting: deque[Cell] = deque()
        self._running: dict[Future[Outcome], _Sitting] = {}
        self._max_running = MAX_WORKERS
        # The part of what is left that a cell is lent. Small, as a lost worker takes it along.
        self._appetite = Fraction(2, len(plan.manifest.cells))
        self._losses: Counter[str] = Counter()
        self._stops: Counter[str] = Counter()
        self._halt: str | None = None

    def run(
        self, cells: Iterable[Cell], progress: Progress, show: Callable[[Progress], None]
    ) -> str | None:
        """Give each cell its turn. Returns why the study stopped short, if it did."""
        self._waiting.extend(cells)
        self._progress = progress
        try:
            while self._running or (self._waiting and not self._halt):
                try:
                    self._hand_out()
                    show(self._tally())
                    self._collect()
                except KeyboardInterrupt:
                    if self._halt == INTERRUPTED.problem:  # a second Ctrl-C will not wait
                        self._pool.kill()
                        break
                    self._halt = INTERRUPTED.problem
                    self._pool.stop()
        finally:
            self._write_account()
        show(self._tally())
        return self._halt

    def _hand_out(self) -> None:
        while self._waiting and not self._halt:
            in_flight = sum(sitting.concurrency for sitting in self._running.values())
            spare = self._access.concurrency - in_flight
            seats = min(self._pool.size(), self._max_running) - len(self._running)
            seats = min(seats, len(self._waiting), spare if self._uses_a_server else seats)
            if seats < 1:
                return
            even = Fraction(1, seats)
            sitting = _Sitting(
                self._waiting.popleft(),
                self._purse.lend(min(even, self._appetite)),
                max(spare // seats, 1),
                self._appetite,
                had_all_it_could=self._appetite >= even,
                was_alone=seats == 1 and not self._running,
            )
            if self._pool.is_remote and any(sitting.loan):
                self._write_account()  # first, in case this process dies while the loan is away
            self._running[self._pool.submit(self._order_for(sitting), sitting.note)] = sitting

    def _order_for(self, sitting: _Sitting) -> Order:
        cell = sitting.cell
        max_calls, budget = self._purse.limits(cell.run, sitting.loan)
        access = replace(
            self._access, concurrency=sitting.concurrency, max_calls=max_calls, budget=budget
        )
        store = self._folder.store.path
        return Order(self._plan.setup_of(cell), store, cell.run, access, self._switch_endpoint)

    def _collect(self) -> None:
        # With no cell running, as while a cluster has no worker, this only waits.
        done, _ = wait(self._running or [Future()], _TICK_S, FIRST_COMPLETED)
        for future in done:
            sitting, outcome = self._running.pop(future), future.result()
            is_unaccounted = self._pool.is_remote and outcome.kind in ("lost", "refused")
            if sitting.cell.run in self._folder.store:
                try:
                    charged = self._folder.store.open(sitting.cell.run).charged
                    self._purse.charge(sitting.cell.run, charged)
                except SimledgerError:
                    is_unaccounted = True
            self._purse.take_back(sitting.loan, may_be_spent=is_unaccounted)
            self._react(sitting, outcome)

    def _react(self, sitting: _Sitting, outcome: Outcome) -> None:
        cell = sitting.cell
        self._account.problems.pop(cell.run, None)
        self._losses[cell.run] += outcome.kind == "lost"
        is_limited = (self._account.max_calls, self._account.budget) != (None, None)
        if outcome.kind == "over budget" and is_limited:
            self._lend_more(sitting)
        elif outcome.kind == "unsent":
            self._halt = self._halt or outcome.problem
        elif outcome.kind == "lost" and self._losses[cell.run] < _MAX_LOSSES:
            self._waiting.appendleft(cell)
        else:
            self._progress.finished += outcome.kind == "finished"
            self._progress.unfinished += outcome.kind != "finished"
            if outcome.problem:
                self._account.problems[cell.run] = outcome.problem
            self._watch_server(cell, outcome)

    def _lend_more(self, sitting: _Sitting) -> None:
        """Loans double, and then fewer cells share what is left, until one has had it all."""
        self._waiting.appendleft(sitting.cell)
        if not sitting.had_all_it_could:
            self._appetite = max(self._appetite, 2 * sitting.appetite)
        elif sitting.was_alone:
            self._halt = self._halt or self._purse.why_empty()
        else:
            self._max_running = max(1, min(self._max_running - 1, len(self._running)))

    def _watch_server(self, cell: Cell, outcome: Outcome) -> None:
        """A refused key would stop a thousand cells, one by one. Other models' cells go on."""
        served = self._plan.setups[cell.condition].served
        model = str(served)
        self._stops[model] = self._stops[model] + 1 if outcome.kind == "stopped" else 0
        if served and self._stops[model] >= _MAX_STOPS_IN_A_ROW:
            setups = self._plan.setups
            self._waiting = deque(c for c in self._waiting if setups[c.condition].served != served)

    def _tally(self) -> Progress:
        spent = self._purse.spent
        for sitting in self._running.values():
            if meter := sitting.meter:
                now = Amount.of(meter.calls, meter.usd)
                before = self._purse.charged(sitting.cell.run)
                spent = spent.plus(Amount(*map(max, now, before))).plus(before, -1)
        return replace(self._progress, running=len(self._running), calls=spent.calls, usd=spent.usd)

    def _write_account(self) -> None:
        away = self._purse.away if self._pool.is_remote else self._purse.forfeited
        self._account.away_calls, self._account.away_usd = away.calls, away.usd
        self._folder.write(self._account)
