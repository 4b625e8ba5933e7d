"""Keeps what a model was trained on out of what it is scored on."""

from pathlib import Path
from typing import Any

from megaplug import model_folder
from megaplug.config import JobConfig
from megaplug.data import splits
from megaplug.data.corpus import Corpus, build_corpus
from megaplug.data.sources import name_of
from megaplug.data.splits import Split
from megaplug.errors import ConfigError, DataError
from megaplug.reporting.console import progress_of
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.checkpoints.folders import Checkpoint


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


def corpus_for_training(
    job: JobConfig, tokenizer: Any, resumed: Checkpoint | None
) -> tuple[Corpus, list[Split]]:
    """Also all that the model will have been trained on, once it is trained on this."""
    earlier = trained_on(job)
    if resumed is not None and "splits" in resumed.manifest:
        earlier = [Split(**split) for split in resumed.manifest["splits"]]
    corpus = build_corpus(job.data, tokenizer, progress_of, earlier)
    is_unrecorded = resumed is not None and "splits" not in resumed.manifest
    if resumed and is_unrecorded and resumed.manifest["data"]["train"] != corpus.train.digest():
        # The first release's checkpoints do not say which part of the text was held out.
        earlier = [*earlier, corpus.split.with_nothing_held_out()]
        corpus = build_corpus(job.data, tokenizer, progress_of, earlier)
    return corpus, [*(split for split in earlier if split != corpus.split), corpus.split]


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
