# Every key, with its default from the dataclasses in megaplug/config, and the groups that set them.
# Another app lists this in its own defaults.
defaults:
  - megaplug_schema
  - model: null
  - gateskip: null
  - optim: null
