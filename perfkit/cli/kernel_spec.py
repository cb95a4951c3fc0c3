"""Let the kernels of `perfkit lab` find `%%exercise` and `%%cuda` before any cell has imported perfkit."""

from typing import Any

from jupyter_client.kernelspec import KernelSpec

# Nothing is imported until a magic is used. Setting MagicsManager.lazy_magics as an option would replace the user's
# own. The extension is not perfkit.learn, since a notebook's `%load_ext` would then say that it is already loaded.
_DECLARE_MAGICS = (
    "--IPKernelApp.code_to_run="
    "get_ipython().magics_manager.lazy_magics.setdefault('exercise', 'perfkit.learn.exercises.magic');"
    "get_ipython().magics_manager.lazy_magics.setdefault('cuda', 'perfkit');"
)


class KernelSpecWithMagics(KernelSpec):
    """An installed kernel, with one more argument if it is IPython's. Only the server's copy in memory has it."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        if "ipykernel_launcher" in self.argv and not any("code_to_run" in word for word in self.argv):
            self.argv = [*self.argv, _DECLARE_MAGICS]
