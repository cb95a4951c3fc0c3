# From this folder: conda env create -f environment.yml
# On a machine with no GPU, set CONDA_OVERRIDE_CUDA=12.9 first.
name: perfkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch 2.10.* cuda*  # plain "pytorch" resolves to a CPU build
  - cloudpickle>=3
  - cupy>=13.4
  - cuda-pathfinder>=1.4
  - cuda-cudart-dev  # cuda_fp16.h, for NVRTC
  - cxx-compiler  # for the emulator
  - filelock>=3.13
  - huggingface_hub>=0.26  # the extra `hub`, with which backends.ipynb downloads its model
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - loky>=3.5
  - matplotlib-base>=3.9
  - nvidia-ml-py>=12.535
  - pandas>=2.2
  - platformdirs>=4
  - pydantic>=2.7
  - pygments>=2.17
  - safetensors>=0.4.3
  - scipy>=1.11
  - tabulate>=0.9
  - tqdm>=4.66
  - typer>=0.15
  - pip
  - pip:
      - torchvision==0.25.*  # the one for torch 2.10; a later one would replace torch
      - --editable .[onnx]
