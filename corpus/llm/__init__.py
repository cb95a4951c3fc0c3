"""The kernels of a language model, right and wrong, which round where GPU kernels do.

The budget rule was developed on these cases, so they do not show how it does on kernels that are new to it.
"""

from corpus.llm import attention, layers, losses, optimizers, quantized, triton_cases

_FAMILIES = (attention, layers, losses, quantized, optimizers, triton_cases)
CORRECT = [case for family in _FAMILIES for case in family.CORRECT]
BUGS = [case for family in _FAMILIES for case in family.BUGS]
