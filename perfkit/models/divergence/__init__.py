"""Which layer of a model is the first to be wrong. docs/models.md states the rule."""
