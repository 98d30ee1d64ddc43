"""What `uplift rules` and `uplift target` earn on the published test split of the Starbucks promotion.

    python benchmarks/uplift_rules.py FOLDER

The folder must hold `starbucks.csv.gz`. Both policies are made from the training split alone. The measure is the
published one: among the test rows that a policy picks, the sales of the treated less their offers, less the sales of
the control.
"""

import contextlib
import sqlite3
import sys
import tempfile
from pathlib import Path

import pandas as pd

from liftline import uplift

SALE, OFFER = 10, 0.15


def net_incremental_revenue(picked: pd.DataFrame) -> float:
    """Return the published measure of the test rows that a policy picked."""
    treated, control = (picked[picked.Promotion == arm] for arm in ("Yes", "No"))
    return SALE * (treated.purchase.sum() - control.purchase.sum()) - OFFER * len(treated)


def main(folder: Path) -> None:
    """Print the rules, and what they and the model's list earn."""
    offers = pd.read_csv(folder / "starbucks.csv.gz")
    train, test = offers.query("part == 'train'"), offers.query("part != 'train'")
    design = {"treatment": "Promotion", "control": "No", "outcome": "purchase", "id": "ID", "features": "V*"}
    with tempfile.TemporaryDirectory() as work, contextlib.closing(sqlite3.connect(":memory:")) as database:
        run = uplift.run(train, **design, out=f"{work}/run")
        print(uplift.rules(run, value=SALE, cost=OFFER, out=f"{work}/rules").verdict)
        test.to_sql("test", database)
        arm = Path(work, "rules", "rules.sql").read_text()
        by_rules = pd.read_sql(f"SELECT * FROM test WHERE {arm} = 'Yes'", database)
        by_model = test[test.ID.isin(uplift.target(run, test, value=SALE, cost=OFFER, out=f"{work}/list").targets.ID)]
    print(f"Rules: {net_incremental_revenue(by_rules):.0f}. The model's list: {net_incremental_revenue(by_model):.0f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
