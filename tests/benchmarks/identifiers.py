"""How many identifiers `identifiers: mask` hides, how much other text it touches, and how fast.

python -m tests.benchmarks.identifiers [--misses] [--large]

The rules were written from one half of each labelled set, and are measured on the other.
`--misses` lists what is missed in the first half only. `--large` times texts of up to 10 MB.
"""

import gzip
import json
import sys
import time
from collections import Counter
from hashlib import sha256
from pathlib import Path

from registry import create_container

DATA = Path(__file__).parents[3] / "shared" / "data"
KINDS = {
    "english": ("EMAIL_ADDRESS", "PHONE_NUMBER", "CREDIT_CARD", "IBAN_CODE", "IP_ADDRESS", "US_SSN"),
    "korean": ("EMAIL", "PHONE", "CARD", "IP", "RRN", "FRN"),
}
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


def sender(**settings):
    model = Recorder()
    settings = {"state": "memory", "default-model": "cloud", **settings}
    client = create_container(settings=settings, chat_models={"cloud": model}).client()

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
            share = f"{hidden.total()} of {total.total()} ({hidden.total() / total.total():.1%})"
            by_kind = ", ".join(f"{kind} {hidden[kind]}/{total[kind]}" for kind in kinds if total[kind])
            print(f"| {language} | {'held out' if held_out else 'tuned on'} | {share} | {by_kind} |")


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


def cpu_seconds(send, texts):
    started = time.process_time()
    for text in texts:
        send(text)
    return (time.process_time() - started) / len(texts)


def report_speed(send):
    plain, prose = sender(), {}
    with_term = sender(identifiers="mask", **{"identifier-rules": {"terms": ["Jane " * 20 + "Roe"]}})
    print("\n| text | CPU added to a call with 1 kB |\n| --- | --- |")
    for language in KINDS:
        prose[language] = "\n".join(row["text"] for row in rows_of(f"identifiers-{language}"))
        data = prose[language].encode()
        texts = [data[at : at + 1000].decode(errors="ignore") for at in range(0, len(data) - 1000, 200)]
        added = min(cpu_seconds(send, texts) - cpu_seconds(plain, texts) for _ in range(3))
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
    report_hidden(send, show_misses)
    report_touched(send, show_misses)
    if not show_misses:
        report_speed(send)


if __name__ == "__main__":
    main()
