#!/usr/bin/env bash
# Make an emulated Armv8.2 board that runs ncnn's own aarch64 wheel: the reference of `ncnn-arm`.
#
#     bash scripts/arm/make_board.sh FOLDER
#     FOLDER/python program.py
#
# It needs Debian, qemu-user and uv. Nothing is installed outside FOLDER, so it needs no root.
# QEMU_CPU=cortex-a72 in front of FOLDER/python gives a Raspberry Pi 4's CPU.
set -euo pipefail

if [ $# -ne 1 ]; then
    echo "Usage: $0 FOLDER" >&2
    exit 2
fi
command -v qemu-aarch64 >/dev/null || { echo "Install qemu first: apt install qemu-user" >&2; exit 1; }
board=$(realpath -m "$1")
cd "$(dirname "$0")/../.."

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state/lists/partial" "$state/archives/partial" "$board/root"
touch "$state/status"
apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
)
"${apt[@]}" update
"${apt[@]}" install --download-only --yes --no-install-recommends python3 libstdc++6 libgomp1
for package in "$state"/archives/*.deb; do
    dpkg-deb --extract "$package" "$board/root"
done
# Newer releases keep the loader under /usr alone.
[ -e "$board/root/lib" ] || ln -s usr/lib "$board/root/lib"

cat >"$board/python" <<'EOF'
#!/bin/sh
board=$(dirname "$(realpath "$0")")
export QEMU_CPU="${QEMU_CPU:-cortex-a76}" PYTHONPATH="$board/site"
exec qemu-aarch64 -L "$board/root" "$board/root/usr/bin/python3" "$@"
EOF
chmod +x "$board/python"

# The board runs the release of ncnn that this machine converts for.
release=$(uv run --no-sync python -c 'from importlib.metadata import version; print(version("ncnn"))')
python=$("$board/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
uv pip install --quiet --no-deps --target "$board/site" --only-binary :all: \
    --python-platform aarch64-manylinux_2_28 --python-version "$python" "ncnn==$release" numpy
"$board/python" -c 'import ncnn, platform; print("ncnn", ncnn.__version__, "runs on", platform.machine())'
