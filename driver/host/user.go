package host

import "golang.org/x/sys/unix"

// AsUser runs op with a user's rights to files in the place of root's. op must start no goroutine or tool, which would be root.
func AsUser(uid int, op func() error) (err error) {
	onThrowawayThread(func() {
		if err = unix.Setfsuid(uid); err == nil {
			err = op()
		}
	})
	return err
}
