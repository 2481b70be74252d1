"""The commands that check and explain a run: replay, verify, why and diff."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from simledger import api
from simledger.cli import options as flags
from simledger.cli.displays import say_comparison, say_differences, say_explanation
from simledger.cli.options import Format, models_from
from simledger.cli.study_displays import say_audit
from simledger.cli.studying import study_called
from simledger.cli.terminal import progress, say, say_json, say_table
from simledger.events.errors import BadInput
from simledger.replay.store import Store
from simledger.studies import Study, replay_study, verify_study
from simledger.studies.audit import StudyAudit

RunOrStudy = Annotated[
    str, Argument(metavar="RUN", help="A run's name or path, or a study's name.")
]


def replay(
    run: RunOrStudy,
    scenario: flags.ScenarioFlag = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the log that it makes.")] = None,
    store: flags.StoreFlag = None,
    format: flags.FormatFlag = Format.TEXT,
) -> None:
    """Run the code again with no model, and compare every byte."""
    if study := study_called(run, store):
        if out:
            raise BadInput("--out writes one log. Name one of the study's runs.")
        with redirect_stdout(sys.stderr):
            audit = replay_study(study, scenario)
        _end_audit(study, audit, "replay to the same bytes, with no model called", format)
    with redirect_stdout(sys.stderr):
        replayed = api.replay(run, scenario, store=store, out=out)
    if format is Format.JSON:
        say_json(replayed.summary() | {"identical": True})
        return
    ending = ", down to its failure" if replayed.ending == "failed" else ""
    say(f"{replayed.name} replays to the same bytes{ending}, with no model called.", "bold green")
    say(f"{len(replayed):,} events, recorded with {replayed.models}\nhead {replayed.head}")


def verify(
    run: RunOrStudy,
    head: Annotated[str | None, Option(metavar="HASH", help="The head that it must have.")] = None,
    scenario: flags.ScenarioFlag = None,
    store: flags.StoreFlag = None,
    format: flags.FormatFlag = Format.TEXT,
) -> None:
    """Check a run's chain, ending and invariants."""
    if study := study_called(run, store):
        _end_audit(study, verify_study(study, head=head, scenario=scenario), "are sound", format)
    report = api.verify(run, head=head, scenario=scenario, store=store)
    if format is Format.JSON:
        say_json(report)
    else:
        say(
            f"{report.run} {'is sound' if report else 'FAILS'}.",
            "bold green" if report else "bold red",
        )
        rows = [{"status": c.status, "check": c.name, "detail": c.detail} for c in report.checks]
        say_table(rows, indent=2, header=False)
        say(f"head {report.head}")
    raise Exit(0 if report else 1)


@flags.asking_models
def why(
    options: dict[str, Any],
    run: flags.RunArgument,
    subject: Annotated[str, Argument(help="An event's seq, or an edit's or an agent's id.")],
    what_if: Annotated[
        bool, Option("--what-if", help="Fork with the decision reversed, and compare the results.")
    ] = False,
    name: flags.NameFlag = None,
    scenario: flags.ScenarioFlag = None,
    model: flags.ModelFlag = None,
    store: flags.StoreFlag = None,
    format: flags.FormatFlag = Format.TEXT,
) -> None:
    """Explain an event, an edit or an agent from the evidence."""
    recorded = api.load(run, store=store)
    explanation, other = api.why(recorded, subject, scenario=scenario), None
    if what_if and not explanation.disagreements:
        with progress() as show:
            options["progress"] = show
            other = api.what_if(
                recorded,
                subject,
                name=name,
                scenario=scenario,
                model=models_from(model),
                store=Store(store).path,
                **options,
            )
    if format is Format.JSON:
        fields = {field: getattr(explanation, field) for field in explanation.__struct_fields__}
        say_json(fields | ({"what_if": other} if other else {}))
    else:
        say_explanation(explanation)
        if other:
            say(f"\nWhat if: {other.reversal}", "bold")
            say(
                f"The fork {other.comparison.b} reused {other.reused:,} replies "
                f"and asked for {other.new:,}."
            )
            say_differences("Results", other.comparison.results, other.comparison)
            say(other.caveat)
    raise Exit(1 if explanation.disagreements else 0)


def diff(
    a: Annotated[str, Argument(help="A run.")],
    b: Annotated[str, Argument(help="Another run.")],
    scenario: flags.ScenarioFlag = None,
    store: flags.StoreFlag = None,
    format: flags.FormatFlag = Format.TEXT,
) -> None:
    """Show how two runs differ, and where they part."""
    comparison = api.diff(a, b, scenario=scenario, store=store)
    (say_json if format is Format.JSON else say_comparison)(comparison)


def _end_audit(study: Study, audit: StudyAudit, verdict: str, format: Format) -> NoReturn:
    if format is Format.JSON:
        say_json(audit)
    else:
        say_audit(study, audit, verdict)
    raise Exit(0 if audit else 1)
