// Package image stores each volume as a filesystem in a preallocated file, and
// opens it through a loop device. That gives a hard size limit on a stock kernel.
package image

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

const (
	name      = "image"
	imageFile = "image"

	statBlockSize = 512
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name:    name,
		Summary: "A filesystem in a preallocated file on the node, with a hard size limit",
		Reach:   backends.OwnNode,
		Block:   true, EnforcesSize: true, InlineByDefault: true,
		Options: backends.Options{
			catalog.KeepFreeOption("10%"),
			{
				Name: "thin", Scope: backends.PoolScope, Default: "false", Parse: backends.ParseBool,
				Help: "Reserve no space. Volumes may then add up to more than the disk, and get I/O errors when it fills",
			},
			backends.FSTypeOption,
			backends.BytesPerInodeOption,
			backends.ModeOption,
		},
		New: func(c backends.Config) (backends.Backend, error) {
			keepFree, err := catalog.ParseMargin(c.Settings["keepFree"])
			b := backend{pool: c.Pool, poolDir: c.Dir, keepFree: keepFree, thin: c.Settings["thin"] == "true", loops: new(loopTable)}
			b.spares = spares{filepath.Join(c.Dir, "spares")}
			b.Catalog = catalog.New(name, c.Dir, b.removeFiles)
			return b, err
		},
	}
}

var (
	_ backends.LabelUpdater  = backend{}
	_ backends.Grower        = backend{}
	_ backends.Attacher      = backend{}
	_ backends.Cloner        = backend{}
	_ backends.Reverter      = backend{}
	_ backends.UsageReporter = backend{}
	_ backends.InodeReporter = backend{}
	_ backends.Cleaner       = backend{}
	_ backends.Reserver      = backend{}
	_ backends.CacheDropper  = backend{}
	_ backends.NodeChecker   = backend{}
	_ backends.VolumeChecker = backend{}
)

type backend struct {
	catalog.Catalog
	pool     string
	poolDir  string
	keepFree catalog.Margin
	thin     bool
	loops    *loopTable
	spares   spares
}

func (b backend) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	return b.Add(ctx, s, func(dir string, e *catalog.Entry) error {
		var err error
		if e.Labels.FSType, e.Size, err = s.Filesystem(backends.MiB); err != nil {
			return err
		}
		image, err := createImage(dir)
		if err != nil {
			return err
		}
		defer image.Close()
		if err := b.extend(ctx, image, e.Size, e.Labels.FSType); err != nil {
			return err
		}
		e.SectorSize = directIOSectorSize(image)
		if e.Labels.IsBlock() {
			e.Labels.Setup = backends.Ready
			return image.Sync()
		}
		disk := host.Disk{Path: image.Name(), Size: e.Size, SectorSize: e.SectorSize, BytesPerInode: e.Labels.BytesPerInode, Zeroed: true}
		if err := host.Format(ctx, disk, e.Labels.FSType); err != nil {
			return err
		}
		// Some versions of mkfs write zeroes by punching holes, which must be allocated again.
		if err := cmp.Or(b.restoreReservation(ctx, image), image.Sync()); err != nil || !b.thin {
			return err
		}
		return b.checkKeepFree()
	})
}

func createImage(dir string) (*os.File, error) {
	return host.OpenNoFollow(filepath.Join(dir, imageFile), os.O_RDWR|os.O_CREATE|os.O_EXCL)
}

// directIOSectorSize returns the smallest sector size with which a loop device can use direct I/O on the file. mkfs
// builds the filesystem for that size, so the volume keeps it for good.
func directIOSectorSize(image *os.File) int {
	var stat unix.Statx_t
	err := unix.Statx(int(image.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_DIOALIGN, &stat)
	if err == nil && stat.Dio_offset_align > 512 {
		return 4096
	}
	return 512
}

func (b backend) Delete(ctx context.Context, key string) error {
	return b.Remove(ctx, key, func() error { return b.requireIdle(ctx, key) })
}

// requireIdle fails if the volume is attached, or mounted in any namespace.
func (b backend) requireIdle(ctx context.Context, key string) error {
	node, err := b.attachedTo(key)
	if err != nil {
		return err
	}
	if node != "" {
		return backends.ErrInUse.Errorf("the volume is attached to node %q; detach it first", node)
	}
	_ = b.spares.remove(ctx, key) // it holds no data, and gc tries again
	return b.withImage(key, func(image *os.File) error {
		if err := lockImage(ctx, image); err != nil {
			return err
		}
		return removeLoop(ctx, image)
	})
}

// removeFiles removes a volume's directory. It does not recurse, and so cannot cross into a mount.
func (b backend) removeFiles(_ context.Context, dir string) error {
	if err := host.IgnoreMissing(os.Remove(filepath.Join(b.sharersDir(), catalog.KeyOf(dir)))); err != nil {
		return err
	}
	entries, err := host.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := os.Remove(filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return os.Remove(dir)
}

// withImage calls use with the volume's image, and succeeds if there is none. It opens the image read-only, so that
// teardown works even after the pool's filesystem has failed.
func (b backend) withImage(key string, use func(*os.File) error) error {
	image, err := host.OpenNoFollow(b.Path(key, imageFile), os.O_RDONLY)
	if err != nil {
		return host.IgnoreMissing(err)
	}
	defer image.Close()
	return use(image)
}

// openIntact opens a volume's image. It refuses one that is missing or truncated, because to mount, grow or copy it
// would hide the loss. A Grow that was killed leaves the file longer than its entry says, so the entry that is
// returned has the file's real length.
func (b backend) openIntact(key string, flags int) (*os.File, catalog.Entry, error) {
	entry, err := b.Read(key)
	if err != nil {
		return nil, entry, err
	}
	path := b.Path(key, imageFile)
	image, err := host.OpenNoFollow(path, flags)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, entry, backends.ErrConflict.Errorf("%s is missing; restore it from a backup, or remove the volume", path)
	} else if err != nil {
		return nil, entry, err
	}
	info, err := image.Stat()
	if err == nil && info.Size() < entry.Size {
		err = backends.ErrConflict.Errorf("%[1]s has been cut short, from %[2]s to %[3]s, and is left as it is; restore it from a backup or, to accept the loss, run `truncate -s %[4]d %[1]s` and repair its filesystem",
			path, backends.FormatSize(entry.Size), backends.FormatSize(info.Size()), entry.Size)
	}
	if err != nil {
		image.Close()
		return nil, entry, err
	}
	entry.Size = info.Size()
	return image, entry, nil
}

// openImage opens a volume's image and its loop device. The device lasts at least until it is closed.
func (b backend) openImage(ctx context.Context, key string) (image *os.File, device host.Loop, err error) {
	image, entry, err := b.openIntact(key, os.O_RDWR)
	if err != nil {
		return nil, device, err
	}
	if device, err = b.openLoop(ctx, key, image, entry.SectorSize); err != nil {
		image.Close()
		return nil, device, err
	}
	host.Checkpoint("loop-configured")
	if !b.thin {
		if err := refuseDiscards(device); err != nil {
			device.Close()
			image.Close()
			return nil, device, err
		}
	}
	return image, device, nil
}

func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	image, device, err := b.openImage(ctx, v.Key)
	if err != nil {
		return backends.Source{}, err
	}
	return backends.Source{Device: device.Name(), Zeroed: true, Pin: func() error { return device.SetAutoclear(false) }, Done: func() {
		// Growing a filesystem can punch holes in the image, so allocate them again. If the pool is too full for that,
		// the volume is still served, and the next Open tries again.
		_ = b.restoreReservation(ctx, image)
		device.Close()
		image.Close()
	}}, nil
}

// Close leaves an attached volume's device alone. Otherwise it keeps the device as a spare, or removes it.
func (b backend) Close(ctx context.Context, key string) error {
	if node, err := b.attachedTo(key); node != "" || err != nil {
		return err
	}
	return b.withImage(key, func(image *os.File) error {
		return releaseLoop(ctx, image, func(numbers host.LoopNumbers) {
			// Only a device that refuses discards is worth keeping.
			if !b.thin && !isSysReadOnly() {
				b.spares.keep(ctx, key, numbers)
			}
		})
	})
}

// Grow extends the image, tells its loop device if it has one, and records the new size.
func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	image, entry, err := b.openIntact(v.Key, os.O_RDWR)
	if err != nil {
		return v, err
	}
	defer image.Close()
	size = max(backends.RoundUp(size, backends.MiB), entry.Size)
	if err := b.extend(ctx, image, size, entry.Labels.FSType); err != nil {
		return v, err
	}
	if err := image.Sync(); err != nil {
		return v, err
	}
	host.Checkpoint("image-extended")
	if device, err := findLoop(image); err == nil {
		defer device.Close()
		if err := device.RereadSize(); err != nil {
			return v, err
		}
	} else if !errors.Is(err, host.ErrNoLoop) {
		return v, err
	}
	return b.Resize(v, size)
}

func (b backend) Used(_ context.Context, v backends.Volume) (used int64, err error) {
	err = b.withImage(v.Key, func(image *os.File) error {
		super, err := host.ReadSuperblock(image)
		used = super.Used
		return err
	})
	return used, err
}

func (b backend) Inodes(_ context.Context, v backends.Volume) (inodes backends.Inodes, err error) {
	err = b.withImage(v.Key, func(image *os.File) error {
		super, err := host.ReadSuperblock(image)
		inodes = super.Inodes
		return err
	})
	return inodes, err
}
