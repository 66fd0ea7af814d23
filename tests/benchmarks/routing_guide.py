"""Runs docs/retiering.md from end to end on an Ollama that has smollm2:135m and smollm2:360m.

python -m tests.benchmarks.routing_guide OLLAMA_URL FOLDER

The prompts and their expected answers are model-written. Running it again in FOLDER resumes.
"""

import json
import os
import random
import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path

CAPITALS = """France Paris, Japan Tokyo, Italy Rome, Spain Madrid, Germany Berlin, Egypt Cairo, Canada
Ottawa, Australia Canberra, Kenya Nairobi, Peru Lima, Norway Oslo, Sweden Stockholm, Poland Warsaw, Greece
Athens, Turkey Ankara, China Beijing, Russia Moscow, Portugal Lisbon, Ireland Dublin, Austria Vienna,
Hungary Budapest, Finland Helsinki, Thailand Bangkok, Cuba Havana, Chile Santiago, Iran Tehran, Iraq
Baghdad, Denmark Copenhagen, Belgium Brussels, Vietnam Hanoi, Ghana Accra, Nepal Kathmandu, Morocco Rabat,
Nigeria Abuja, Latvia Riga, Bulgaria Sofia, Romania Bucharest, Serbia Belgrade, Croatia Zagreb, Estonia
Tallinn, Lebanon Beirut, Jordan Amman, Uganda Kampala, Senegal Dakar, Ecuador Quito, Venezuela Caracas,
Uruguay Montevideo, Pakistan Islamabad, Bangladesh Dhaka, Lithuania Vilnius"""
WORDINGS = ("What is the capital of {}?", "Which city is the capital of {}?", "Name the capital of {}.")
CONFIGURATION = """\
layer1: {model: smollm2:135m%s}
layer2: {model: smollm2:360m}
options: {temperature: 0, max-tokens: 30, stop: ["."]}
state: memory
"""


def prompts():
    for wording, (country, city) in product(WORDINGS, map(str.split, CAPITALS.split(","))):
        yield {"prompt": wording.format(country), "expected": city}
    for a, b in random.Random(0).sample(list(product(range(2, 21), repeat=2)), 150):
        yield {"prompt": f"What is {a} + {b}?", "expected": a + b}


def main(ollama, folder):
    def modelreg(line):
        print(f"\n$ modelreg {line}", flush=True)
        environment = {**os.environ, "OLLAMA_HOST": ollama, "PYTHONPATH": str(Path(__file__).parents[2])}
        subprocess.run(
            [sys.executable, "-m", "registry", *shlex.split(line)], cwd=folder, env=environment, check=True
        )

    def configure(layer1="", more=""):
        (folder / "application.yml").write_text(CONFIGURATION % layer1 + more)

    folder.mkdir(exist_ok=True)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts()))
    configure()
    modelreg("compare prompts.jsonl --weak layer1 --strong layer2 -o outcomes.jsonl --concurrency 1")
    modelreg("tune outcomes.jsonl --max-harm 0.05 -o routing.json")
    modelreg("tune outcomes.jsonl --max-harm 0.05 --cascade -o cascade.json")
    unseen = ("'What is the capital of Iceland?'", "'What is 21 + 14?'")
    configure(more="routing: {policy: routing.json}")
    for command, prompt in product(("explain", "chat"), unseen):
        modelreg(f"{command} {prompt}")
    configure(layer1=", escalate: {to: layer2, policy: cascade.json}")
    for prompt in unseen:
        modelreg(f"chat --tier 1 {prompt}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
