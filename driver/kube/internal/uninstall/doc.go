// Package uninstall is `kubectl stowage uninstall`. It removes an installation or one pool, in an order that leaves no pod
// or PV waiting for a driver that has gone. It never removes data.
//
// uninstall.go has the order of the steps, blockers.go finds what still depends on the drivers, and remove.go deletes the
// API objects.
package uninstall
