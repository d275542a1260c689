package image

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// loopFile is a loop device, and the path of its file.
type loopFile struct {
	path, file string
	isDeleted  bool
}

// scanLoops returns every loop device on the node, grouped by the name of the directory that holds its file. For an
// image that name is the volume's key, in whichever mount namespace the device was set up.
func scanLoops() map[string][]loopFile {
	loops := map[string][]loopFile{}
	for device, file := range host.LoopFiles {
		l := loopFile{path: device}
		l.file, l.isDeleted = strings.CutSuffix(file, " (deleted)")
		key := filepath.Base(filepath.Dir(l.file))
		loops[key] = append(loops[key], l)
	}
	return loops
}

// loopTable caches the scan that ExamineNode makes, so that ExamineVolume need not repeat it for each volume.
type loopTable = atomic.Pointer[map[string][]loopFile]

func (b backend) loopsOf(key string) []loopFile {
	if scanned := b.loops.Load(); scanned != nil {
		return (*scanned)[key]
	}
	return scanLoops()[key]
}

func (b backend) ExamineNode(context.Context) []backends.Finding {
	findings := append(host.NeedDevice("/dev/loop-control", "loop"), b.examineDiscards()...)
	volumes, _ := filepath.EvalSymlinks(b.Dir)
	scanned := scanLoops()
	b.loops.Store(&scanned)
	for _, l := range slices.Concat(slices.Collect(maps.Values(scanned))...) {
		if l.isDeleted && volumes != "" && host.Contains(volumes, l.file) {
			findings = append(findings, backends.Finding{
				Check: "loop-devices", Subject: l.path, Severity: backends.Fault,
				Problem: l.file + " has been removed, and this device has the only copy of its data",
				Remedy:  fmt.Sprintf("save it with `cp %[1]s FILE` if it is needed, and then run `losetup --detach %[1]s`", l.path),
			})
		}
	}
	return findings
}

func (b backend) ExamineVolume(_ context.Context, v backends.Volume) []backends.Finding {
	var stat unix.Stat_t
	image, _, err := b.openIntact(v.Key, os.O_RDONLY)
	if err == nil {
		defer image.Close()
		err = unix.Fstat(int(image.Fd()), &stat)
	}
	if err != nil {
		return backends.Trouble("volumes", v.Labels.Name, err, "restore it from a backup, or remove the volume")
	}
	findings := append(b.leakedLoops(v, fileID{stat.Dev, stat.Ino}), examineFilesystem(image, v.Labels, stat.Size)...)
	if lost := stat.Size - stat.Blocks*statBlockSize; lost > 0 && !b.thin {
		findings = append(findings, backends.Finding{
			Check: "reservations", Subject: v.Labels.Name, Severity: backends.Fault,
			Problem: backends.FormatSize(lost) + " of it is no longer reserved, so a full disk would give it I/O errors",
			Remedy:  "free that much in " + b.Dir + ", and run `stowage doctor --fix`",
			Fix:     func(ctx context.Context) error { return b.Reserve(ctx, v.Key) },
		})
	}
	return findings
}

// examineFilesystem reads only the superblock, so it finds only the damage that the kernel has recorded there.
func examineFilesystem(image *os.File, l backends.Labels, length int64) []backends.Finding {
	super, err := host.ReadSuperblock(image)
	switch {
	case err != nil, l.Resizing != 0, l.IsBlock():
	case l.Setup == backends.Blank, l.Setup == backends.Formatting:
		if super.LastMount != 0 {
			return backends.Trouble("filesystem", l.Name, errors.New("it has been used, but its labels say that it is new"), "mount it, which mends the labels or says why not; it is never formatted")
		}
	case super.FSType != l.FSType:
		err = fmt.Errorf("it should hold %s, but has no such superblock", l.FSType)
	case super.Size > length:
		err = errors.New("its filesystem is larger than its image, which has been cut short")
	case super.HasErrors:
		err = errors.New("its filesystem has errors")
	}
	return backends.Trouble("filesystem", l.Name, err, "stop its pods, take a snapshot, and run e2fsck or xfs_repair on "+image.Name())
}

// leakedLoops reports an image's loop devices that are neither attached nor mounted.
func (b backend) leakedLoops(v backends.Volume, id fileID) (findings []backends.Finding) {
	if node, err := b.attachedTo(v.Key); node != "" || err != nil {
		return nil
	}
	for _, l := range b.loopsOf(v.Key) {
		device := l.path
		if busy, err := host.IsDeviceBusy(device); busy || err != nil || !isBackedBy(device, id) {
			continue
		}
		findings = append(findings, backends.Finding{
			Check: "loop-devices", Subject: device, Severity: backends.Fault,
			Problem: fmt.Sprintf("it has volume %q, which is neither mounted nor attached", v.Labels.Name), Remedy: "run `losetup --detach " + device + "`",
			Fix: func(ctx context.Context) error {
				f, file, err := inspectLoop(device)
				if err != nil {
					return err
				}
				if file == id {
					err = f.SetAutoclear(true)
				}
				if f.Close(); err != nil {
					return err
				}
				return b.Close(ctx, v.Key)
			},
		})
	}
	return findings
}

// isBackedBy reports whether the loop device has the given file.
func isBackedBy(device string, id fileID) bool {
	f, file, err := inspectLoop(device)
	if err == nil {
		f.Close()
	}
	return file == id
}
