# From the checkout: micromamba create -f environment.yml && micromamba activate pcnum
name: pcnum
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      - --editable .[notebooks,dev]
