"""After any accident LATEST names a whole night, and a rerun succeeds."""

import random
import shutil

import pytest

import liftline
from liftline.nightly.store import NightStore
from nights import Shop, customers, date, exit_code

JOBS = {
    "uplift score": ("scores", {}),
    "uplift target": ("targets", {"value": 20, "count": 100, "holdback": 0.1}),
    "recs recommend": ("lists", {"k": 3}),
}


class Nights:
    """Each has another size, so a reader can tell which one it got, and whether it got it all."""

    def __init__(self, job, folder, finished, recommender):
        self.job, (self.output, options) = job, JOBS[job]
        self.shop = Shop(
            folder, (finished if job.startswith("uplift") else recommender).folder, job, keep_nights=1, **options
        )
        self.whole = {}
        for day in (1, 2):
            table = customers(day, 1000 + day)
            self.shop.deliver(day, table if job.startswith("uplift") else recommender.users[: 200 + day], files=2)
        for day in (1, 2):
            self.shop.night(day)
            self.whole[date(day)] = self.shop.served(self.output)
            if day == 1:
                shutil.copytree(self.shop.out, folder / "after the first")
        self.reset()

    def reset(self):
        shutil.rmtree(self.shop.out)
        shutil.copytree(self.shop.folder / "after the first", self.shop.out)

    def check_and_rerun(self):
        assert self.shop.served(self.output).equals(self.whole[self.shop.latest[:10]])
        assert self.shop.status["state"]
        self.shop.night(2)
        assert self.shop.latest.startswith(date(2)) and self.shop.served(self.output).equals(self.whole[date(2)])
        self.reset()


@pytest.fixture(scope="module")
def recommender(tmp_path_factory):
    log = liftline.simulate.clicks(300, 100, 2000).table
    run = liftline.recs.run(log, user="user", item="item", model="popularity", out=tmp_path_factory.mktemp("recs"))
    run.users = log.group_by("user").aggregate([])
    return run


@pytest.mark.parametrize(
    ("job", "kills"),
    [("recs recommend", 6), *(pytest.param(job, 24, marks=pytest.mark.slow) for job in JOBS)],
)
def test_a_kill_at_any_point_leaves_a_whole_night(job, kills, finished, recommender, tmp_path):
    nights, draw = Nights(job, tmp_path, finished, recommender), random.Random(f"{job} {kills}")
    changes = exit_code(nights.shop.start(2, ("count", None)))
    nights.reset()
    timed = [("timer", draw.uniform(0.01, 0.2)) for _ in range(kills // 6)]
    for accident in [*timed, *(("kill", point) for point in draw.sample(range(changes), kills - len(timed)))]:
        assert exit_code(nights.shop.start(2, accident)) < 0
        nights.check_and_rerun()


@pytest.mark.parametrize("every", [15, pytest.param(2, marks=pytest.mark.slow)])
def test_a_full_disk_leaves_a_whole_night(every, finished, recommender, tmp_path):
    nights = Nights("recs recommend", tmp_path, finished, recommender)
    assert exit_code(nights.shop.start(2, ("limit", 1500))) == 1
    assert nights.shop.status["state"] == "crashed" and "Cannot write: File too large" in nights.shop.status["message"]
    nights.check_and_rerun()
    for point in range(0, 40, every):
        code = exit_code(nights.shop.start(2, ("full", point)))
        assert (code, nights.shop.latest[:10]) in ((1, date(1)), (0, date(2)))
        nights.check_and_rerun()


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_several_runs_at_once_never_move_latest_back(rounds, finished, recommender, tmp_path):
    nights = Nights("recs recommend", tmp_path, finished, recommender)
    nights.shop.configure(keep_nights=None)
    for _ in range(rounds):
        running, seen = [nights.shop.start(day, None, "--force") for day in (2, 2, 1)], []
        while any(process.is_alive() for process in running):
            seen.append(nights.shop.latest)
            assert nights.shop.served("lists").shape in [table.shape for table in nights.whole.values()]
            running[0].join(0.02)
        assert [process.exitcode for process in running] == [0, 0, 0]
        assert seen == sorted(seen)
        assert nights.shop.latest.strip() == NightStore(str(nights.shop.out)).last_by_date()[date(2)]
        nights.check_and_rerun()


@pytest.mark.slow
def test_a_cut_off_input_or_a_corrupt_model_stops_the_night(finished, recommender, tmp_path):
    shutil.copytree(finished.folder, tmp_path / "run")
    nights = Nights("uplift score", tmp_path, liftline.Result(tmp_path / "run"), recommender)
    model = tmp_path / "run/model"
    damages = {
        tmp_path / "in" / date(2) / "1.parquet": ("1.parquet, which is cut off", lambda content: content[:-100]),
        model / "saved_model.pb": ("model .* is damaged", lambda content: content[: len(content) // 2]),
        model / "liftline.json": ("liftline.json is damaged", lambda content: content[:-20]),
        next(model.glob("variables/*.data*")): ("model .* is damaged", lambda content: bytes(200) + content[200:]),
    }
    for path, (message, damage) in damages.items():
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        with pytest.raises(liftline.Failure, match=message) as failure:
            nights.shop.night(2)
        assert (failure.value.exit_code, nights.shop.latest[:10]) == (4, date(1))
        path.write_bytes(whole)
        nights.check_and_rerun()
