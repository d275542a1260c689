package host

import (
	"context"

	"stowage/backends"
)

// wholeSuperblock makes e2fsprogs write a superblock at once. Otherwise it writes
// each changed field by itself, and a kill in between leaves a wrong checksum.
const wholeSuperblock = "UNIX_IO_FORCE_BOUNCE=1"

// leaveLostAndFound is an e2fsck.conf that declines two repairs: making a missing
// lost+found, which stops database initialisers and needs a free inode, and
// removing a user's file of that name. The numbers are those of e2fsck's problem.h.
const leaveLostAndFound = `[problems]
0x030004 = {
	force_no = true
	no_ok = true
}
0x030017 = {
	force_no = true
	no_ok = true
}
`

// CheckExt4 makes the repairs that need no person, on an unmounted device.
func CheckExt4(ctx context.Context, device string) error { return repairExt4(ctx, device, "-p") }

func repairExt4(ctx context.Context, device, mode string) error {
	// The status is a mask. These bits say that errors were found and mended, or left.
	const mended, left = 1 | 2, 4
	_, err := Command{
		Name: "e2fsck", Args: []string{"-f", mode, device}, MustFinish: true,
		Stdin: []byte(leaveLostAndFound), Env: []string{"E2FSCK_CONFIG=/proc/self/fd/0", wholeSuperblock},
	}.Run(ctx)
	switch status := ExitStatus(err); {
	case status < 0:
		return err
	case status&left != 0:
		return backends.ErrConflict.Errorf("the filesystem needs a repair that is not safe to make unattended; take a snapshot, attach the volume and run e2fsck on it: %w", err)
	case status&^mended != 0:
		return backends.ErrConflict.Errorf("the filesystem needs a check, and e2fsck could not make it; mount it read-only meanwhile: %w", err)
	}
	return nil
}
