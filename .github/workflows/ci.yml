name: ci

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - uses: Swatinem/rust-cache@v2
        with:
          # A release is checked on a build from nothing.
          lookup-only: ${{ github.ref_type == 'tag' }}
      - run: .ci/run
      - uses: actions/upload-artifact@v7
        with:
          name: site
          path: out/site
