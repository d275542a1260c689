#!/bin/sh
# Prints the version in a form that dpkg and rpm both order correctly: 1.2.3 at
# the tag v1.2.3, and 1.2.3+4.gabcdef0 four commits later.
if ! described=$(git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null); then
	commits=$(git rev-list --count HEAD 2>/dev/null) && described=v0.0.0-$commits-g$(git describe --always --dirty --exclude '*')
fi
echo "${described:-v0.0.0}" | sed -E 's/^v//; s/-([0-9]+)-g/+\1.g/; s/-dirty$/.dirty/; s/-/~/g'
