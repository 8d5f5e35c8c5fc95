name: tools
description: Installs what the Makefile needs, which is Rust, Python and micromamba

runs:
  using: composite
  steps:
    # The test environments need more room than a runner has free.
    - name: Remove toolkits that the tests do not use
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
    # A newer clippy has new lints, which would fail a change that did not cause them.
    - name: Install the Rust that Cargo.toml names
      shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
        rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
        rustup default "$version"
    - uses: actions/setup-python@v7
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v3
      with:
        init-shell: none
