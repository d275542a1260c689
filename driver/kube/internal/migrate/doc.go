// Package migrate is `kubectl stowage move`, `evacuate` and `convert`: the commands that give a claim a different PV.
//
// They keep all of their state in API objects. If one is killed at any point, running it again from any machine finishes
// the work or rolls it back.
//
// # Terms
//
// The source is the PV and the data that a claim has before a move, and the copy is the new volume at the destination.
// A hold is a change to a PV's claimRef that stops new pods from mounting it; see putHold. A move's record, and a
// conversion's mark, are annotations on the PV that hold the command's state. The switch rebinds the claim to the new PV.
//
// # A move
//
//  1. [Move] first resolves any unfinished move of the same claims (move_resume.go).
//  2. It plans the move (move_plan.go), finds the claim's pods (move_users.go), chooses the node (move_place.go), and
//     sends every write as a dry run (move_check.go).
//  3. move.run writes the record (move_run.go, move_record.go).
//  4. copyVolume executes `stowage-kube tunnel` in the two nodes' agents (copy.go, copy_end.go). Package tunnel connects
//     them, and runs the driver's hidden commands send and receive. Those speak the protocol of driver/internal/transfer,
//     and read and write the files with driver/internal/archive. The first pass runs while the workload does.
//  5. stopWriters holds the source (hold.go), scales the workload down if asked to (move_scale.go), and waits until no
//     pod has the volume mounted (move_stop.go).
//  6. The drivers send the changes and verify the copy, and the new volume appears.
//  7. commit creates the new PV, and stores it in the record. Until then, any failure rolls the move back.
//  8. finishOrRollBack either switches the claim with package swap, scales the workload up and deletes the source
//     (move_finish.go), or lifts the hold and deletes the copy (move_rollback.go).
//
// evacuate.go does that for every claim on a node.
//
// # A conversion
//
// A conversion copies nothing. It replaces a FlexVolume PV by a CSI PV of the same name and volume, or the reverse:
// convert_check.go checks, convert.go holds and deletes the old PV, and convert_finish.go creates the new one or rolls back.
//
// diagnose.go reports unfinished moves and conversions to doctor.
package migrate
