"""The models beside the trained one: a reference, teacher, reward model, critic, autoencoder or text encoder."""

from dataclasses import replace
from typing import NamedTuple

from preflight.estimate.gpu import optimizer, weights
from preflight.estimate.gpu.activations import activations, inference_bytes
from preflight.estimate.gpu.batch import Batch, micro_batch
from preflight.estimate.gpu.gradients import gradients
from preflight.estimate.gpu.network import network_inference_bytes
from preflight.estimate.gpu.plan import EXACT, FP32, GUESSED, HALF, Plan
from preflight.records.estimate import Gap, Range, Term, total_size
from preflight.records.model import ModelSize
from preflight.records.sizes import Sizes

TITLES = {
    "reference": "reference model",
    "teacher": "teacher model",
    "reward": "reward model",
    "critic": "critic",
    "vae": "autoencoder",
    "text_encoder": "text encoder",
}
_DIFFUSION_ROLES = ("vae", "text_encoder")  # trainers never shard these, and may drop them once outputs are cached
_LIKELY, _POSSIBLE = Range(0, 1, 1), Range.up_to(1)


class Companion(NamedTuple):
    """A further model, and how sure it is that a rank holds it."""

    role: str
    plan: Plan
    presence: Range

    @property
    def title(self) -> str:
        """What the report calls it."""
        return TITLES[self.role]


def companions(plan: Plan, sizes: Sizes) -> tuple[list[Companion], list[Gap]]:
    """Return the further models that the job names or its objective implies, and those that could not be sized."""
    job, found, gaps = plan.job, [], []
    for role, title in TITLES.items():
        named, model = getattr(job.models, role), sizes.models.get(role)
        presence = EXACT if named and job.is_certain(f"models.{role}") else _LIKELY
        if named == "none":
            continue
        if model and named != "same":
            found.append(Companion(role, _plan_of(plan, model), presence))
        elif named == "same":
            found.append(Companion(role, plan, presence))
        elif named or role in sizes.models or (role == "teacher" and job.train.objective == "distill"):
            gaps.append(
                Gap(f"the {title}", f"set models.{role} to its folder, or to a size such as 7B", f"models.{role}")
            )
        elif implied := _implied(plan, role):
            found.append(Companion(role, plan, implied))
    return found, gaps


def _implied(plan: Plan, role: str) -> Range | None:
    """With adapters, the reference is the base model with them switched off. GRPO has one only with a KL penalty."""
    objective = plan.job.train.objective
    if role == "reference" and not plan.has_adapters:
        return {"dpo": _LIKELY, "kto": _LIKELY, "ppo": _LIKELY, "grpo": _POSSIBLE}.get(objective)
    if objective == "ppo":  # either may be a head on the trained model
        return {"reward": _POSSIBLE if plan.has_adapters else _LIKELY, "critic": _POSSIBLE}.get(role)
    return None


def _plan_of(plan: Plan, model: ModelSize) -> Plan:
    trained = round(plan.trained * model.parameters / plan.total)
    doubt = GUESSED if model.guessed else EXACT
    return replace(plan, model=model, total=model.parameters, trained=trained, quant_bits=model.quant_bits, doubt=doubt)


def resident_terms(companion: Companion) -> list[Term]:
    """Return what a further model holds through the whole step."""
    plan = companion.plan
    if companion.role == "critic":
        state = [*weights.weights(plan), *gradients(plan), *optimizer.optimizer_state(plan)]
        return [_term(companion, "critic", total_size(state))._replace(kind="mixed")]
    return [] if plan.job.models.offload else [frozen_weights(companion)]


def frozen_weights(companion: Companion) -> Term:
    """Return the weights of a frozen model. A script may leave them in fp32, or quantize them too."""
    plan, job = companion.plan, companion.plan.job
    usual: float = FP32 if job.train.precision == "fp32" else HALF
    most = FP32 if plan.is_mixed and plan.strategy == "ddp" and not plan.splits_model else usual
    least = job.model.quant_bits / 8 if job.model.method == "qlora" else plan.packed_bytes or HALF
    if plan.quant_bits:
        usual, least = weights.quantized_bytes(plan), plan.quant_bits / 8
    share, presence = plan.weight_share, companion.presence
    if companion.role in _DIFFUSION_ROLES:
        share, presence = EXACT, presence.uncertain()
    elif job.train.offload == "all" and plan.shards_weights:
        presence = _POSSIBLE
    term = plan.term(companion.title, "weights", plan.total, Range(least, usual, most) * presence, share)
    return term._replace(unknown=term.unknown or _unknown(companion))


def running_terms(companion: Companion) -> list[Term]:
    """Return what a further model adds while it runs. Its logits are counted with the loss."""
    plan, model = companion.plan, companion.plan.model
    terms = [frozen_weights(companion)] if plan.job.models.offload and companion.role != "critic" else []
    sample = Range()
    if model and model.network:
        sample = network_inference_bytes(plan, model.network)
    elif model and model.architecture and companion.role == "critic":
        found = activations(plan, model.architecture)
        size = total_size([*found.kept, *found.one_layer, *found.in_flight])
        return [_term(companion, "the critic's activations", size.uncertain())]
    elif model and model.architecture:
        sample = inference_bytes(plan, model.architecture)
    batch = Batch.of(plan, micro_batch(plan), is_text=False)
    name = f"the {companion.title}'s activations"
    return [*terms, batch.term(name, "activations", sample.uncertain() * companion.presence)]


def _term(companion: Companion, name: str, size: Range) -> Term:
    return Term.of(name, "activations", size * companion.presence, unknown=_unknown(companion))


def _unknown(companion: Companion) -> Gap | None:
    if companion.presence is EXACT:
        return None
    key = f"models.{companion.role}"
    return Gap(f"whether the {companion.title} stays on the GPU", f"set {key} to a model, or to none", key)
