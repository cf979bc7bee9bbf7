"""All that a router needs to know about a pool, and its form in a Describe reply."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from moeserve.spec.model import Activation, ModelSpec
from moeserve.spec.placement import Placement, ShardPlan
from moeserve.spec.scheme import Format, Scheme
from moeserve.v1 import experts_pb2 as pb

_SPEC_FIELDS = ("family", "experts", "top_k", "hidden", "intermediate", "bias", "weight_on_input")


@dataclass(frozen=True)
class Topology:
    model: str
    fingerprint: str
    spec: ModelSpec
    placement: Placement
    endpoints: Mapping[int, str]  # HOST:PORT by shard id, of the shards that serve

    def uncovered(self) -> dict[int, tuple[int, ...]]:
        """By layer, the experts with a slice that no serving shard holds."""
        serving = [plan for plan in self.placement.shards if plan.shard in self.endpoints]
        everyone, uncovered = set(range(self.spec.experts)), {}
        for layer in self.spec.layers:
            held: list[set[int]] = [set() for _ in self.placement.slices]
            for plan in serving:
                held[plan.slice].update(plan.experts.get(layer, ()))
            if missing := everyone - everyone.intersection(*held) if held else everyone:
                uncovered[layer] = tuple(sorted(missing))
        return uncovered


def encode(topology: Topology) -> pb.DescribeResponse:
    spec = topology.spec
    message = pb.DescribeResponse(
        model=pb.Model(
            name=topology.model,
            fingerprint=topology.fingerprint,
            layers=[pb.Layer(number=n, **asdict(spec.layers[n])) for n in sorted(spec.layers)],
            activation=pb.Activation(**asdict(spec.activation)),
            **{name: getattr(spec, name) for name in _SPEC_FIELDS},
        ),
        slices=[pb.Slice(start=rows.start, stop=rows.stop) for rows in topology.placement.slices],
        shards=[
            pb.Shard(
                id=plan.shard,
                slice=plan.slice,
                address=topology.endpoints.get(plan.shard),
                experts={layer: pb.ExpertIds(ids=ids) for layer, ids in plan.experts.items()},
            )
            for plan in topology.placement.shards
        ],
    )
    message.version = hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()[:16]
    return message


def decode(message: pb.DescribeResponse) -> Topology:
    model, activation = message.model, message.model.activation
    spec = ModelSpec(
        layers={
            layer.number: Scheme(
                Format(layer.format), layer.fp8_activations, layer.ue8m0, layer.static_activations
            )
            for layer in model.layers
        },
        activation=Activation(
            activation.limit if activation.HasField("limit") else None,
            activation.alpha,
            activation.up_offset,
        ),
        **{name: getattr(model, name) for name in _SPEC_FIELDS},
    )
    plans = tuple(
        ShardPlan(shard.id, shard.slice, {n: tuple(held.ids) for n, held in shard.experts.items()})
        for shard in message.shards
    )
    placement = Placement(tuple(range(rows.start, rows.stop) for rows in message.slices), plans)
    endpoints = {shard.id: shard.address for shard in message.shards if shard.address}
    return Topology(model.name, model.fingerprint, spec, placement, endpoints)
