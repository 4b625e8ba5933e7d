"""What a training job does for its gates: checks before the run, priming, and calibration."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from megaplug.attachment import model_folder
from megaplug.attachment.handle import Handle
from megaplug.base.callback import Metrics
from megaplug.config import GateSkipConfig, ModelArguments
from megaplug.data.batches import Batch, micro_batches, sample_batch
from megaplug.data.sequences import TokenSequences, evenly_spaced
from megaplug.errors import ConfigError
from megaplug.gateskip.budgets import lowest_budget
from megaplug.gateskip.calibration import calibrate
from megaplug.gateskip.gates import require_kind
from megaplug.gateskip.technique import BUDGET, GateSkip
from megaplug.models.fast import backends

log = logging.getLogger(__name__)

PRIMING_LENGTH = 512


def check_budgets(
    config: GateSkipConfig, steps: int, asked: Mapping[str, Sequence[float]]
) -> float | None:
    """Returns the run's last budget, if it has gates.

    The run must reach `budget_end`, and allow the budgets that are `asked` of it by config key.
    """
    if config.enabled and (shortfall := config.shortfall(steps)):
        raise ConfigError(f"{shortfall} Allowed: at most train.steps.")
    last = config.budget_after(steps) if config.enabled else None
    for key, budgets in asked.items():
        if last is None:
            raise ConfigError(f"{key} needs gates, but gateskip.enabled is false.")
        if min(budgets) < (lowest := lowest_budget(last)):
            raise ConfigError(
                f"{key} cannot have {min(budgets)}. Allowed: from {lowest:g} to 1, for a run "
                f"that ends at budget {last:.3g}."
            )
    return last


def check_saved_gates(config: GateSkipConfig, model: ModelArguments) -> None:
    if (saved := model_folder.saved_gates(model)) is None:
        return
    if not config.enabled:
        raise ConfigError(
            f"gateskip.enabled cannot be false: {model.model_name_or_path} was trained with "
            "gates, and needs them. To skip nothing, set gateskip.budget_end=1."
        )
    require_kind(saved.config.kind, config)


def bypass_new_gates(handle: Handle) -> AbstractContextManager[None]:
    """Runs the model without any gates that this job has added."""
    technique = handle.find(GateSkip)
    return technique.gates.bypassed() if technique and technique.is_new else nullcontext()


def start_schedule(
    handle: Handle, config: GateSkipConfig, data: TokenSequences | None, micro_batch_size: int
) -> None:
    """Puts the gates on the job's schedule. Only a run's first start has `data`, to prime on."""
    if (technique := handle.find(GateSkip)) is None:
        return
    technique.gates.restart(config)
    if data is not None and config.priming_tokens and technique.is_new:
        log.info("Measuring how much each branch matters.")
        handle.prime(sample_batch(data, config.priming_tokens, handle.model.device, PRIMING_LENGTH))
    if data is not None and technique.gates.budget < 1:
        batches = _calibration_batches(handle, config, data, micro_batch_size)
        with backends.right_padded(handle.model):
            calibrate(handle.model, technique.gates, batches, others=False)


def calibrate_for_saving(
    handle: Handle, config: GateSkipConfig, data: TokenSequences, micro_batch_size: int
) -> Metrics:
    if handle.gates is None:
        return {}
    with backends.right_padded(handle.model):
        kept = handle.calibrate(_calibration_batches(handle, config, data, micro_batch_size))
    return {"gateskip/calibration_kept": kept, BUDGET: handle.gates.budget}


def _calibration_batches(
    handle: Handle, config: GateSkipConfig, data: TokenSequences, micro_batch_size: int
) -> list[Batch]:
    """Training sequences, so that the share kept on held-out text is a real test."""
    log.info("Calibrating the gates' threshold.")
    sequences = evenly_spaced(data, config.calibration_rows)
    return micro_batches(sequences, micro_batch_size, handle.model.device)
