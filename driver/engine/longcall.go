package engine

import (
	"os"

	"stowage/driver/host"
)

// markLongCall tells gc and doctor to skip this key rather than wait for its lock. That lasts until done is called or
// this process ends.
func (lv *lockedVolume) markLongCall() (done func(), err error) {
	f, err := host.OpenNoFollow(lv.markPath(longCallMark), os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	_, _ = host.TryLock(f) // if this fails, they wait as they would for any call
	return func() { f.Close() }, nil
}

func (e *Engine) hasLongCall(key string) bool {
	isRunning, _ := isLocked(e.path(recordsDir, key, string(longCallMark))) // after an error, they wait
	return isRunning
}
