package backends

import "context"

// CacheDropper is storage that keeps something on the node only to make later calls faster.
type CacheDropper interface {
	// DropCaches removes all of that, and no data. `stowage gc` and `stowage uninstall`
	// call it. They hold no volume's lock, so other calls may be running. Once ctx has ended,
	// it should finish the removal in progress and start no other.
	DropCaches(ctx context.Context) error
}
