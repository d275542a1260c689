package host

import (
	"context"

	"stowage/backends"
)

// atomicSuperblockEnv makes e2fsprogs write the superblock in one piece. Otherwise it writes each changed field
// separately, and a kill in between leaves a wrong checksum.
const atomicSuperblockEnv = "UNIX_IO_FORCE_BOUNCE=1"

// skipLostAndFoundConfig is an e2fsck.conf that declines two repairs. One is creating a missing lost+found, which needs
// a free inode and keeps databases from initialising. The other is removing a user's file of that name. The numbers are
// from e2fsck's problem.h.
const skipLostAndFoundConfig = `[problems]
0x030004 = {
	force_no = true
	no_ok = true
}
0x030017 = {
	force_no = true
	no_ok = true
}
`

// CheckExt4 runs e2fsck on an unmounted device, and makes the repairs that are safe without an operator.
func CheckExt4(ctx context.Context, device string) error { return repairExt4(ctx, device, "-p") }

func repairExt4(ctx context.Context, device, mode string) error {
	// e2fsck's exit status is a bit mask. These bits mean that errors were corrected, or were left uncorrected.
	const corrected, uncorrected = 1 | 2, 4
	_, err := Command{
		Name: "e2fsck", Args: []string{"-f", mode, device}, MustFinish: true,
		Stdin: []byte(skipLostAndFoundConfig), Env: []string{"E2FSCK_CONFIG=/proc/self/fd/0", atomicSuperblockEnv},
	}.Run(ctx)
	switch status := ExitStatus(err); {
	case status < 0:
		return err
	case status&uncorrected != 0:
		return backends.ErrConflict.Errorf("the filesystem needs a repair that is not safe to make unattended; take a snapshot, attach the volume and run e2fsck on it: %w", err)
	case status&^corrected != 0:
		return backends.ErrConflict.Errorf("the filesystem needs a check, and e2fsck could not make it; mount it read-only meanwhile: %w", err)
	}
	return nil
}
