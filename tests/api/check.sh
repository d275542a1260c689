#!/bin/bash
# Fails if a program written against the released Go API would no longer compile.
# released.zip is what `apidiff -m -w` wrote for that release, less its internal packages.
set -euo pipefail
cd "$(dirname "$0")/../.."

apidiff=golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5
# It succeeds whatever it finds.
breaks=$(GOARCH='' go run $apidiff -m -incompatible tests/api/released.zip stowage 2> >(grep -v '^Ignoring internal' >&2))
if [[ $breaks ]]; then
	printf 'These changes break the released API:\n%s\n' "$breaks" >&2
	exit 1
fi
