"""More kernels of a language model, right and wrong, which played no part in developing the budget rule.

They were written and model-labelled without reading the rule or running it on them. A rule that is tuned to
these cases needs new ones for its score.
"""

from corpus.held_out import attention, experts, layers, losses, optimizers, quantized, recurrent, triton_cases

_FAMILIES = (attention, recurrent, layers, losses, quantized, experts, optimizers, triton_cases)
CORRECT = [case for family in _FAMILIES for case in family.CORRECT]
BUGS = [case for family in _FAMILIES for case in family.BUGS]
