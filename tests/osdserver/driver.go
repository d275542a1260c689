package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"

	"github.com/libopenstorage/openstorage/api"
	"github.com/libopenstorage/openstorage/volume"
	"github.com/libopenstorage/openstorage/volume/drivers/nfs"
)

// driver is the library's own, which keeps volumes in files and directories. It
// adds what that lacks and Portworx has: a catalogue that outlasts the process,
// and labels that can change and growth, as Update in api/server/sdk/volume_ops.go asks for them.
type driver struct {
	volume.VolumeDriver
	store volume.Store
	dir   string

	// mutex keeps the catalogue in step with the changes.
	mutex sync.Mutex
}

// A volume with one of these labels does what Portworx's may.
const (
	// Portworx attaches a volume for work of its own. IsAttached in api/api.go counts that as free.
	attachedInternally = "osdserver/attached-internally"

	// Set succeeds, and the size stays. Kubernetes' ResizeVolume, in pkg/volume/portworx, checked for that.
	ignoresGrowth = "osdserver/ignores-growth"
)

func newDriver(dir string) (*driver, error) {
	if err := os.MkdirAll(filepath.Join(dir, "data"), 0o755); err != nil {
		return nil, err
	}
	// Given no server, it uses the directory and no NFS.
	inner, err := nfs.Init(map[string]string{"path": filepath.Join(dir, "data")})
	if err != nil {
		return nil, err
	}
	store, _ := inner.(volume.Store)
	d := &driver{VolumeDriver: inner, store: store, dir: dir}
	var volumes []*api.Volume
	if saved, readErr := os.ReadFile(d.catalogue()); readErr == nil {
		err = json.Unmarshal(saved, &volumes)
	}
	for _, v := range volumes {
		err = errors.Join(err, store.CreateVol(v))
	}
	return d, err
}

func (d *driver) catalogue() string { return filepath.Join(d.dir, "catalogue.json") }

func (d *driver) file(id string) string { return filepath.Join(d.dir, "data", id+".blockdevice") }

// change makes a change and saves the catalogue. If the file die-after-NAME is
// there, the server then dies without answering.
func (d *driver) change(name string, op func() error) error {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	opErr := op()
	volumes, err := d.Enumerate(&api.VolumeLocator{}, nil)
	saved, encodeErr := json.Marshal(volumes)
	err = errors.Join(opErr, err, encodeErr, os.WriteFile(d.catalogue()+".new", saved, 0o600), os.Rename(d.catalogue()+".new", d.catalogue()))
	if os.Remove(filepath.Join(d.dir, "die-after-"+name)) == nil {
		os.Exit(1) //nolint:gocritic // as a crash does, with nothing undone
	}
	return err
}

// Inspect also takes names, as Portworx's does: Kubernetes' ResizeVolume gave it the name of a PV.
func (d *driver) Inspect(names []string) (volumes []*api.Volume, _ error) {
	all, err := d.Enumerate(&api.VolumeLocator{}, nil)
	for _, name := range names {
		for _, v := range all {
			if v.Id == name || v.Locator.GetName() == name {
				volumes = append(volumes, v)
			}
		}
	}
	return volumes, err
}

func (d *driver) Enumerate(locator *api.VolumeLocator, labels map[string]string) ([]*api.Volume, error) {
	volumes, err := d.VolumeDriver.Enumerate(locator, labels)
	for _, v := range volumes {
		if v.Locator.GetVolumeLabels()[attachedInternally] != "" {
			v.State, v.AttachedState, v.AttachedOn = api.VolumeState_VOLUME_STATE_ATTACHED, api.AttachState_ATTACH_STATE_INTERNAL, "test"
		}
	}
	return volumes, err
}

func (d *driver) Create(ctx context.Context, locator *api.VolumeLocator, source *api.Source, spec *api.VolumeSpec) (id string, err error) {
	err = d.change("create", func() error { id, err = d.VolumeDriver.Create(ctx, locator, source, spec); return err })
	return id, err
}

func (d *driver) Snapshot(parent string, readOnly bool, locator *api.VolumeLocator, noRetry bool) (id string, err error) {
	err = d.change("snapshot", func() error { id, err = d.VolumeDriver.Snapshot(parent, readOnly, locator, noRetry); return err })
	return id, err
}

func (d *driver) Delete(ctx context.Context, id string) error {
	return d.change("delete", func() error { return d.VolumeDriver.Delete(ctx, id) })
}

func (d *driver) Attach(ctx context.Context, id string, options map[string]string) (device string, err error) {
	err = d.change("attach", func() error { device, err = d.VolumeDriver.Attach(ctx, id, options); return err })
	return device, err
}

func (d *driver) Mount(ctx context.Context, id, dir string, options map[string]string) error {
	return d.change("mount", func() error { return d.VolumeDriver.Mount(ctx, id, dir, options) })
}

func (d *driver) Unmount(ctx context.Context, id, dir string, options map[string]string) error {
	return d.change("unmount", func() error { return d.VolumeDriver.Unmount(ctx, id, dir, options) })
}

func (d *driver) Detach(ctx context.Context, id string, options map[string]string) error {
	return d.change("detach", func() error {
		v, err := d.store.GetVol(id)
		if err == nil && v.DevicePath != "" {
			growExt4(v, v.DevicePath)
		}
		return d.VolumeDriver.Detach(ctx, id, options)
	})
}

func (d *driver) Set(id string, locator *api.VolumeLocator, spec *api.VolumeSpec) error {
	return d.change("set", func() error {
		v, err := d.store.GetVol(id)
		if err != nil {
			return err
		}
		if v.Locator.VolumeLabels == nil {
			v.Locator.VolumeLabels = map[string]string{}
		}
		for key, value := range locator.GetVolumeLabels() {
			v.Locator.VolumeLabels[key] = value
		}
		if spec.GetSize() != 0 && spec.Size != v.Spec.Size && v.Locator.VolumeLabels[ignoresGrowth] == "" {
			if err := d.grow(v, spec.Size); err != nil {
				return err
			}
			v.Spec.Size = spec.Size
		}
		return d.store.UpdateVol(v)
	})
}

func (d *driver) grow(v *api.Volume, size uint64) error {
	if size < v.Spec.Size {
		return fmt.Errorf("volume %s cannot shrink", v.Id)
	}
	if v.Spec.Shared || v.Spec.Sharedv4 {
		return nil
	}
	if err := os.Truncate(d.file(v.Id), int64(size)); err != nil {
		return err
	}
	if v.DevicePath == "" {
		growExt4(v, d.file(v.Id))
		return nil
	}
	if err := run("losetup", "--set-capacity", v.DevicePath); err != nil || v.Format != api.FSType_FS_TYPE_XFS || len(v.AttachPath) == 0 {
		return err
	}
	return run("xfs_growfs", v.AttachPath[0])
}

// growExt4 is for a volume that is not mounted: the other way takes a capability that the tests may lack.
func growExt4(v *api.Volume, disk string) {
	if v.Format == api.FSType_FS_TYPE_EXT4 {
		_ = run("sh", "-c", `e2fsck -fp "$0"; resize2fs "$0"`, disk)
	}
}

func run(name string, args ...string) error {
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, output)
	}
	return nil
}
