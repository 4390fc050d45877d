"""The paper's two measures of fitness. They need `pip install "evomerge[paper]"`."""

import json
from functools import cache
from pathlib import Path

import datasets
from lingua import Language, LanguageDetectorBuilder
from rouge_score.rouge_scorer import RougeScorer

from evomerge.fitness.files.matching import last_number

DATA = Path(__file__).parents[1] / "data"


def load(name, **_):
    file = DATA / f"{name}.jsonl"
    if not file.exists():
        raise FileNotFoundError(f"you must supply {file}; the recipe says what it holds")
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    rows = [{key: str(row[key]) for key in ("question", "answer", "image") if key in row} for row in rows]
    if "image" not in rows[0]:
        return {"test": datasets.Dataset.from_list(rows)}
    rows = [row | {"image": {"bytes": (DATA / row["image"]).read_bytes()}} for row in rows]
    return {"test": datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())}


@cache
def _detector():
    return LanguageDetectorBuilder.from_languages(Language.JAPANESE, Language.ENGLISH, Language.CHINESE).build()


def is_japanese(text):
    return _detector().compute_language_confidence(text, Language.JAPANESE) > 0.5


def grade_maths(document, responses):
    is_correct = last_number(responses[0]) is not None and last_number(responses[0]) == last_number(document["answer"])
    return {"right_in_japanese": float(is_correct and is_japanese(responses[0])), "right": float(is_correct)}


class _ByCharacter:
    def tokenize(self, text):
        return list("".join(text.split()))


def grade_vision(document, responses):
    """An answer in another language counts as none, unless the right answer is not in Japanese either."""
    answer = responses[0] if is_japanese(responses[0]) or not is_japanese(document["answer"]) else ""
    score = RougeScorer(["rougeL"], tokenizer=_ByCharacter()).score(document["answer"], answer)
    return {"rouge_l": score["rougeL"].fmeasure}
