#!/usr/bin/env bash
# Installs the last commit as a user would, each way in a clean environment outside the checkout,
# and runs the main job and the command line there:  tests/installs.sh UV [PYTHON]
set -euo pipefail
uv=$(realpath "$1") python=${2:-python3}
root=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$root" "$scratch/clone"
cd "$scratch"
"$uv" build --quiet --python "$python" --out-dir dist clone # The wheel is built from the sdist.
cp clone/examples/demo.py .
printf 'city,people\nOslo,1\nLima,2\n' >cities.csv
printf 'import feedline as fl\nrows = fl.read("cities.csv").shuffle()\n' >job.py

check() {
    echo "== $1, $("$python" --version)"
    "$uv" venv --quiet --clear --python "$python" env
    "$uv" pip install --quiet --python env "${@:2}"
    env/bin/python demo.py | grep -E 'tokenize|tokens|Resumed'
    env/bin/feedline --version
    env/bin/feedline peek cities.csv | grep Oslo
    env/bin/feedline check cities.csv
    env/bin/feedline bench job.py:rows --executor processes | sed -n 1p
}

check "The wheel" dist/*.whl
check "A git URL" "git+file://$scratch/clone"
