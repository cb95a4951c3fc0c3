"""Find the first layer of a model that is wrong. docs/models.md states the rule."""
