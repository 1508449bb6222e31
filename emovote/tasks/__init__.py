"""Classification and regression behind one interface. Code outside this package does not branch on the task."""

from collections.abc import Sequence

from emovote.core.storage.state import State
from emovote.corpus.records import Corpus
from emovote.tasks.base import Task
from emovote.tasks.classification.task import ClassificationTask
from emovote.tasks.regression.task import RegressionTask

__all__ = ["ClassificationTask", "RegressionTask", "Task", "deserialize_task", "infer_task_class", "serialize_task"]

_TASK_CLASSES: dict[str, type[Task]] = {
    ClassificationTask.kind: ClassificationTask,
    RegressionTask.kind: RegressionTask,
}


def serialize_task(task: Task) -> State:
    return {"kind": task.kind, "names": task.names}


def deserialize_task(state: State) -> Task:
    return _TASK_CLASSES[state["kind"]](state["names"])


def infer_task_class(corpora: Sequence[Corpus]) -> type[Task]:
    """Return the regression task if any corpus was loaded with `target`, else the classification task."""
    return RegressionTask if any(corpus.targets for corpus in corpora) else ClassificationTask
