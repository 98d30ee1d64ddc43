"""The options of the uplift commands."""

from typing import Literal

from liftline.options import Data, Names, option, settings
from liftline.settings import DATA_HELP, Execution, Output, Training

ID_HELP = "The column that names the unit. Its rows stay in one split and count as one in intervals."


@settings
class TrialLog(Output):
    data: Data = option(DATA_HELP, "DATA", positional=True)
    treatment: str = option("The column that holds each row's arm.", "COL")
    control: str = option("The label of the control arm.", "LABEL")
    outcome: str = option("The column that holds the outcome: 0 and 1, yes and no, or an amount.", "COL")
    id: str | None = option(ID_HELP, "COL", None)
    arms: Names = option("The treated arms to use, if not all.", "A,B", ())
    blank_outcome: Literal["stop", "zero", "drop"] = option("What a blank outcome means.", default="stop")


@settings
class Study(TrialLog):
    features: Names = option("Columns known before treatment. Wildcards such as f* work.", "A,B,F*")
    categorical: Names = option("Features whose numbers are labels, such as store numbers.", "A,B", ())
    test: Data = option("Test rows of your own, instead of a quarter of DATA.", "DATA", None)
    crossover: bool = option("Rows were randomised singly, so an id may be in several arms.", default=False)


@settings
class Run(Study, Training):
    pass


@settings
class Train(Execution, Training):
    run: str = option("The folder that `uplift prepare` wrote.", "RUN", positional=True)


@settings
class Score(Output):
    run: str = option("The folder of a run, or its model/ folder.", "RUN", positional=True)
    data: Data = option(DATA_HELP, "DATA", positional=True)
    id: str | None = option("The id column, if not the run's. '' identifies rows by file and number.", "COL", None)
    keep: Names = option("Other columns to copy beside the scores.", "A,B", ())


@settings
class Evaluate(TrialLog):
    score: Names = option("The columns that hold scores; higher means treat first.", "A,B")
