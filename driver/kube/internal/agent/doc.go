// Package agent is Stowage's only long-running process. It provisions and deletes PersistentVolumes. In the DaemonSet it
// also installs each pool's driver on its node, serves the pool's CSI driver, and runs scheduled backups. It reaches
// storage only by executing a driver, and FlexVolume mounts do not depend on it.
//
// Each pool has its own workers and loops, so a pool that fails or hangs does not delay the others. They share one set
// of informers. In a node-local pool, an object is reconciled by the agent on its volume's node. In a shared pool, it is
// reconciled by the pool's elected leader.
//
// "The library" is sig-storage-lib-external-provisioner, whose controller calls [provisioner].
//
// The files, by job:
//
//	Start-up        agent.go (Run), daemonset.go, election.go, http.go, metrics.go, events.go, signal.go
//	Informers       informers.go, view.go (one pool's objects), queue.go (a work queue), pods.go
//	A pool          provisioner.go (its state), monitor.go, installer.go, housekeeping.go (gc, doctor, orphans)
//	The driver      driver.go, command.go
//	Provisioning    placement.go (which node), provision.go, parameters.go, clone.go, volume.go (the PV), capacity.go
//	                (CSIStorageCapacity), client.go, bound.go (faster binding), delete.go
//	Bound PVs       bindings.go, resize.go (after a failed FlexVolume expansion)
//	CSI             csi.go (registration), expand.go, snapshots.go, attachments.go (in place of the sidecars)
//	Backups         backups.go, backuptargets.go, schedule.go
//	Stalled claims  stalled.go, stallcheck.go, reasons.go
//	For kubectl     external.go (provisioning as an agent would)
package agent
