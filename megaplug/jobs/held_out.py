"""Keeps what a model was trained on out of what it is scored on.

A model's folder records its texts, but not their single records, since it may be published. The
digests of those stay in the run folder, and are used while the model lies there.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from megaplug.attachment import model_folder
from megaplug.base.atomic import atomic_write
from megaplug.base.causal_lm import CausalLM
from megaplug.config import DataConfig, JobConfig
from megaplug.config.checking import sources_in
from megaplug.data import splits
from megaplug.data.corpus import Corpus, History, build_corpus, held_out_sequences
from megaplug.data.sequences import Scored
from megaplug.data.sources.source import name_of
from megaplug.data.splits import Split
from megaplug.errors import ConfigError, DataError
from megaplug.jobs.context import check_seq_len, check_token_ids
from megaplug.reporting.console import show_progress
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.checkpoints.folders import Checkpoint


def trained_on(job: JobConfig) -> History:
    """What the job's model was trained on by earlier runs, as far as that is recorded."""
    if job.model.from_scratch:
        return History()
    path = str(job.model.model_name_or_path)
    run = RunFolder(Path(path).resolve().parent)
    if (record := model_folder.training_data_of(path).get(splits.FILE)) is not None:
        return History(splits.read_splits(record, f"{path}/{splits.FILE}"), _documents_in(run))
    if Path(path).is_dir() and job.eval.enabled:
        _require_the_runs_split(job.data, run)
    return History()


def sequences_to_score(job: JobConfig, tokenizer: Any, meta_model: CausalLM) -> Scored:
    """The sequences that a training run with the same `data` and `eval` keys is scored on."""
    check_seq_len(job.data.seq_len, meta_model)
    sequences = held_out_sequences(job.data, tokenizer, show_progress, trained_on(job))
    check_token_ids(sequences.highest, meta_model)
    return Scored(sequences, job.eval.max_rows)


def corpus_for_training(
    job: JobConfig, tokenizer: Any, resumed: Checkpoint | None
) -> tuple[Corpus, History]:
    """Returns the corpus, and all that the model will have been trained on after this run."""
    earlier = trained_on(job)
    corpus = build_corpus(job.data, tokenizer, show_progress, earlier)
    if resumed and (before := _on_other_text(resumed, job.data, tokenizer, corpus, earlier)):
        corpus = build_corpus(job.data, tokenizer, show_progress, earlier := before)
    return corpus, earlier.after(corpus)


def _on_other_text(
    resumed: Checkpoint, data: DataConfig, tokenizer: Any, corpus: Corpus, given: History
) -> History | None:
    """What a checkpoint was trained on, unless that is just this corpus, after the model's own."""
    if "splits" in resumed.manifest:
        recorded = [Split(**split) for split in resumed.manifest["splits"]]
        if recorded == given.after(corpus).splits:
            return None
        return History(recorded, _documents_in(RunFolder(resumed.path.parents[1])))
    if resumed.manifest["data"]["train"] == corpus.train.digest():
        return None
    # The first release recorded no split, and read a data.eval inside data.train's folder too.
    everything = dataclasses.replace(data, eval=None, held_out_share=0)
    return given.after(build_corpus(everything, tokenizer, show_progress))


def record_documents(history: History, run: RunFolder) -> None:
    with atomic_write(run.trained_documents) as temporary, temporary.open("wb") as file:
        np.save(file, history.documents)


def require_little_overlap(share: float, data: DataConfig, source: str = "") -> None:
    """`source` is a name in a mixture."""
    if share > data.max_overlap_share:
        scored = f"data.eval, {name_of(data.eval)}," if data.eval else "the held-out text"
        scored = f"the held-out text of {source}" if source else scored
        raise DataError(
            f"{share:.0%} of {scored} is in the training text too, so its perplexity would be too "
            "good. Remove the copies, or name other text as data.eval. To score it all the same, "
            "raise data.max_overlap_share."
        )


def _documents_in(run: RunFolder) -> Any:
    try:
        return np.load(run.trained_documents, allow_pickle=False)
    except FileNotFoundError:
        return History().documents
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"{run.trained_documents} is damaged: {error}") from None


def _require_the_runs_split(data: DataConfig, run: RunFolder) -> None:
    """A model folder without that record can still be held against the run that it lies in."""
    record = run.read_record()
    if record.get("command") != "train":
        return
    trained, scored = record["config"]["data"], data.eval or data.train
    if Path(name_of(trained["train"])).name not in (
        Path(name_of(s)).name for s in sources_in(scored)
    ):
        return
    share = 0 if trained["eval"] else trained["held_out_share"]
    if data.eval or isinstance(share, str) or data.held_out_share > share:
        raise ConfigError(
            f"The model was trained on {name_of(scored)}, less a held-out share of {share}. Score "
            "other text as data.eval, or this with at most that data.held_out_share."
        )
