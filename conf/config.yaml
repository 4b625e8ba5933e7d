# Every key and its default comes from the dataclasses in megaplug/config, as `schema`.
# docs/reference.md describes them.
defaults:
  - schema
  - model: null
  - gateskip: null
  - optim: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # With the microseconds, commands that start in the same second get a folder each.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  # run.json has the config. Hydra would write its own copy even into a folder that is then refused.
  output_subdir: null
  callbacks:
    sweep:
      _target_: megaplug.cli.sweep_start.CheckingJobs
    secrets:
      _target_: megaplug.cli.secrets.HidingSecrets
  help:
    template: |
      megaplug: fine-tune a language model, with or without learned skipping, and export a GGUF.

        megaplug train +experiment=sft data.train=chats.jsonl
        megaplug train +experiment=gateskip data.train=my.jsonl train.steps=200
        megaplug train -m +experiment=gateskip gateskip.budget_end=0.9,0.8 optim.lr=1e-4,3e-4
        megaplug generate model.model_name_or_path=RUN/model 'generate.prompts=["Once"]'

      Choose an option of a config group as model=OPTION. The groups experiment and sweep need a
      plus, as in +experiment=OPTION. The groups under megaplug/ are the same, for other Hydra apps.

      $APP_CONFIG_GROUPS
      Set any key as key=value. `--cfg job` shows them all, and docs/reference.md describes them.
      `--config-dir DIR` adds your own options.
