//go:build !lite

package vsphere

import (
	"context"
	"path"
	"strings"

	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

// diskFile is a disk's file. Its size is zero if it is missing.
type diskFile struct {
	// uuidPath is set on vSAN, where a machine reports the top folder by its UUID.
	path, uuidPath string
	size           int64
	isMoved        bool
}

func (f diskFile) isAt(reported string) bool {
	return reported != "" && (reported == f.path || reported == f.uuidPath)
}

func parsePath(text string) (place object.DatastorePath, _ error) {
	if !place.FromString(text) || path.Ext(place.Path) != ".vmdk" || strings.ContainsAny(place.Datastore+place.Path, "[]*?") {
		return place, backends.ErrInvalid.Errorf("%s is not a disk's path, such as [datastore1] disks/data.vmdk", backends.Quote(text))
	}
	return place, nil
}

// statDisk looks for a disk's file, and returns its size and its path in the form that virtual machines report.
func (c cloud) statDisk(ctx context.Context, text string) (file diskFile, _ error) {
	place, err := parsePath(text)
	if err != nil {
		return file, err
	}
	// The in-tree plugin put a datastore's cluster or folder before its name.
	datastore, err := c.finder.Datastore(ctx, path.Base(place.Datastore))
	if err != nil {
		return file, classify(err)
	}
	name := strings.TrimPrefix(path.Clean(place.Path), "/")
	query := &types.VmDiskFileQuery{Details: &types.VmDiskFileQueryFlags{CapacityKb: true}}
	found, err := c.search(ctx, datastore, path.Dir(name), path.Base(name), query)
	if file.path = datastore.Path(name); err != nil {
		return file, err
	}
	for _, info := range found {
		if disk, ok := info.(*types.VmDiskFileInfo); ok {
			file.size = disk.CapacityKb * kibibyte
			file.uuidPath, err = c.uuidPath(ctx, datastore, name)
		}
	}
	return file, err
}

// uuidPath returns the disk's path with the UUID of its top folder in place of that folder's name. It is empty unless
// the datastore's top folders have UUIDs, as on vSAN.
func (c cloud) uuidPath(ctx context.Context, datastore *object.Datastore, name string) (string, error) {
	top, rest, inFolder := strings.Cut(name, "/")
	if !inFolder || remote.IsUUID(top) {
		return "", nil
	}
	var about mo.Datastore
	if err := datastore.Properties(ctx, datastore.Reference(), []string{"summary.url", "capability"}, &about); err != nil {
		return "", classify(err)
	}
	if plain := about.Capability.TopLevelDirectoryCreateSupported; plain == nil || *plain {
		return "", nil
	}
	url := strings.TrimSuffix(about.Summary.Url, "/") + "/" + name
	converted, err := object.NewDatastoreNamespaceManager(c.client).ConvertNamespacePathToUuidPath(ctx, c.datacenter, url)
	if err != nil {
		return "", classify(err)
	}
	return datastore.Path(path.Base(strings.TrimSuffix(converted, rest)) + "/" + rest), nil
}

// search lists the files in a datastore's directory that match a pattern. A missing directory has none.
func (c cloud) search(ctx context.Context, datastore *object.Datastore, dir, pattern string, query ...types.BaseFileQuery) ([]types.BaseFileInfo, error) {
	browser, err := datastore.Browser(ctx)
	if err != nil {
		return nil, classify(err)
	}
	spec := &types.HostDatastoreBrowserSearchSpec{MatchPattern: []string{pattern}, Query: query, Details: &types.FileQueryFlags{FileType: true}}
	task, err := browser.SearchDatastore(ctx, datastore.Path(dir), spec)
	if err != nil {
		return nil, classify(err)
	}
	info, err := task.WaitForResultEx(ctx)
	if fault.Is(err, &types.FileNotFound{}) {
		return nil, nil
	}
	if err != nil {
		return nil, classify(err)
	}
	results, _ := info.Result.(types.HostDatastoreBrowserSearchResults)
	return results.File, nil
}

func (c cloud) directory() string { return "stowage/" + c.pool }

func (c cloud) makeDirectory(ctx context.Context, datastore *object.Datastore) error {
	err := object.NewFileManager(c.client).MakeDirectory(ctx, datastore.Path(c.directory()), c.datacenter, true)
	if fault.Is(err, &types.FileAlreadyExists{}) {
		return nil
	}
	return classify(err)
}
