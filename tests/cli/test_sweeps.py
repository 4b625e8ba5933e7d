import json
import shutil

import pytest
import yaml

from megaplug import Callback
from megaplug.cli.report import report
from megaplug.errors import ConfigError
from megaplug.reporting.ranking import Ranking, jobs_in
from megaplug.reporting.run_folder import RunFolder
from tests.commands import Run, megaplug, run, values_of, wandb_history, wandb_records
from tests.reporting.page import Page


@pytest.fixture(scope="module")
def job(model_path, text):
    return (
        *("-m", "+experiment=gateskip", f"model.model_name_or_path={model_path}"),
        *(f"data.train={text}", "data.seq_len=32", "train.steps=6", "eval.max_rows=8"),
        *("export.enabled=false", "report.enabled=false", "generate.prompts=[]"),
    )


@pytest.fixture(scope="module")
def swept(job, tmp_path_factory):
    """A budget of 0.1 is refused only by the job, once it has made its gates."""
    keys = ("gateskip.budget_end=0.9,0.1,0.8", "optim.lr=1e-4,3e-3")
    return run("train", tmp_path_factory.mktemp("sweeps") / "sweep", *job, *keys)


def jobs_of(sweep, numbers=(0, 1, 4, 5)):
    return {str(number): Run(sweep.folder / str(number), 0, "") for number in numbers}


def test_a_failed_job_spares_the_rest_and_fails_the_sweep(swept):
    assert swept.status == 1
    assert "Traceback" not in swept.output
    budgets = [one.summary["gateskip/budget"] for one in jobs_of(swept).values()]
    assert budgets == [0.9, 0.9, 0.8, 0.8]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["optim.beta1=0.9,7"], "in the job with optim.beta1=7: optim.beta1 cannot be 7"),
        (["train.batch_size=range(2,-1,-1)"], "train.batch_size cannot be 0"),
        (["data.train=sotu,none.txt"], "data.train: "),
        (["optim=sampled,none"], "Could not find 'optim/none'"),
        (["+sweep=optuna", "optim.beta1=interval(0.5,1.5)"], "optim.beta1 cannot be 1.5"),
        (["hydra/launcher=submitit_local", "train.seed=0,-1"], "train.seed cannot be -1"),
    ],
    ids=str,
)
def test_a_wrong_value_in_any_job_stops_the_sweep_before_its_first(job, tmp_path, keys, message):
    done = run("train", tmp_path / "sweep", *job, *keys)
    assert (done.status, "Traceback" in done.output) == (1, False)
    assert message in done.output
    assert not (done.folder / "0").exists()


def test_a_job_may_use_what_hydra_tells_it(job, tmp_path):
    keys = (
        "train.seed=${hydra:job.num}",
        "wandb.name=${hydra:runtime.output_dir}",
        "train.steps=1,2",
    )
    done = run("train", tmp_path / "sweep", *job, *keys, "wandb.mode=disabled").succeeded()
    assert json.loads((done.folder / "1/run.json").read_text())["config"]["train"]["seed"] == 1


def test_each_job_has_its_own_wandb_run_in_the_sweeps_group(swept):
    runs = [next(wandb_records(one.folder, "run")) for one in jobs_of(swept).values()]
    assert len({one.run_id for one in runs}) == 4
    assert {one.run_group for one in runs} == {f"{swept.folder.parent.name}/sweep"}
    assert runs[3].display_name == "5: gateskip.budget_end=0.8 optim.lr=0.003"
    assert [values_of(one.config.update)["optim"]["lr"] for one in runs] == [1e-4, 3e-3] * 2
    for one in jobs_of(swept).values():
        assert [s["train/loss"] for s in wandb_history(one.folder)] == one.series("train/loss")


def test_the_report_ranks_the_jobs_and_says_why_some_have_failed(swept, tmp_path):
    moved = shutil.copytree(swept.folder, tmp_path / "<b>moved")
    (moved / "report.html").unlink()  # the sweep has written one too
    done = megaplug("report", moved, cwd=tmp_path).succeeded()

    jobs = jobs_of(swept)
    expected = sorted(jobs, key=lambda name: jobs[name].summary["eval/perplexity"])
    head, *rows = (line.split() for line in done.output.splitlines()[:7])
    assert [row[1] for row in rows] == [*expected, "2", "3"]
    assert head[-2:] == ["gateskip.budget_end", "optim.lr"]
    page = Page(moved / "report.html")
    assert "Job 2: The run has ended: gateskip.stand_in_share cannot be" in page.text
    assert "<b>moved: 6 jobs" in page.text
    assert len(page.pictures) == 1


def test_the_front_has_the_jobs_that_none_beats_with_as_little_compute(tmp_path):
    metrics = {"a": (0.7, 30.0), "b": (0.8, 31.0), "c": (0.9, 20.0), "dense": (None, 21.0)}
    for name, (kept, perplexity) in metrics.items():
        (folder := RunFolder(tmp_path / name)).path.mkdir()
        folder.write_config("eval", {})
        folder.write_summary({"eval/perplexity": perplexity, "gateskip/kept": kept})
    jobs = list(jobs_in(tmp_path))
    assert [job.name for job in Ranking(jobs, None, False).front()] == ["a", "c"]
    assert Ranking(jobs, "gateskip/kept", True).jobs[0].name == "dense"
    assert Ranking(jobs, None, False).notes() == []
    with pytest.raises(ConfigError, match="The nearest is eval/perplexity"):
        report(tmp_path, by="eval/ppl")
    with pytest.raises(ConfigError, match="is not a folder"):
        report(tmp_path / "absent")


class Breaking(Callback):
    def __init__(self, breaks):
        self.breaks = breaks

    def on_step_end(self, step):
        return {"one": 1 / (not self.breaks)}


BREAKING = f"+callbacks.bug._target_={__name__}.Breaking"


def test_jobs_on_two_ranks_outlast_a_bug_in_one_and_agree_with_one_rank(job, swept, tmp_path):
    keys = (
        "gateskip.budget_end=0.9",
        "optim.lr=1e-4",
        BREAKING,
        "+callbacks.bug.breaks=true,false",
    )
    done = run("train", tmp_path / "sweep", *job, *keys, "parallel.nproc=2")
    assert done.status == 1
    assert "ZeroDivisionError" in done.output
    assert "Traceback" in done.output
    said = Page(done.folder / "report.html").text
    assert "has failed with ZeroDivisionError" in said
    assert "Traceback" not in said
    losses = jobs_of(done, [1])["1"].series("train/loss")
    assert losses == pytest.approx(jobs_of(swept)["0"].series("train/loss"), rel=1e-5)


def test_optuna_is_told_each_jobs_objective_and_outlasts_a_failed_one(job, tmp_path):
    keys = ("+sweep=optuna", "hydra.sweeper.n_trials=4", "wandb.mode=disabled", BREAKING)
    done = run("train", tmp_path / "sweep", *job, *keys, "+callbacks.bug.breaks=true,false")
    scores = {
        json.loads(path.read_text()).get("eval/perplexity"): path.parent
        for path in done.folder.glob("*/summary.json")
    }
    assert done.status == 1
    assert 2 <= len(scores) < 4
    best = yaml.safe_load((done.folder / "optimization_results.yaml").read_text())
    assert best["best_value"] == min(scores)
    config = json.loads((scores[min(scores)] / "run.json").read_text())["config"]
    assert best["best_params"]["optim.lr"] == config["optim"]["lr"]


def test_a_search_for_a_figure_that_no_job_has_ends_after_one_trial(job, tmp_path):
    keys = ("+sweep=optuna", "hydra.sweeper.n_trials=3", "sweep.objective=eval/ppl")
    done = run("train", tmp_path / "sweep", *job, *keys, "wandb.mode=disabled")
    assert done.status == 1
    assert done.output.count("sweep.objective cannot be 'eval/ppl'") == 1
    assert "Traceback" not in done.output
