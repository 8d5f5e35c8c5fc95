name: weekly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  frameworks:
    name: ${{ matrix.target }} on the ${{ matrix.releases }} releases
    strategy:
      fail-fast: false
      matrix:
        # `.ci/run` has the pinned test-interop.
        include:
          - { target: test-large, releases: pinned }
          - { target: test-large, releases: newest }
          - { target: test-interop, releases: newest }
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      # With --keep-going, one environment that cannot be set up does not hide the next.
      - run: make --keep-going ${{ matrix.target }} RELEASES=${{ matrix.releases }}
