"""Planning under `--per`, where a unit is one period and the fields around one scene."""
