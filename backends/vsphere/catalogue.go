//go:build !lite

package vsphere

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
)

// A virtual disk has no tags, and may be on any datastore. So each has an entry,
// stowage/POOL/NAME.json, on the pool's default one.
type entry struct {
	Path string            `json:"path"`
	Tags map[string]string `json:"tags"`
}

const entrySuffix = ".json"

func (c cloud) entryPath(name string) string { return c.directory() + "/" + name + entrySuffix }

// readEntry asks the datastore's browser first, which tells a missing file from an unreachable one.
func (c cloud) readEntry(ctx context.Context, name string) (clouddisk.Disk, error) {
	if files, err := c.search(ctx, c.home, c.directory(), name+entrySuffix); err != nil {
		return clouddisk.Disk{}, err
	} else if len(files) == 0 {
		return clouddisk.Disk{}, backends.ErrNotFound.Errorf("there is no %s", c.home.Path(c.entryPath(name)))
	}
	body, _, err := c.home.Download(ctx, c.entryPath(name), &soap.DefaultDownload)
	if err != nil {
		return clouddisk.Disk{}, explain(err)
	}
	defer body.Close()
	var e entry
	if err := json.NewDecoder(body).Decode(&e); err != nil {
		return clouddisk.Disk{}, fmt.Errorf("reading %s: %w", c.home.Path(c.entryPath(name)), err)
	}
	return clouddisk.Disk{ID: e.Path, Name: name, Tags: e.Tags}, nil
}

// writeEntry uploads a draft and moves it, so that no entry is ever seen in part.
func (c cloud) writeEntry(ctx context.Context, d clouddisk.Disk, tags map[string]string, replace bool) error {
	text, err := json.Marshal(entry{Path: d.ID, Tags: tags})
	if err != nil {
		return err
	}
	if err := c.makeDirectory(ctx, c.home); err != nil {
		return err
	}
	draft, upload := c.directory()+"/"+d.Name+"."+rand.Text()+".new", soap.DefaultUpload
	upload.ContentLength = int64(len(text))
	if err := c.home.Upload(ctx, bytes.NewReader(text), draft, &upload); err != nil {
		return explain(err)
	}
	files := object.NewFileManager(c.client)
	err = finish(ctx)(files.MoveDatastoreFile(ctx, c.home.Path(draft), c.datacenter, c.home.Path(c.entryPath(d.Name)), c.datacenter, replace))
	if err != nil {
		_ = finish(ctx)(files.DeleteDatastoreFile(ctx, c.home.Path(draft), c.datacenter)) // it is only litter
	}
	return explain(err)
}

func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	return c.writeEntry(ctx, d, tags, true)
}

func (c cloud) removeEntry(ctx context.Context, name string) error {
	err := finish(ctx)(object.NewFileManager(c.client).DeleteDatastoreFile(ctx, c.home.Path(c.entryPath(name)), c.datacenter))
	if fault.Is(err, &types.FileNotFound{}) {
		return nil
	}
	return explain(err)
}

func (c cloud) List(ctx context.Context) (disks []clouddisk.Disk, _ error) {
	files, err := c.search(ctx, c.home, c.directory(), "*"+entrySuffix)
	errs := []error{err}
	for _, file := range files {
		d, err := c.readEntry(ctx, strings.TrimSuffix(file.GetFileInfo().Path, entrySuffix))
		if err == nil {
			err = c.measure(ctx, &d)
		}
		if err == nil {
			disks = append(disks, d)
		} else if !errors.Is(err, backends.ErrNotFound) {
			errs = append(errs, err)
		}
	}
	return disks, errors.Join(errs...)
}
