#!/bin/sh
# These are dpkg's and rpm's words for a removal, as opposed to an upgrade.
case $1 in remove | 0)
	/usr/bin/stowage uninstall || echo "The kubelet keeps its copy of the driver, so that pods can stop." >&2
	;;
esac
