name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # .ci/run keeps a torch that is already there, and the default build brings all of CUDA.
      - name: Install a CPU build of torch
        run: pip install --index-url https://download.pytorch.org/whl/cpu "$(grep '^torch==' constraints.txt)"
      - name: Make room for the CUDA builds that the tests download
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # The tests of several hosts need root for network namespaces and SLURM.
      - run: sudo env "PATH=$PATH" "LD_LIBRARY_PATH=$LD_LIBRARY_PATH" .ci/run
