"""Time what the races leave out, as whole processes, at a size and at ten times that."""

import argparse
import re
import secrets
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from measure import DATA, LIFTLINE, Measured, apart, measure

ARMS = "--treatment group --control holdout --outcome bought --id customer"
TRIAL = f"{ARMS} --features days_since_order,past_spend,age,region,member"
LOG = "--user user --item item"
PROGRAMS = {"liftline": LIFTLINE, "interfaces.py": [sys.executable, Path(__file__).with_name("interfaces.py")]}
FORMS = {"Parquet": "{}.parquet", "text ids": "named_{}.parquet", "CSV": "{}.csv"}
SLOW_FORMS = {"JSON Lines": "{}.jsonl", "TFRecord": "{}.tfrecord"}


class Case(NamedTuple):
    """In `command`, <x.y> is an input of `survey_inputs.py`, and <x> the folder of the case whose `out` is x."""

    rows: int
    command: str
    out: str = "out"


CASES = {
    "uplift run, small": Case(1000, f"liftline uplift run <trial.csv> {TRIAL}"),
    "uplift run": Case(300_000, f"liftline uplift run <trial.parquet> {TRIAL}", "uplift"),
    "uplift run --model plain": Case(300_000, f"liftline uplift run <trial.parquet> {TRIAL} --model plain"),
    "uplift run --observational": Case(300_000, f"liftline uplift run <trial.parquet> {TRIAL} --observational"),
    "uplift run, 500 columns": Case(30_000, f"liftline uplift run <wide.parquet> {TRIAL},x*"),
    "uplift run, to 1M categories": Case(300_000, f"liftline uplift run <categories.parquet> {TRIAL},x0"),
    "uplift prepare": Case(300_000, f"liftline uplift prepare <trial.parquet> {TRIAL}", "prepared"),
    "uplift train": Case(300_000, "liftline uplift train <prepared>", ""),
    "UpliftModel: fit, predict and save": Case(300_000, "interfaces.py estimator <trial.parquet>"),
    **{
        f"uplift check, {name}": Case(500_000, f"liftline uplift check <{file.format('trial')}> {TRIAL}")
        for name, file in (FORMS | SLOW_FORMS).items()
    },
    "uplift score": Case(500_000, "liftline uplift score <uplift> <trial.parquet>"),
    "uplift score, Python API on pandas": Case(500_000, "interfaces.py api <uplift> <trial.parquet>"),
    "uplift score --explain 3": Case(50_000, "liftline uplift score <uplift> <trial.parquet> --explain 3"),
    "nightly": Case(500_000, "interfaces.py nightly <uplift> <trial.parquet>"),
    "nightly, with retraining": Case(300_000, "interfaces.py nightly_retraining <uplift> <trial.parquet>"),
    "ReadTable and WriteParquet": Case(500_000, "interfaces.py copy <trial.parquet>"),
    "CheckTrial": Case(500_000, "interfaces.py check_trial <trial.parquet>"),
    "CheckTrial and PrepareTrial": Case(500_000, "interfaces.py prepare_trial <trial.parquet>"),
    "ScoreUplift": Case(500_000, "interfaces.py score_uplift <uplift> <trial.parquet>"),
    "EvaluateUplift": Case(500_000, "interfaces.py evaluate_uplift <trial.parquet>"),
    "uplift evaluate": Case(500_000, f"liftline uplift evaluate <trial.parquet> {ARMS} --score past_spend"),
    "uplift target": Case(500_000, "liftline uplift target <uplift> <trial.parquet> --value 9 --cost 1 --budget 9999"),
    **{
        f"recs propensities, {name}": Case(500_000, f"liftline recs propensities <{file.format('clicks')}> {LOG}")
        for name, file in FORMS.items()
    },
    "CountClicks": Case(500_000, "interfaces.py count_clicks <clicks.parquet>"),
    "recs run, small": Case(2000, f"liftline recs run <clicks.csv> {LOG}"),
    **{
        f"recs run --model {model}": Case(rows, f"liftline recs run <clicks.parquet> {LOG} --model {model}")
        for model, rows in {
            **dict.fromkeys(["popularity", "wmf", "rel-mf", "rel-mf-log", "exposure-mf"], 100_000),
            "expomf": 20_000,
        }.items()
    },
    "recs run": Case(100_000, f"liftline recs run <clicks.parquet> {LOG}", "recs"),
    "recs recommend": Case(100_000, "liftline recs recommend <recs>"),
    "Recommend": Case(100_000, "interfaces.py recommend <recs> <clicks.parquet>"),
    "recs run --item-features": Case(
        100_000, f"liftline recs run <clicks.parquet> {LOG} --item-features <products.parquet>", "described"
    ),
    **{
        f"recs recommend {option.split()[0]}": Case(100_000, f"liftline recs recommend <described> {option}")
        for option in ["--candidates <pairs.parquet>", "--history <pairs.parquet>", "--cap brand=1", "--explain"]
    },
    "recs.load, and 1,000 calls": Case(100_000, "interfaces.py loaded <described>"),
    "recs similar": Case(100_000, "liftline recs similar <described>"),
    "recs export": Case(100_000, "liftline recs export <described>"),
    "recs prepare": Case(100_000, f"liftline recs prepare <clicks.parquet> {LOG}", "counted"),
    "recs train --model wmf": Case(100_000, "liftline recs train <counted> --model wmf", ""),
    "recs evaluate": Case(100_000, "liftline recs evaluate <recs>"),
    "recs evaluate --log": Case(
        500_000, "liftline recs evaluate --log <explored.parquet> --clicked click --lists <ranked.parquet>"
    ),
    "recs incremental": Case(
        100_000, f"liftline recs incremental <shown.parquet> <bought.parquet> {LOG} --time time --window 7"
    ),
}


def timed(case: Case, scale: int, seed: int) -> Measured:
    def path(word: str) -> object:
        if not (found := re.fullmatch(r"<(\w+)(\.\w+)?>", word)):
            return word
        if not found[2]:
            return folder / f"{found[1]}-{scale}"
        if not (file := folder / str(case.rows * scale) / word[1:-1]).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            apart("survey_inputs.write", file, case.rows * scale, seed)
        return file

    folder, (program, *words) = DATA / f"survey-{seed}", shlex.split(case.command)
    command = [*PROGRAMS[program], *map(path, words)]
    if case.out:
        shutil.rmtree(out := folder / f"{case.out}-{scale}", ignore_errors=True)
        command += ["--out", out] if program == "liftline" else [out]
    return measure(*command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a regular expression; one on a model needs its run")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    options = parser.parse_args()
    print(f"Seed: {options.seed}. `liftline --help`: {measure(*LIFTLINE, '--help')}\n")
    print("| work | rows | time | memory | time, 10x rows | memory |\n" + "|---" * 6 + "|")
    for name in filter(re.compile(options.cases).search, CASES):
        both = (timed(CASES[name], scale, options.seed) for scale in (1, 10))
        figures = " | ".join(f"{each.seconds:.1f} s | {each.peak_gb:.1f} GB" for each in both)
        print(f"| {name} | {CASES[name].rows:,} | {figures} |", flush=True)
    shutil.rmtree(DATA / f"survey-{options.seed}")


if __name__ == "__main__":
    main()
