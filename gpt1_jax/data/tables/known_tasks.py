"""Well-known data sets. A name fills in the shape, the columns and the metric, and no more."""

from dataclasses import dataclass
from typing import get_args

from gpt1_jax.config.schema import Metric, TaskShape
from gpt1_jax.data.header import name_key
from gpt1_jax.errors import UserError


@dataclass(frozen=True)
class Columns:
    """The columns of one distribution of a data set."""

    text: tuple[str, ...]
    label: str = "label"
    choices: tuple[str, ...] = ()
    headerless_width: int | None = None
    unused: tuple[str, ...] = ()  # columns of words that rightly stay out of a context


@dataclass(frozen=True)
class KnownTask:
    shape: TaskShape
    layouts: tuple[Columns, ...] = ()
    metric: Metric | None = None
    answers: str | None = None


SENTENCE = Columns(("sentence",))
SENTENCES = Columns(("sentence1", "sentence2"))
PREMISE = Columns(("premise", "hypothesis"))
NLI = (Columns(SENTENCES.text, "gold_label"), PREMISE)
QUESTIONS = ("question1", "question2")
STORY_CLOZE = (
    Columns(
        tuple(f"InputSentence{n}" for n in "1234"),
        "AnswerRightEnding",
        ("RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"),
        unused=("InputStoryid",),
    ),
)
# ARC, CommonsenseQA and OpenBookQA, as their makers and as Hugging Face lay them out.
STEM_AND_CHOICES = tuple(
    Columns((stem,), "answerKey", ("choices.text",), unused=("question_concept", "fact1"))
    for stem in ("question.stem", "question_stem", "question")
)
COPA = Columns(("premise", "question"), choices=("choice1", "choice2"))
HELLASWAG = Columns(
    ("activity_label", "ctx"),
    choices=("endings",),
    unused=("ctx_a", "ctx_b", "split", "split_type"),
)
PAIRS = (
    Columns(("instruction", "input"), "output"),  # Alpaca's
    Columns(("instruction", "context"), "response"),
    *(Columns(("instruction",), label) for label in ("output", "response")),
    *(Columns(("prompt",), label) for label in ("completion", "response")),
    Columns(("context", "question"), "answer"),
    Columns(("question",), "answer"),
    Columns(("input",), "output"),
    Columns(("source",), "target"),
    Columns(("mr",), "ref"),  # E2E's
)

KNOWN_TASKS = {
    "sst2": KnownTask("classification", (SENTENCE,)),
    "cola": KnownTask(
        "classification", (SENTENCE, Columns(("4",), "2", headerless_width=4)), "matthews"
    ),
    "rte": KnownTask("entailment", (SENTENCES, PREMISE)),
    "mnli": KnownTask("entailment", NLI),
    "snli": KnownTask("entailment", NLI),
    "qnli": KnownTask("entailment", (Columns(("question", "sentence")),)),
    "scitail": KnownTask("entailment", (*NLI, Columns(("1", "2"), "3", headerless_width=3))),
    "mrpc": KnownTask(
        "similarity", (Columns(("#1 String", "#2 String"), "Quality"), SENTENCES), "f1"
    ),
    "qqp": KnownTask("similarity", (Columns(QUESTIONS, "is_duplicate"), Columns(QUESTIONS)), "f1"),
    "stsb": KnownTask("similarity", (Columns(SENTENCES.text, "score"), SENTENCES), "pearson"),
    "rocstories": KnownTask("multiple_choice", STORY_CLOZE, answers="1"),
    "race": KnownTask(
        "multiple_choice", (Columns(("article", "question"), "answer", ("options",)),), answers="A"
    ),
    "completion": KnownTask("completion", PAIRS, "loss"),
    "copa": KnownTask("multiple_choice", (COPA,), answers="0"),
    "arc": KnownTask("multiple_choice", STEM_AND_CHOICES),
    "commonsenseqa": KnownTask("multiple_choice", STEM_AND_CHOICES),
    "openbookqa": KnownTask("multiple_choice", STEM_AND_CHOICES),
    "hellaswag": KnownTask("multiple_choice", (HELLASWAG,), answers="0"),
    "piqa": KnownTask(
        "multiple_choice", (Columns(("goal",), choices=("sol1", "sol2")),), answers="0"
    ),
}
ALIASES = {"storycloze": "rocstories", "multinli": "mnli", "sst": "sst2"}


def known_task(name: str | None) -> KnownTask:
    """What `--task` names. A bare shape is a task about which nothing else is known."""
    shapes = get_args(TaskShape)
    tasks = {name_key(shape): KnownTask(shape) for shape in shapes} | KNOWN_TASKS
    key = name_key(name or "")
    if task := tasks.get(ALIASES.get(key, key)):
        return task
    raise UserError(
        f"{f'The task {name!r} is unknown' if name else 'No task is named'}. Give --task a shape "
        f"({', '.join(shapes)}) or a data set "
        f"({', '.join(x for x in KNOWN_TASKS if x not in shapes)})."
    )


def layouts_like(shape: TaskShape, text: tuple[str, ...]) -> list[Columns]:
    """Every layout of the data sets that use these text columns: CoLA's test file has its own."""
    keys = [name_key(name) for name in text]
    return [
        layout
        for task in KNOWN_TASKS.values()
        if task.shape == shape and any(list(map(name_key, x.text)) == keys for x in task.layouts)
        for layout in task.layouts
    ]


def usual_answers(choices: tuple[str, ...], text: tuple[str, ...]) -> str | None:
    """How the data set with these very columns counts its answers."""
    for task in KNOWN_TASKS.values():
        if any((layout.choices, layout.text) == (choices, text) for layout in task.layouts):
            return task.answers
    return None
