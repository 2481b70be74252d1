"""Task files and scorers, for any scenario. `docs/tasks.md` is the manual.

    class Config(TaskSettings):                # tasks, test_tasks, scorer, the column settings
        pass

    @scenario(roles=("solver", "judge"))
    async def quiz(run: Run, config: Config):
        train, test = config.train_and_test(run.random("tasks"))
        reply = await run.chat(f"{test[0].prompt}\\n{FINAL_LINE}", role="solver", partial=True)
        result = await score(run, test[0], reply, role="solver")
        return {"score": result.value}

Call `train_and_test` from a validator of the settings too, so that a bad file is refused before
the run starts.

Reading:
    TaskSettings    the settings that name task files and say how to read them
    TaskFile        the type of a setting that names a table in any format that is read here
    Task, Item      a task, and one item of its rubric
    read_tasks      the tasks in a file's text
    split_tasks     training and held-out tasks
    fingerprint     a short hash by which a question is recognised

Scoring:
    score, Score    score a reply
    FINAL_LINE      the sentence that asks a model for an answer in the form that scorers look for
    RESTATE         the sentence that asks again, when a reply gives no single answer
    final_answer    the answer that a reply marks
    choose_scorer   give a task the scorer that suits its reference

Other tables:
    read_rows       the rows of a file
    read_table      the rows of a text, as `Row`s; with json_rows and refuse_duplicates
"""

from simledger.tasks.answers import final_answer
from simledger.tasks.files import TaskFile, read_rows
from simledger.tasks.reading import TaskSettings, read_tasks
from simledger.tasks.references import choose_scorer
from simledger.tasks.scoring import FINAL_LINE, RESTATE, Score, score
from simledger.tasks.tables import Row, json_rows, read_table, refuse_duplicates
from simledger.tasks.task import Item, Task, fingerprint, split_tasks

__all__ = [
    "FINAL_LINE",
    "RESTATE",
    "Item",
    "Row",
    "Score",
    "Task",
    "TaskFile",
    "TaskSettings",
    "choose_scorer",
    "final_answer",
    "fingerprint",
    "json_rows",
    "read_rows",
    "read_table",
    "read_tasks",
    "refuse_duplicates",
    "score",
    "split_tasks",
]
