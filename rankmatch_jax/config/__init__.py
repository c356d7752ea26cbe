"""Config keys, config files, recipes, and the construction of learners from a config."""
