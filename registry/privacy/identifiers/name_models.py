"""The published models that find names and places, on this machine's CPU. Nothing here downloads."""

from __future__ import annotations

import gettext
import shlex
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from registry.concurrency.processes import Processes
from registry.core.errors import MissingExtraError
from registry.models.snapshot import Snapshot

ENGLISH_MODEL = "dslim/distilbert-NER"
_REVISION = "dfa2838a127384aabb82ed7719e16dab84c42a2a"
_FILES = ("config.json", "tokenizer.json", "model.safetensors")
_LIBRARIES = ("torch", "transformers", "kiwipiepy", "pycountry")
_SETTING = ("identifier_rules", "find")
_WINDOW, _OVERLAP = 400, 50
"""In tokens."""


class Word(NamedTuple):
    """A word of English, with the chances that it is part of each kind of name."""

    start: int
    end: int
    person: float
    place: float
    organisation: float


class Morpheme(NamedTuple):
    """A piece of a Korean word. `tag` is its part of speech: NNP for a proper noun, NNG for a common one."""

    start: int
    end: int
    tag: str
    is_unknown: bool


def require_name_model(snapshot: Snapshot) -> Path | None:
    """The English model's folder, if the configuration needs it. Raises with the command that fetches it."""
    rules, configuration = snapshot.settings.identifier_rules, snapshot.configuration
    if not rules or not rules.kinds & {"names", "places"}:
        return None
    if not all(map(find_spec, _LIBRARIES)):
        raise MissingExtraError.of("clinical", "Finding names and places")
    from huggingface_hub import try_to_load_from_cache

    if rules.model_folder:
        folder: Path | None = Path(rules.model_folder)
    else:
        cached = try_to_load_from_cache(ENGLISH_MODEL, _FILES[0], revision=_REVISION)
        folder = Path(cached).parent if isinstance(cached, str) else None
    if folder is None or not all((folder / name).is_file() for name in _FILES):
        command = ["hf", "download", ENGLISH_MODEL, *_FILES, "--revision", _REVISION]
        command += ["--local-dir", str(folder)] if rules.model_folder else []
        problem = f"the model that finds names is missing. Fetch it with:\n{shlex.join(command)}"
        raise configuration.error(_SETTING, problem)
    return folder


_process = Processes(1)
"""Holds the models. Loading one keeps the interpreter's lock for seconds."""


def words(folder: Path, text: str) -> list[Word]:
    return _process.run(_words, folder.absolute(), text)


def morphemes(text: str) -> list[Morpheme]:
    return _process.run(_morphemes, text)


def _words(folder: Path, text: str) -> list[Word]:
    tokenizer, model = _english(folder)
    first = tokenizer.encode(text)
    chances: dict[tuple[int, int], list[float]] = {}
    for window in (first, *first.overflowing):
        for word, scores in zip(window.word_ids, _scores(model, window.ids), strict=True):
            if word is not None:
                place = window.word_to_chars(word)
                chances[place] = list(map(max, scores, chances.get(place, scores)))
    return [Word(*place, *scores) for place, scores in sorted(chances.items())]


def _morphemes(text: str) -> list[Morpheme]:
    return [Morpheme(each.start, each.end, each.tag, each.oov) for each in _korean().tokenize(text)]


@cache
def _english(folder: Path) -> tuple[Any, Any]:
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForTokenClassification
    from transformers.utils import logging

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_WINDOW, stride=_OVERLAP)
    # Twice as fast where the CPU has instructions for it, and much slower elsewhere.
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    torch.set_num_threads(1)  # The other cores are for other calls.
    logging.disable_progress_bar()
    model = AutoModelForTokenClassification.from_pretrained(
        folder, local_files_only=True, dtype=torch.bfloat16 if has_bfloat16 else torch.float32
    )
    return tokenizer, model.eval()


def _scores(model: Any, tokens: list[int]) -> list[list[float]]:
    """For each token, the chances of a person, a place and an organisation."""
    import torch

    padding = [0] * (-len(tokens) % 16)  # PyTorch keeps a megabyte of code for each length that it has met.
    ids, mask = torch.tensor([tokens + padding]), torch.tensor([[1] * len(tokens) + padding])
    with torch.inference_mode():
        chances = model(input_ids=ids, attention_mask=mask).logits[0, : len(tokens)].float().softmax(-1)
    places = model.config.label2id
    by_kind = [
        chances[:, places[f"B-{kind}"]] + chances[:, places[f"I-{kind}"]] for kind in ("PER", "LOC", "ORG")
    ]
    scores: list[list[float]] = torch.stack(by_kind, dim=1).tolist()
    return scores


@cache
def _korean() -> Any:
    from kiwipiepy import Kiwi

    return Kiwi(num_workers=1, load_multi_dict=False, load_typo_dict=False)


@cache
def large_places() -> frozenset[str]:
    """Countries, in English and Korean, and US states that are no city too. They identify nobody."""
    import pycountry

    korean = gettext.translation("iso3166-1", pycountry.LOCALES_DIR, ["ko"])
    names = {getattr(each, "common_name", each.name) for each in pycountry.countries}
    names |= {korean.gettext(name) for name in names}
    names |= {each.name for each in pycountry.subdivisions.get(country_code="US")} - {
        "New York",
        "Washington",
    }
    others = (
        "US USA UK America Europe Asia Africa Korea Britain England Russia"
        " 한국 북한 러시아 호주 유럽 아시아 아프리카"
    )
    return frozenset(names | set(others.split()))
