package flex

import (
	"context"
	"log"
	"path/filepath"
	"time"

	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// scheduleShutdown has systemd run `stowage shutdown` before it stops the network. It is called before the mount, so
// that a mount which a killed call leaves is covered too. A failure is only logged.
func scheduleShutdown(ctx context.Context, p pool.Pool) {
	if !p.Kind.NeedsNetwork {
		return
	}
	const timeout = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, min(timeout, p.Timeout/4))
	defer cancel()
	file, err := filepath.Abs(p.File)
	if err == nil {
		err = host.ShutdownJob{
			Unit: pool.Vendor + "-shutdown-" + p.Name + ".service", Description: "Volumes of the Stowage pool " + p.Name,
			Command: "shutdown", Env: []string{"STOWAGE_POOL=" + file, "STOWAGE_ROOT=" + p.Root}, Timeout: p.Timeout + 2*engine.RollbackTime,
		}.Schedule(ctx)
	}
	if err != nil {
		log.Printf("drain this node before it shuts down, since systemd will not unmount the pool's volumes in time: %v", err)
	}
}
