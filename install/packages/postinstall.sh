#!/bin/sh
# A node whose plugin directory cannot be written still gets the programs.
/usr/bin/stowage-lite install || echo "The driver is not installed for the kubelet. Mend that, and run: stowage install" >&2
