#!/bin/bash
# Usage: build.sh VERSION ARCH PROGRAMS COMPLETIONS OUTPUT
# Writes a deb, an rpm and a tar.gz of programs that have been built.
set -euo pipefail

export VERSION=$1 ARCH=$2
programs=$3 completions=$4 output=$(realpath "$5") here=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# By version, so that its many dependencies stay out of the driver's go.mod.
GOARCH='' GOBIN=$scratch go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0

name=stowage-$VERSION-linux-$ARCH
mkdir "$scratch/$name"
cp -R "$programs"/stowage{,-lite,-kube} "$here"/../../{README.md,docs} "$scratch/$name"
cp -R "$completions" "$scratch/$name/completion"
ln -s stowage-kube "$scratch/$name/kubectl-stowage"
chmod -R u=rwX,go=rX "$scratch/$name"
tar -C "$scratch" --owner=0 --group=0 --sort=name -czf "$output/$name.tar.gz" "$name"

cp "$here"/{postinstall,preremove}.sh "$scratch/$name"
for format in deb rpm; do
	env -C "$scratch/$name" "$scratch/nfpm" package --config "$here/nfpm.yaml" --packager $format --target "$output"
done
