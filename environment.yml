# From the checkout: micromamba create -f environment.yml && micromamba activate pcnum
name: pcnum
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu>=2.11  # for a GPU, write pytorch-gpu, which brings CUDA with it
  - numpy>=2.0
  - mpmath>=1.3
  - matplotlib-base>=3.9
  - seaborn-base>=0.13.2
  - jupyterlab>=4.2
  - pandas>=2.2.3
  - scipy>=1.13
  - numba>=0.61.2,<0.69
  - python-flint>=0.8
  - tabulate>=0.9
  - sphinx>=8.1
  - myst-nb>=1.3
  - furo>=2024.8
  - python-lmdb>=1.5
  - pytest>=8
  - hypothesis>=6.100
  - hatchling>=1.27
  - pip
  - pip:  # pcnum itself, and the small packages that are not named above
      - tueplots>=0.2
      - sphinx-mathjax-offline==0.0.2
      - --editable .[notebooks]
