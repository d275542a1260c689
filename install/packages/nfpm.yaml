# build.sh runs nfpm in a directory that holds the programs and the completions.
name: stowage
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: admin
maintainer: The Stowage project
description: |
  Kubernetes FlexVolume driver for size-limited volumes
  Stowage gives pods volumes with no daemon in the mount path. This package
  installs the driver stowage/local for the kubelet. Removing it keeps the data.
depends: [e2fsprogs, util-linux]
suggests: [xfsprogs]
contents:
  - {src: stowage, dst: /usr/bin/stowage}
  - {src: stowage-lite, dst: /usr/bin/stowage-lite}
  - {src: completion/stowage, dst: /usr/share/bash-completion/completions/stowage}
  - {src: completion/_stowage, dst: /usr/share/zsh/vendor-completions/_stowage, packager: deb}
  - {src: completion/_stowage, dst: /usr/share/zsh/site-functions/_stowage, packager: rpm}
  - {src: README.md, dst: /usr/share/doc/stowage/README.md}
  - {src: docs, dst: /usr/share/doc/stowage/docs, type: tree}
scripts:
  postinstall: postinstall.sh
  preremove: preremove.sh
