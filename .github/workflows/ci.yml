name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's packages as root. This image is Debian with Node.js.
    container: node:26-trixie
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: apt-get -qq update && apt-get -qq install -y python3-venv
      - run: .ci/run
