"""Keeps what a model was trained on out of what it is scored on."""

from pathlib import Path

from megaplug import model_folder
from megaplug.config import JobConfig
from megaplug.data import splits
from megaplug.data.sources import name_of
from megaplug.data.splits import Split
from megaplug.errors import ConfigError, DataError
from megaplug.reporting.run_folder import RunFolder


def trained_on(job: JobConfig) -> list[Split]:
    """The texts that the job's model was trained on by earlier runs, as far as it records them."""
    if job.model.from_scratch:
        return []
    path = str(job.model.model_name_or_path)
    if (record := model_folder.training_data_of(path).get(splits.FILE)) is not None:
        return splits.read_splits(record, f"{path}/{splits.FILE}")
    if Path(path).is_dir() and job.eval.enabled:
        _require_the_runs_split(job, RunFolder(Path(path).resolve().parent))
    return []


def require_little_overlap(share: float, job: JobConfig) -> None:
    if share > job.data.max_overlap_share:
        scored = f"data.eval, {name_of(job.data.eval)}," if job.data.eval else "the held-out text"
        raise DataError(
            f"{share:.0%} of {scored} is in the training text too, so its perplexity would be too "
            "good. Remove the copies, or name other text as data.eval. To score it all the same, "
            "raise data.max_overlap_share."
        )


def _require_the_runs_split(job: JobConfig, run: RunFolder) -> None:
    """A model folder without that record can still be held against the run that it lies in."""
    record = run.read_record()
    if record.get("command") != "train":
        return
    trained, scored = record["config"]["data"], job.data.eval or job.data.train
    if Path(name_of(trained["train"])).name != Path(name_of(scored)).name:
        return
    share = 0 if trained["eval"] else trained["held_out_share"]
    if job.data.eval or isinstance(share, str) or job.data.held_out_share > share:
        raise ConfigError(
            f"The model was trained on {name_of(scored)}, less a held-out share of {share}. Score "
            "other text as data.eval, or this with at most that data.held_out_share."
        )
