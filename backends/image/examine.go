package image

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// loopFiles maps every loop device on the node to the path of its file.
func loopFiles() map[string]string {
	files := map[string]string{}
	attributes, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, attribute := range attributes {
		if file, err := os.ReadFile(attribute); err == nil {
			files["/dev/"+filepath.Base(filepath.Dir(filepath.Dir(attribute)))] = strings.TrimSpace(string(file))
		}
	}
	return files
}

func (b backend) ExamineNode(context.Context) []backends.Finding {
	findings := host.NeedDevice("/dev/loop-control", "loop")
	volumes, _ := filepath.EvalSymlinks(b.Dir)
	for device, file := range loopFiles() {
		if file, deleted := strings.CutSuffix(file, " (deleted)"); deleted && volumes != "" && host.Contains(volumes, file) {
			findings = append(findings, backends.Finding{
				Check: "loop-devices", Subject: device, Severity: backends.Fault,
				Problem: file + " has been removed, and this device has the only copy of its data",
				Remedy:  fmt.Sprintf("save it with `cp %[1]s FILE` if it is needed, and then run `losetup --detach %[1]s`", device),
			})
		}
	}
	return findings
}

func (b backend) ExamineVolume(_ context.Context, v backends.Volume) []backends.Finding {
	var stat unix.Stat_t
	path := b.Path(v.Key, imageFile)
	if err := unix.Lstat(path, &stat); err != nil || stat.Size < v.Size {
		return []backends.Finding{{
			Check: "volumes", Subject: v.Labels.Name, Severity: backends.Fault,
			Problem: path + " is missing or has been cut short", Remedy: "restore it from a backup, or remove the volume",
		}}
	}
	findings := b.leakedLoops(v, fileID{stat.Dev, stat.Ino})
	const statBlockSize = 512
	if lost := stat.Size - stat.Blocks*statBlockSize; lost > 0 && !b.thin {
		findings = append(findings, backends.Finding{
			Check: "reservations", Subject: v.Labels.Name, Severity: backends.Fault,
			Problem: backends.FormatSize(lost) + " of it is no longer reserved, so a full disk would give it I/O errors",
			Remedy:  "free that much in " + b.Dir + ", and run `stowage doctor --fix`",
			Fix: func(ctx context.Context) error {
				image, err := host.OpenNoFollow(path, os.O_RDWR)
				if err != nil {
					return err
				}
				defer image.Close()
				return b.allocate(ctx, lost, func() error { return b.fillHoles(image, backends.Extent{End: stat.Size}) })
			},
		})
	}
	return findings
}

// leakedLoops are an image's devices that are neither attached nor mounted.
func (b backend) leakedLoops(v backends.Volume, id fileID) (findings []backends.Finding) {
	if node, err := b.attachedTo(v.Key); node != "" || err != nil {
		return nil
	}
	for device, file := range loopFiles() {
		if !strings.HasSuffix(file, filepath.Join(v.Key, imageFile)) {
			continue
		}
		if busy, err := host.IsDeviceBusy(device); busy || err != nil || !serves(device, id) {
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
					err = f.setAutoclear(true)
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

func serves(device string, id fileID) bool {
	f, file, err := inspectLoop(device)
	if err == nil {
		f.Close()
	}
	return file == id
}
