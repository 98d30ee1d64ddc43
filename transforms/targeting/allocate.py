"""Spend a budget on offers in three passes: find the boundary, settle it, and give each unit its arm."""

import dataclasses

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.stats.budget import NO_ARM, Boundary, Offers, at, spend_by_bin
from liftline.stats.hashing import pair_keys
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise
from liftline.transforms.targeting.offers import OWN, Campaign
from liftline.transforms.uplift.identity import Identity

SAMPLED_STEPS, PRIORITY_BINS = 200_000, 20_000
TARGETS, ASSIGNMENTS = "targets", "assignments"


@dataclasses.dataclass(frozen=True)
class Allocated:
    """The rows of a batch of offers that got an arm."""

    rows: pa.RecordBatch
    arm: np.ndarray
    gain: np.ndarray
    cost: np.ndarray
    treated: np.ndarray  # False for those held back


class Allocate(beam.PTransform):
    """From three PCollections that read the same `offer_rows`, to `Allocated`. `sample` has their `sampled_steps`."""

    def __init__(self, campaign: Campaign, sample: beam.PCollection) -> None:
        super().__init__()
        self._campaign, self._sample = campaign, sample

    def expand(self, reads: tuple[beam.PCollection, ...]) -> beam.PCollection:
        campaign, known = self._campaign, beam.pvalue.AsSingleton
        edges = known(self._sample | "Edges" >> beam.Map(_edges))
        boundary = known(
            reads[0]
            | Summarise(_spend, campaign, edges)
            | "Boundary" >> beam.Map(lambda spend, edges: Boundary.of(edges, spend, campaign.quantised_limit), edges)
        )
        settled = reads[1] | Summarise(_Contenders.of, campaign, boundary) | "Fill" >> beam.Map(_Contenders.settled)
        return reads[2] | "Assign" >> beam.Map(_assign, campaign, boundary, known(settled))


def targets(chosen: Allocated, campaign: Campaign, identity: Identity, _control: str) -> pa.RecordBatch:
    offer = {"arm": pa.array(list(campaign.costs)).take(chosen.arm), "cost": chosen.cost, "expected_gain": chosen.gain}
    return pa.record_batch(_own(chosen, identity) | offer).filter(chosen.treated)


def assignments(chosen: Allocated, campaign: Campaign, identity: Identity, control: str) -> pa.RecordBatch:
    arms = pa.array([*campaign.costs, control])
    propensity = np.where(chosen.treated, 1 - campaign.holdback, campaign.holdback)
    received = arms.take(np.where(chosen.treated, chosen.arm, len(arms) - 1))
    offered = {"offered": arms.take(chosen.arm)} if len(campaign.costs) > 1 else {}
    return pa.record_batch(_own(chosen, identity) | {"arm": received, "propensity": propensity} | offered)


def totals(chosen: Allocated, campaign: Campaign) -> dict[tuple[str, str], float]:
    """By (metric, arm)."""
    figures = {"treated": chosen.treated, "held_back": ~chosen.treated}
    figures |= {"spend": chosen.cost * chosen.treated, "expected_gain": chosen.gain * chosen.treated}
    return {
        (name, arm): float(column[chosen.arm == number].sum())
        for name, column in figures.items()
        for number, arm in enumerate(campaign.costs)
    }


def _own(chosen: Allocated, identity: Identity) -> dict[str, pa.Array]:
    return {name: chosen.rows[OWN.format(name)] for name in identity.names}


def sampled_steps(offers: Offers) -> Sample:
    steps = offers.steps()
    return Sample.of(
        {"priority": steps.priority}, pair_keys(offers.keys[steps.unit], steps.arm), SAMPLED_STEPS
    ).trimmed()


def _edges(sample: Sample | None) -> np.ndarray:
    assert sample
    priorities = np.sort(sample.rows()["priority"].to_numpy())
    return np.unique(priorities[:: len(priorities) // PRIORITY_BINS + 1])


def _spend(batch: pa.RecordBatch, campaign: Campaign, edges: np.ndarray) -> np.ndarray:
    return spend_by_bin(campaign.offers_in(batch), edges)


@dataclasses.dataclass(frozen=True)
class _Contenders:
    offers: Offers
    boundary: Boundary

    @classmethod
    def of(cls, batch: pa.RecordBatch, campaign: Campaign, boundary: Boundary) -> "_Contenders":
        return cls(boundary.contenders(campaign.offers_in(batch)), boundary)

    def __add__(self, other: "_Contenders") -> "_Contenders":
        return _Contenders(self.boundary.contenders(self.offers + other.offers), self.boundary)

    def settled(self) -> dict[str, np.ndarray]:
        offers = self.offers[np.argsort(self.offers.keys)]
        return {"keys": offers.keys, "arms": self.boundary.filled(offers)}


def _assign(batch: pa.RecordBatch, campaign: Campaign, boundary: Boundary, settled: dict[str, np.ndarray]) -> Allocated:
    offers = campaign.offers_in(batch)
    arms, contended = offers.arms_down_to(boundary.cut), np.isin(offers.keys, settled["keys"])
    arms[contended] = settled["arms"][np.searchsorted(settled["keys"], offers.keys[contended])]
    units = np.flatnonzero(arms != NO_ARM)
    gain, cost = (at(each, units, arms[units]) for each in campaign.packed(batch))
    return Allocated(batch.take(units), arms[units], gain, cost, offers.charged[units])
