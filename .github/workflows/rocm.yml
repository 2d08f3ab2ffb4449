name: ROCm

# No pull_request trigger: a fork's code must not run on our own machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# Runs share the GPUs and the image's tag.
concurrency: rocm

jobs:
  test:
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/test_rocm.sh
