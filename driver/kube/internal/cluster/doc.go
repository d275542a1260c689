// Package cluster is how `kubectl stowage` reaches an installation: it finds the agents, queries their nodes and runs their
// drivers. All of that goes through pods/exec on the agents, so the user's own RBAC permissions decide what is allowed.
//
// The commands df, ls and exec are here too. The others are in packages doctor, uninstall, protect and migrate.
//
// The files:
//
//	cluster.go           finding the agents and their pools
//	query.go             asking every node for a report; exec
//	call.go              running one driver command on one node
//	locate.go            from a claim to its PV, and to the node that has its volume
//	frontend.go          FlexVolume or CSI
//	snapshotnames.go     a snapshot's name in its namespace and in its pool
//	volumesnapshots.go   listing VolumeSnapshotContents
//	diagnosis.go         doctor's report
//	df.go, ls.go         those commands
package cluster
