"""Decides what `export.gates=prune` removes. The recovery then heals what is left.

A model's gates propose one plan, and measuring the harm gives another. The one that moves the
model's predictions less is taken. The first rank decides, and leaves its result in the workspace.
"""

import dataclasses
import itertools
import json
import logging
from collections.abc import Sequence
from typing import Any

import torch

from megaplug.attachment import model_folder
from megaplug.base import distributed
from megaplug.base.atomic import atomic_write
from megaplug.data.batches import Batch, own_micro_batches, sample_batch, without_labels
from megaplug.data.general import general_sequences
from megaplug.data.sequences import TokenSequence, evenly_spaced
from megaplug.export import damage, narrowing, pruning
from megaplug.export.narrowing import Narrowing
from megaplug.export.saved import SavedModel
from megaplug.jobs.context import JobContext, max_positions
from megaplug.jobs.recovery.choosing import Starts
from megaplug.jobs.recovery.teacher import Teacher
from megaplug.jobs.recovery.texts import ExportTexts
from megaplug.jobs.recovery.workspace import Workspace
from megaplug.jobs.recovery.writing import PADDING
from megaplug.models.probe import Probe
from megaplug.models.structure import find_branches

log = logging.getLogger(__name__)

LENGTH = {"cpu": 128, "cuda": 512}  # of a sequence. In short ones, heads look needless.
PROBE_TOKENS = {"cpu": 128, "cuda": 2048}  # of each kind of text. Each branch is a pass over them.
ADDED_TOKENS = {"cpu": 6144, "cuda": 65536}  # of general text, and of the model's own writing


def prune(
    context: JobContext,
    starts: Starts,
    texts: ExportTexts,
    workspace: Workspace,
    device: torch.device,
) -> tuple[Starts, dict[str, Any]]:
    """Returns the starts as they are pruned, and the metrics. Every rank must call it."""
    result, cuts = workspace.path / "pruning.json", Narrowing(workspace.path / "cuts.safetensors")

    text = [] if workspace.has(result) else _varied_text(context, starts.best, texts, device)

    def decide() -> Any:
        if not result.exists():
            metrics = _decide(context, starts.best, text, 2 + bool(texts.own), cuts, device)
            with atomic_write(result) as temporary:
                temporary.write_text(json.dumps(metrics))
        return json.loads(result.read_bytes())

    metrics = distributed.broadcast(decide)
    if layers := metrics.get("export/pruned_layers"):
        log.info("Removing layers %s, by %s.", layers, metrics["export/pruned_by"])
        forms = {form: form.changed(removed_layers=layers) for form in vars(starts).values()}
        return Starts(**{name: forms[form] for name, form in vars(starts).items()}), metrics
    log.info(
        "Removing %.1f%% of the blocks' weights, by %s.",
        *(100 * metrics["export/pruned_share"], metrics["export/pruned_by"]),
    )
    refitted = starts.best.changed(narrowing=cuts)  # the cuts fit no other form
    return Starts(refitted, refitted, refitted), metrics


def _varied_text(
    context: JobContext, form: SavedModel, texts: ExportTexts, device: torch.device
) -> list[TokenSequence]:
    """Whatever one kind of text leaves idle would be removed, so it is three kinds in like
    parts."""
    data, tokens = context.job.data, ADDED_TOKENS[device.type]
    length = min(
        LENGTH[device.type], data.seq_len, max_positions(form.meta_model()) or data.seq_len
    )
    shape = context.tokenizer, length, tokens, form.config.vocab_size
    writer = Teacher(context.with_job(data=dataclasses.replace(data, seq_len=length)), form)
    written = writer.write(tokens // length, texts.calibrating, device)
    return [
        *general_sequences("calibrating", *shape),
        *(row[row != PADDING] for row in written),
        *(sequence[:length] for sequence in evenly_spaced(texts.own, tokens // length)),
    ]


def _decide(
    context: JobContext,
    form: SavedModel,
    text: Sequence[TokenSequence],
    kinds: int,
    cuts: Narrowing,
    device: torch.device,
) -> dict[str, Any]:
    log.info("Measuring what the model can best do without.")
    options, gates = context.job.export, model_folder.saved_gates(form.arguments)
    budget = None if gates is None else gates.config.budget_end
    use = None if gates is None else model_folder.saved_use(gates)
    sample = sample_batch(text, kinds * PROBE_TOKENS[device.type], device, LENGTH[device.type])
    with form.running(device) as model:
        probe = Probe(model, without_labels(sample))
        if not narrowing.applies(options, form.config):
            return _choose_layers(
                probe, use, pruning.layers_to_remove(options, form.config, budget)
            )
        batches = own_micro_batches(text, context.micro_batch_size, device)
        return _choose_units(probe, use, pruning.share_to_remove(options, budget), batches, cuts)


def _choose_layers(probe: Probe, use: list[float] | None, count: int) -> dict[str, Any]:
    model, plans = probe.model, {}
    if use is not None:
        names = [branch.name for branch in find_branches(model)]
        plans["gates"] = pruning.least_used(model, dict(zip(names, use, strict=True)), count)
    plans["damage"] = damage.least_needed_layers(probe, count)
    best = min(plans, key=lambda by: probe.divergence(damage.without_layers(model, plans[by])))
    return {"export/pruned_layers": plans[best], "export/pruned_by": best}


def _choose_units(
    probe: Probe,
    use: list[float] | None,
    share: float,
    batches: Sequence[Batch],
    file: Narrowing,
) -> dict[str, Any]:
    units = narrowing.units_of(probe.model)
    curves = {} if use is None else {"gates": damage.curves_from_gates(units, use)}
    curves["damage"] = damage.damage_curves(probe, units, batches)
    plans = {by: damage.plan(units, own, share) for by, own in curves.items()}
    cuts: dict[str, list[Any]] = {by: [] for by in plans}
    for at, (one, steps) in enumerate(damage.each_branchs_cuts(probe.model, units, batches)):
        wanted = {by: one.choices.index(counts[at]) for by, counts in plans.items()}
        for step, cut in itertools.islice(enumerate(steps), 1, 1 + max(wanted.values())):
            for by in (by for by in plans if wanted[by] == step):
                cuts[by].append((one, cut))
    harms = {by: probe.divergence([damage.with_cut(*two) for two in cuts[by]]) for by in plans}
    for by, harm in harms.items():
        log.info("Pruning by %s gives a KL divergence of %.3f, before healing.", by, harm)
    best = min(harms, key=harms.__getitem__)
    chosen = {one.branch.name: (cut.kept.cpu(), cut.weight.cpu()) for one, cut in cuts[best]}
    file.write(plans[best], chosen)
    return {
        "export/pruned_share": narrowing.removed_share(units, plans[best]),
        "export/pruned_key_value_heads": plans[best][::2],
        "export/pruned_mlp_widths": plans[best][1::2],
        "export/pruned_by": best,
    }
