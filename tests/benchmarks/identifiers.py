"""How many identifiers `identifiers: mask` hides, how much other text it touches, and how fast.

python -m tests.benchmarks.identifiers [--misses] [--large] [--clinical [--presidio]]

The rules were written from one half of each labelled set, and are measured on the other.
`--misses` lists what is missed in the first half only. `--large` times texts of up to 10 MB.
`--clinical` measures `find: clinical`, and with `--presidio` Presidio's names and places in its place.
"""

import gzip
import json
import os
import re
import sys
import time
from collections import Counter
from hashlib import sha256
from pathlib import Path

from registry import create_container
from tests.benchmarks import processes
from tests.clinical_notes import notes

DATA = Path(__file__).parents[3] / "shared" / "data"
KINDS = {
    "english": ("EMAIL_ADDRESS", "PHONE_NUMBER", "CREDIT_CARD", "IBAN_CODE", "IP_ADDRESS", "US_SSN"),
    "korean": ("EMAIL", "PHONE", "CARD", "IP", "RRN", "FRN"),
}
CLINICAL_KINDS = {
    "identifiers-clinical": None,
    "names-english": ("PERSON",),
    "names-korean": ("PERSON",),
    "identifiers-korean": ("PERSON", "ADDRESS", "DT_BIRTH"),
}
TITLES = {"dr", "mr", "mrs", "ms", "prof", "s"}
HARD_TEXTS = {
    "a web server's log": '203.0.113.7 - - [04/Mar/2026:10:15:30 +0000] "GET /a/48213 HTTP/1.1" 200 5120\n',
    "a table of contacts": "1041,Jane,jane@example.org,415-555-0134,2026-03-04,129.90\n",
    "digits": "1",
    "spaced digits": "12 ",
    "hyphens and digits": "0-1",
    "dotted digits": "1.",
    "short numbers": "1234 567, ",
    "one word": "a",
    "at signs": "a@",
    "dotted words": "a@b.c.d.e.f.g.h.i.j",
    "colons": "a1:",
    "IBAN starts": "DE89 ",
    "key starts": "sk-token=",
    "key headers": "-----BEGIN PRIVATE KEY-----",
    "escapes": "\\u00e9\\n",
    "placeholders": "a@b.co [EMAIL_1] ",
    "a term's start": "Jane ",
}


class Recorder:
    """A model that is not local, and says nothing."""

    def complete(self, request):
        self.sent = request.prompt
        return "ok"


def sender(detectors=(), **settings):
    model = Recorder()
    settings = {"state": "memory", "default-model": "cloud", **settings}
    client = create_container(settings=settings, chat_models={"cloud": model}, detectors=detectors).client()

    def send(text):
        client.chat(text)
        return model.sent

    return send


def rows_of(name):
    with gzip.open(DATA / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def is_held_out(row):
    """By template, so that the two halves share no sentence."""
    template = row.get("text") or row["prompt"]
    for span in sorted(row.get("spans", ()), key=lambda each: -len(each["text"])):
        template = template.replace(span["text"], span["type"])
    return sha256(template.encode()).digest()[0] % 2 == 1


def is_hidden(value, row, sent):
    """Neither its first four characters nor its last four are left beside the text that stood by them."""
    text, start = row["text"], row["text"].index(value)
    end = start + len(value)
    head, tail = text[max(start - 3, 0) : start + 4], text[end - 4 : end + 3]
    return value not in sent and all(sent.count(piece) < text.count(piece) for piece in (head, tail))


def report_hidden(send, show_misses):
    print("| set | half | hidden | by kind |\n| --- | --- | --- | --- |")
    for language, kinds in KINDS.items():
        for held_out in (False,) if show_misses else (False, True):
            total, hidden = Counter(), Counter()
            for row in rows_of(f"identifiers-{language}"):
                if is_held_out(row) != held_out:
                    continue
                sent = send(row["text"])
                for span in (each for each in row["spans"] if each["type"] in kinds):
                    total[span["type"]] += 1
                    hidden[span["type"]] += (found := is_hidden(span["text"], row, sent))
                    if show_misses and not found:
                        print("missed:", span)
            overall = f"{hidden.total()} of {total.total()} ({hidden.total() / total.total():.1%})"
            by_kind = ", ".join(f"{kind} {hidden[kind]}/{total[kind]}" for kind in kinds if total[kind])
            print(f"| {language} | {'held out' if held_out else 'tuned on'} | {overall} | {by_kind} |")


def report_touched(send, show_misses):
    print("\n| prompts | half | touched |\n| --- | --- | --- |")
    for name in ("gsm8k", "mmlu"):
        for held_out in (False,) if show_misses else (False, True):
            prompts = [row["prompt"] for row in rows_of(f"outcomes-{name}") if is_held_out(row) == held_out]
            touched = [(prompt, sent) for prompt in prompts if (sent := send(prompt)) != prompt]
            for prompt, sent in touched if show_misses else ():
                at = next(at for at, pair in enumerate(zip(prompt, sent, strict=False)) if len(set(pair)) > 1)
                print("touched:", repr(prompt[max(at - 30, 0) : at + 40]), sent[at : at + 12])
            print(f"| {name} | {'held out' if held_out else 'tuned on'} | {len(touched)} of {len(prompts)} |")


def words_in(text):
    return re.findall(r"[가-힣]+|[^\W_가-힣]+", re.sub(r"\[[A-Z0-9_]+\]", " ", text))


def leaves_no_word(value, text, sent):
    """No word of the value is sent more often than it stands in the rest of the text."""
    others = text.replace(value, " ", 1 if len(value) == 1 else -1)  # One letter is also part of other words.
    rest, left = (" ".join(words_in(each)) for each in (others, sent))
    words = [word for word in words_in(value) if word.lower() not in TITLES]
    patterns = [word if "가" <= word[0] <= "힣" else rf"\b{word}\b" for word in words]
    return all(len(re.findall(each, left)) <= len(re.findall(each, rest)) for each in patterns)


def report_clinical(send, show_misses):
    print("| set | half | hidden | texts without one that are changed |\n| --- | --- | --- | --- |")
    for name, kinds in CLINICAL_KINDS.items():
        for held_out in (False,) if show_misses else (False, True):
            hidden, changed = [], []
            for row in (each for each in rows_of(name) if is_held_out(each) == held_out):
                sent = send(text := row["text"])
                for span in (each for each in row["spans"] if not kinds or each["type"] in kinds):
                    hidden.append(leaves_no_word(span["text"], text, sent))
                    if show_misses and not hidden[-1]:
                        at = text.index(span["text"])
                        print("missed:", span["text"], "in", repr(text[max(at - 15, 0) : at + 40]))
                if not row["spans"]:
                    changed.append(sent != text)
                    if show_misses and sent != text:
                        print("changed:", sorted(set(words_in(text)) - set(words_in(sent))))
            print(
                f"| {name} | {'held out' if held_out else 'tuned on'} | {share(hidden)} | {share(changed)} |"
            )


def report_notes(send, show_misses):
    print("\n| notes | identifiers hidden | doses and terms kept |\n| --- | --- | --- |")
    for language in KINDS:
        hidden, kept = [], []
        for note in notes(language):
            sent = send(note.text)
            hidden += [(leaves_no_word(each, note.text, sent), each) for each in note.identifiers]
            kept += [(each in sent, each) for each in note.needed]
        if show_misses:
            print("wrong:", [each for is_right, each in (*hidden, *kept) if not is_right])
        print(f"| {language} | {share([each for each, _ in hidden])} | {share([each for each, _ in kept])} |")


def report_clinical_speed(send):
    """Each text is new, since one that was searched before costs nothing."""
    queries = [f"{row['text']} {row['text']}"[:200] for row in rows_of("identifiers-clinical")[:40]]
    print(f"\nA query of 200 characters: {cpu_seconds(send, queries) * 1000:.0f} ms of CPU")
    for language in KINDS:
        text = "\n".join(note.text for note in notes(language))
        print(f"Notes in {language}: {cpu_seconds(send, [text]) * 10**6 / len(text.encode()):.0f} ms a kB")
    memory = sum(each.memory_info().rss for each in processes.family(os.getpid()))
    print(f"Memory: {memory / 10**6:.0f} MB")


def share(results):
    return f"{sum(results)} of {len(results)} ({sum(results) / len(results):.1%})" if results else ""


def presidio_detector():
    from presidio_analyzer import AnalyzerEngine

    analyzer = AnalyzerEngine()
    return lambda text: [
        (each.start, each.end, each.entity_type)
        for each in analyzer.analyze(text, language="en", entities=["PERSON", "LOCATION"])
    ]


def cpu_time():
    """With that of the process that holds the models."""
    return time.process_time() + processes.cpu_seconds(os.getpid(), itself=False)


def cpu_seconds(send, texts):
    started = cpu_time()
    for text in texts:
        send(text)
    return (cpu_time() - started) / len(texts)


def report_speed(send):
    plain, prose = sender(), {}
    with_term = sender(identifiers="mask", **{"identifier-rules": {"terms": ["Jane " * 20 + "Roe"]}})
    print("\n| text | CPU added to a call with 1 kB |\n| --- | --- |")
    for language in KINDS:
        prose[language] = "\n".join(row["text"] for row in rows_of(f"identifiers-{language}"))
        data = prose[language].encode()
        texts = [data[at : at + 1000].decode(errors="ignore") for at in range(0, len(data) - 1000, 200)]
        added = min(
            cpu_seconds(sender(identifiers="mask"), texts) - cpu_seconds(plain, texts) for _ in range(3)
        )
        print(f"| {language} | {added * 1000:.2f} ms |")
    sizes = (10**5, 10**6, 10**7) if "--large" in sys.argv else (10**4, 10**5)
    print(f"\n| text | {' | '.join(f'ms a kB at {size // 1000:,} kB' for size in sizes)} |")
    print("| --- " * (len(sizes) + 1) + "|")
    for name, unit in (prose | HARD_TEXTS).items():
        masking = with_term if name == "a term's start" else send
        texts = [(unit.encode() * (size // len(unit) + 1))[:size].decode(errors="ignore") for size in sizes]
        costs = [cpu_seconds(masking, [text]) * 10**6 / len(text.encode()) for text in texts]
        print(f"| {name} | {' | '.join(f'{cost:.2f}' for cost in costs)} |", flush=True)


def main():
    if not DATA.is_dir():
        sys.exit(f"Skipped: there is no labelled data in {DATA}.")
    send, show_misses = sender(identifiers="mask"), "--misses" in sys.argv
    if "--clinical" in sys.argv:
        if "--presidio" in sys.argv:
            send = sender([presidio_detector()], identifiers="mask")
        else:
            send = sender(**{"identifier-rules": {"find": "clinical"}})
        report_clinical(send, show_misses)
        report_notes(send, show_misses)
        report_clinical_speed(send)
        return
    report_hidden(send, show_misses)
    report_touched(send, show_misses)
    if not show_misses:
        report_speed(send)


if __name__ == "__main__":
    main()
