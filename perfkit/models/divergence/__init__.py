"""Which layer of a model is the first to be wrong. docs/diverge.md states the rule."""
