// Package protect has the data protection commands of `kubectl stowage`: snapshot, backup, export and restore. Each finds
// the node that has a claim's volume, and runs the driver's own command there.
//
// The files:
//
//	snapshot.go         snapshot create, rm and rollback
//	snapshot_list.go    snapshot ls
//	backup.go           backup create and ls
//	export.go           export
//	restore.go          creating a claim, a volume and a PV from a snapshot or a backup
//	restore_backup.go   choosing the backup and the node for that
package protect
