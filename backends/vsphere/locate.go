//go:build !lite

package vsphere

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"strings"

	"github.com/vmware/govmomi/find"
	"github.com/vmware/govmomi/object"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
)

// location is where a disk was last seen. Storage vMotion moves and renames the
// disks of a machine, and only their UUIDs stay. A machine that is inaccessible
// does not say which disks it has.
//
// It is kept beside the entry and not in it, since any look-up may write it,
// and so could put back labels that another node has changed.
type location struct {
	Path string `json:"path"`
	UUID string `json:"uuid"`

	// Machine is empty once the disk has been seen detached.
	Machine string `json:"machine,omitempty"`
}

const locationSuffix = ".location"

// sighting is what the last look-up of a disk found.
type sighting struct {
	file    diskFile
	holders []attachment

	// location is the one to keep, and unsaved is why that of a moved disk could not be written.
	location location
	unsaved  error
}

// plainUUID removes the differences between vSphere's spellings.
func plainUUID(text string) string {
	return strings.ToLower(strings.NewReplacer("-", "", " ", "").Replace(text))
}

// locate sets the size, holders and state of a disk whose ID is the path that it was first known by.
func (c cloud) locate(ctx context.Context, d *clouddisk.Disk) error {
	var last location
	if err := c.readFile(ctx, d.Name+locationSuffix, &last); err != nil && !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	file, fileErr := c.findFile(ctx, d.ID, last)
	if fileErr != nil && !isDatastoreMissing(fileErr) {
		return fileErr
	}
	// After the file, so that a move that ends in between shows on its machine.
	all, err := c.machines(ctx)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(all, func(m machine) bool { return m.Name == last.Machine && m.Config == nil }); i >= 0 {
		d.State, d.Status = clouddisk.Unknown, "perhaps attached"
		d.Remedy = "it was last seen on " + all[i].describeUnreadable() + "; " + unreadableRemedy
		return nil
	}
	file, doubt := follow(all, file, last)
	if doubt != nil {
		d.State, d.Status = clouddisk.Unknown, "perhaps moved"
		d.Remedy = fmt.Sprintf("%s on the virtual machine %s has its UUID; leave the right disk at %s, detached, and remove %s",
			doubt.path, doubt.Name, d.ID, c.filePath(d.Name+locationSuffix))
		return nil
	}
	if file.size == 0 {
		d.State, d.Status = clouddisk.Broken, "missing"
		d.Remedy = "its file is missing; if Storage vMotion has moved it, detach it from its machine and move it back to " + d.ID
		return fileErr
	}
	seen := sighting{file: file, holders: attachments(all, func(a attachment) bool { return file.isAt(a.path) })}
	d.Size, d.Status = file.size, "detached"
	for i, a := range seen.holders {
		// Machines that are off can share a disk.
		if d.Size, d.Status = max(d.Size, a.device.CapacityInBytes), "attached"; i == 0 {
			d.AttachedTo = a.instance()
		} else {
			d.AlsoAttachedTo = append(d.AlsoAttachedTo, a.instance())
		}
	}
	c.remember(ctx, *d, seen, last)
	return nil
}

// isDatastoreMissing is true of one that was renamed, or emptied and then removed.
func isDatastoreMissing(err error) bool { return errors.As(err, new(*find.NotFoundError)) }

// findFile prefers the place that the disk was moved to, unless another disk has been given that path since.
func (c cloud) findFile(ctx context.Context, first string, last location) (diskFile, error) {
	home, homeErr := c.measure(ctx, first)
	if last.Path == "" || home.isAt(last.Path) || homeErr != nil && !isDatastoreMissing(homeErr) {
		return home, homeErr
	}
	moved, err := c.measure(ctx, last.Path)
	if moved.size == 0 {
		if homeErr == nil && home.size > 0 && isDatastoreMissing(err) {
			return home, nil
		}
		return home, cmp.Or(err, homeErr)
	}
	uuid, err := object.NewVirtualDiskManager(c.client).QueryVirtualDiskUuid(ctx, moved.path, c.datacenter)
	if err != nil || plainUUID(uuid) != last.UUID {
		return home, cmp.Or(explain(err), homeErr)
	}
	moved.isMoved = true
	return moved, nil
}

// follow returns the disk's file as its machine has it now. A copy of a disk can have
// the same UUID, so where more than the one machine speaks for it, there is a doubt.
func follow(all []machine, file diskFile, last location) (_ diskFile, doubt *attachment) {
	same := attachments(all, func(a attachment) bool { return a.uuid != "" && a.uuid == last.UUID })
	onLast := slices.DeleteFunc(slices.Clone(same), func(a attachment) bool { return a.Name != last.Machine })
	switch {
	case slices.ContainsFunc(onLast, func(a attachment) bool { return file.isAt(a.path) }):
		return file, nil
	case len(onLast) == 1 && file.size == 0:
		return diskFile{path: onLast[0].path, size: onLast[0].device.CapacityInBytes, isMoved: true}, nil
	case len(onLast) > 0:
		return file, &onLast[0]
	case len(same) > 0 && file.size == 0:
		return file, &same[0]
	}
	return file, nil
}

// remember does not fail, so that a full datastore does not stop a mount.
func (c cloud) remember(ctx context.Context, d clouddisk.Disk, seen sighting, last location) {
	seen.location = location{Path: last.Path, UUID: last.UUID}
	if len(seen.holders) > 0 {
		a := seen.holders[0]
		seen.location = location{Path: a.path, UUID: a.uuid, Machine: a.Name}
	}
	if seen.location != last {
		if err := c.saveLocation(ctx, d, seen.location); err != nil && seen.file.isMoved && seen.location.Path != last.Path {
			seen.unsaved = fmt.Errorf("the disk has been moved to %s, and stays attached until that can be recorded: %w", seen.file.path, err)
		}
	}
	c.seen[d.Name] = seen
}

func (c cloud) saveLocation(ctx context.Context, d clouddisk.Disk, l location) error {
	err := c.writeFile(ctx, d.Name+locationSuffix, l, true)
	if err != nil {
		log.Printf("cannot record where %s is: %v", d.ID, err)
	}
	return err
}
