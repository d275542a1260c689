// Package doctor is `kubectl stowage doctor`. It collects the findings of every node's drivers and agent, and checks the
// cluster's objects against what the nodes have.
//
// doctor.go runs the checks. checks.go covers agents, classes, PVs and claims; checks_csi.go covers CSI drivers and
// VolumeSnapshots; and controllermanager.go covers pools with `attach: controller`.
package doctor
