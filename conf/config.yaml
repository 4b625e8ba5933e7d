# Every key and its default comes from the dataclasses in megaplug/config, as `schema`.
# docs/configuration.md describes them.
defaults:
  - schema
  - model: null
  - gateskip: null
  - optim: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # run.json has the config. Hydra would write its own copy even into a folder that is then refused.
  output_subdir: null
  help:
    template: |
      megaplug: fine-tune a language model that learns which tokens may skip which branches.

        python scripts/train.py +experiment=gateskip
        python scripts/train.py +experiment=gateskip data.train=my.jsonl train.steps=200
        python scripts/generate.py model.model_name_or_path=RUN/model 'generate.prompts=["Once"]'

      Config groups, chosen as group=option:

      $APP_CONFIG_GROUPS
      Keys, set as key=value (see docs/configuration.md):

      $CONFIG
