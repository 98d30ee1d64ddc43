"""`recs run` on 100M distinct clicks by 2M users on 200,000 items: time and peak memory."""

import argparse
import shutil

from measure import DATA, LIFTLINE, apart, measure, record


def main() -> None:
    """Run it once. Options that this script does not know go to `recs run`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=10, help="of the race's log of 10M clicks")
    parser.add_argument("--seed", type=int, default=0)
    options, others = parser.parse_known_args()
    DATA.mkdir(exist_ok=True)
    if not (log := DATA / f"many-clicks-{options.copies}-{options.seed}.parquet").exists():
        apart("inputs.many_clicks", log, options.seed, options.copies)
    out = DATA / "many-clicks"
    ran = measure(*LIFTLINE, "recs", "run", log, "--user=user", "--item=item", f"--out={out}", "--overwrite", *others)
    print(f"{record(out)['rows']['pairs']:,} distinct clicks: {ran}; {record(out)['timings']}")
    shutil.rmtree(out)


if __name__ == "__main__":
    main()
