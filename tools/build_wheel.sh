#!/usr/bin/env bash
# Builds the source archive and a manylinux_2_28 wheel into dist/. Needs gcc, python3 and micromamba.
#
# The C libraries are compiled against glibc 2.28, that of RHEL 8, so that they load there and on anything newer.
set -euo pipefail
cd "$(dirname "$0")/.."

arch=$(uname -m)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --quiet --yes --prefix "$work/glibc" --channel conda-forge "sysroot_linux-${arch/x86_64/64}=2.28"
python3 -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"
pip install --quiet auditwheel build patchelf

sysroot=$work/glibc/$arch-conda-linux-gnu/sysroot
export CC="gcc --sysroot=$sysroot"
# Debian's gcc would find this machine's libc first, and Python's own linker line records its folder in each library.
export LDSHARED="$CC -shared -L$sysroot/usr/lib64"
PREFLIGHT_REQUIRE_LIBRARIES=1 python -m build --outdir "$work/built"

auditwheel repair --plat "manylinux_2_28_$arch" --only-plat --wheel-dir dist "$work"/built/*.whl
cp "$work"/built/*.tar.gz dist
