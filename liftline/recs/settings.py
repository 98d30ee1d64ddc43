"""The options of the recommendation commands."""

from liftline.options import Data, Names, option, settings
from liftline.placement import Placement
from liftline.schemas.showing_files import Fitting
from liftline.settings import DATA_HELP, Choosing, Debiasing, Output


@settings
class Clicking:
    clicked: str | None = option(
        "If only some rows are clicks: the column that is true or above 0 in those, or a column and their labels.",
        "COL[=A,B]",
        None,
    )
    accept: Names = option("`clicks` says that every row is a click, whatever another column suggests.", "CHECK", ())


@settings
class Log(Output, Debiasing, Clicking):
    data: Data = option(DATA_HELP, "CLICKS", positional=True)
    user: str = option("The column that names the user.", "COL")
    item: str = option("The column that names the item.", "COL")
    time: str | None = option("The column with each click's time. The latest clicks are then the test.", "COL", None)
    propensities: Data = option("Your own propensities: the item column and `propensity`.", "DATA", None)


@settings
class Prepare(Log):
    split_at: str | None = option("With --time, when the test begins, if not at the last tenth.", "TIME", None)


@settings
class Length:
    k: int = option("The length of a list.", "N", 10, least=1, most=2**31 - 1)


@settings
class Judging(Length):
    test_users: int = option("The most users to judge on held-out clicks, chosen by hash.", "N", 20_000, least=1)


@settings
class Run(Prepare, Choosing, Judging, Placement):
    pass


@settings
class Train(Placement, Choosing, Judging):
    run: str = option("The folder that `recs prepare` wrote.", "RUN", positional=True)


@settings
class Recommend(Output, Length):
    run: str = option("The folder of a run, or its model/ folder.", "RUN", positional=True)
    users: Data = option("Whom to serve, if not every user of the log.", "DATA", None)
    items: Data = option("The items that may be listed, if not all.", "DATA", None)
    include_seen: bool = option("List items that the user has clicked or bought, too.", default=False)
    margins: Data = option("For an incremental run: the item column and `margin`, to multiply uplift.", "DATA", None)
    any_item: bool = option("For a run on logged candidates: list other items too, by extrapolation.", default=False)


@settings
class Incremental(Output, Length, Fitting, Placement):
    shown: Data = option(f"What was shown to whom. {DATA_HELP}", "SHOWN", positional=True)
    outcomes: Data = option("What was bought, or whichever outcome counts, by whom.", "OUTCOMES", positional=True)
    user: str = option("The column that names the user.", "COL")
    item: str = option("The column that names the item.", "COL")
    time: str | None = option("The column with each row's time. It needs --window.", "COL", None)
    outcome_time: str | None = option("That column in OUTCOMES, if it has another name there.", "COL", None)
    window: float | None = option("How long after a showing an outcome counts.", "DAYS", None, least=1e-5, most=1e5)
    users: Data = option("The users who might have been shown something, if not those in SHOWN.", "DATA", None)
    propensity: str | None = option(
        "In a log of candidates: the column with the chance of being shown, or of the arm received.", "COL", None
    )
    was_shown: str | None = option(
        "In such a log: the column of 1 for shown and 0 for held back, if not `shown`.", "COL", None
    )


@settings
class Evaluate(Output, Judging, Debiasing, Clicking):
    run: str = option("The folder of a run. To judge only --lists, `recs prepare` is enough.", "RUN", positional=True)
    test: Data = option("Relevant user-item pairs that are not in the log, instead of held-out clicks.", "DATA", None)
    liked: str | None = option("If --test has randomly shown items: the column of 1 for liked, 0 for not.", "COL", None)
    lists: Data = option("Another tool's lists (user, item and `rank`), to judge on --test.", "DATA", None)
