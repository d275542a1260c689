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

// location is where a disk was last seen. It is needed because Storage vMotion moves and renames a machine's disks,
// keeping only their UUIDs, and because an inaccessible machine does not say which disks it has.
//
// It has a file of its own, beside the entry. Any look-up may write it, and a write of the entry could undo another
// node's change to the labels.
type location struct {
	Path string `json:"path"`
	UUID string `json:"uuid"`

	// Machine is empty once the disk has been seen detached.
	Machine string `json:"machine,omitempty"`
}

const locationSuffix = ".location"

// lookupResult is what the last look-up of a disk found.
type lookupResult struct {
	file     diskFile
	attached []attachment

	// location is where the disk is now. unsaved is set if the disk has moved and that could not be recorded.
	location location
	unsaved  error
}

// plainUUID removes the differences between vSphere's spellings.
func plainUUID(text string) string {
	return strings.ToLower(strings.NewReplacer("-", "", " ", "").Replace(text))
}

// locate sets the size, attached and state of a disk whose ID is the path that it was first known by.
func (c cloud) locate(ctx context.Context, d *clouddisk.Disk) error {
	var last location
	if err := c.readFile(ctx, d.Name+locationSuffix, &last); err != nil && !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	file, fileErr := c.findFile(ctx, d.ID, last)
	if fileErr != nil && !isDatastoreMissing(fileErr) {
		return fileErr
	}
	// Read the machines after the file, so that a move which ends in between shows on its machine.
	all, err := c.machines(ctx)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(all, func(m machine) bool { return m.Name == last.Machine && m.Config == nil }); i >= 0 {
		d.State, d.Status = clouddisk.Unknown, "perhaps attached"
		d.Remedy = "it was last seen on " + all[i].describeUnreadable() + "; " + unreadableRemedy
		return nil
	}
	file, suspect := followMove(all, file, last)
	if suspect != nil {
		d.State, d.Status = clouddisk.Unknown, "perhaps moved"
		d.Remedy = fmt.Sprintf("%s on the virtual machine %s has its UUID; leave the right disk at %s, detached, and remove %s",
			suspect.path, suspect.Name, d.ID, c.filePath(d.Name+locationSuffix))
		return nil
	}
	if file.size == 0 {
		d.State, d.Status = clouddisk.Broken, "missing"
		d.Remedy = "its file is missing; if Storage vMotion has moved it, detach it from its machine and move it back to " + d.ID
		return fileErr
	}
	seen := lookupResult{file: file, attached: attachments(all, func(a attachment) bool { return file.isAt(a.path) })}
	d.Size, d.Status = file.size, "detached"
	for i, a := range seen.attached {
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

// isDatastoreMissing reports whether err means that a datastore does not exist, as after it was renamed or removed.
func isDatastoreMissing(err error) bool { return errors.As(err, new(*find.NotFoundError)) }

// findFile looks for a disk at its first path and at its last known one. It prefers the last, unless the UUID shows
// that another disk has that path now.
func (c cloud) findFile(ctx context.Context, first string, last location) (diskFile, error) {
	home, homeErr := c.statDisk(ctx, first)
	if last.Path == "" || home.isAt(last.Path) || homeErr != nil && !isDatastoreMissing(homeErr) {
		return home, homeErr
	}
	moved, err := c.statDisk(ctx, last.Path)
	if moved.size == 0 {
		if homeErr == nil && home.size > 0 && isDatastoreMissing(err) {
			return home, nil
		}
		return home, cmp.Or(err, homeErr)
	}
	uuid, err := object.NewVirtualDiskManager(c.client).QueryVirtualDiskUuid(ctx, moved.path, c.datacenter)
	if err != nil || plainUUID(uuid) != last.UUID {
		return home, cmp.Or(classify(err), homeErr)
	}
	moved.isMoved = true
	return moved, nil
}

// followMove returns the disk's file as the machine that last had it reports it now. A copy of a disk can have the
// same UUID. So if the UUID turns up anywhere else, or ambiguously, followMove returns that attachment as suspect.
func followMove(all []machine, file diskFile, last location) (_ diskFile, suspect *attachment) {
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

// remember keeps the result of a look-up for this session, and saves the disk's location if that has changed. It does
// not fail, so that a full datastore does not stop a mount.
func (c cloud) remember(ctx context.Context, d clouddisk.Disk, seen lookupResult, last location) {
	seen.location = location{Path: last.Path, UUID: last.UUID}
	if len(seen.attached) > 0 {
		a := seen.attached[0]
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
