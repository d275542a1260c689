package engine

import (
	"os"

	"stowage/driver/host"
)

// announceLongCall tells gc and doctor not to wait for the key's lock, until done is called or this process ends.
func (h *held) announceLongCall() (done func(), err error) {
	f, err := host.OpenNoFollow(h.markPath(longCallMark), os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	_, _ = host.TryLock(f) // without it they only wait, as for any call
	return func() { f.Close() }, nil
}

func (e *Engine) hasLongCall(key string) bool {
	isRunning, _ := isHeld(e.path(recordsDir, key, string(longCallMark))) // in doubt, they wait
	return isRunning
}
