#!/usr/bin/env bash
# Run a command on every worker of an existing Cloud TPU VM. This has not been run on hardware.
#
#     launch/tpu.sh [--dry-run] [--install] NAME ZONE jfeat train gs://bucket/a.tar --out gs://bucket/run
#
# --install first copies this checkout's last commit to ~/jfeat on each worker and installs it,
#   with a Python of its own.
# --dry-run prints the gcloud commands and runs none.
set -euo pipefail

dry_run=false
install=false
while [[ ${1:-} == --* ]]; do
  case $1 in
    --dry-run) dry_run=true ;;
    --install) install=true ;;
    *) set -- ;;
  esac
  shift || true
done
if [[ $# -lt 3 ]]; then
  echo "usage: launch/tpu.sh [--dry-run] [--install] NAME ZONE COMMAND [ARGUMENT...]" >&2
  exit 2
fi
name=$1
zone=$2
shift 2

on_workers() {
  local command=(gcloud compute tpus tpu-vm "$@" "--zone=$zone" --worker=all)
  if $dry_run; then
    printf '%q ' "${command[@]}"
    echo
  else
    "${command[@]}"
  fi
}

if $install; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  git -C "$(dirname "$0")/.." archive --output "$scratch/jfeat.tar" HEAD
  on_workers scp "$scratch/jfeat.tar" "$name:jfeat.tar"
  on_workers ssh "$name" "--command=mkdir -p jfeat && tar -xf jfeat.tar -C jfeat && cd jfeat &&
    python3 -m pip install --upgrade --target .uv uv &&
    .uv/bin/uv venv --allow-existing --python 3.12 && .uv/bin/uv pip install '.[tpu,gs]'"
fi
on_workers ssh "$name" "--command=cd jfeat && . .venv/bin/activate && JFEAT_COORDINATOR=auto exec $(printf '%q ' "$@")"
