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

// entry holds a disk's path and tags. A virtual disk cannot have tags itself, and may be on any datastore. So each has
// the file stowage/POOL/NAME.json on the pool's default datastore.
type entry struct {
	Path string            `json:"path"`
	Tags map[string]string `json:"tags"`
}

const entrySuffix = ".json"

// document is the content of a file in the catalogue.
type document interface{ isDocument() }

func (entry) isDocument()    {}
func (location) isDocument() {}

func (c cloud) filePath(name string) string { return c.home.Path(c.directory() + "/" + name) }

// readFile decodes a file of the catalogue. It asks the datastore's browser first, because a failed download does not
// tell a missing file from an unreachable one.
func (c cloud) readFile(ctx context.Context, name string, into document) error {
	if files, err := c.search(ctx, c.home, c.directory(), name); err != nil {
		return err
	} else if len(files) == 0 {
		return backends.ErrNotFound.Errorf("there is no %s", c.filePath(name))
	}
	body, _, err := c.home.Download(ctx, c.directory()+"/"+name, &soap.DefaultDownload)
	if err != nil {
		return classify(err)
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(into); err != nil {
		return fmt.Errorf("reading %s: %w", c.filePath(name), err)
	}
	return nil
}

// writeFile uploads a draft and moves it, so that no file is ever seen in part.
func (c cloud) writeFile(ctx context.Context, name string, content document, replace bool) error {
	text, err := json.Marshal(content)
	if err != nil {
		return err
	}
	if err := c.makeDirectory(ctx, c.home); err != nil {
		return err
	}
	draft, upload := name+"."+rand.Text()+".new", soap.DefaultUpload
	upload.ContentLength = int64(len(text))
	if err := c.home.Upload(ctx, bytes.NewReader(text), c.directory()+"/"+draft, &upload); err != nil {
		return classify(err)
	}
	err = finish(ctx)(object.NewFileManager(c.client).MoveDatastoreFile(ctx, c.filePath(draft), c.datacenter, c.filePath(name), c.datacenter, replace))
	if err != nil {
		_ = c.removeFile(ctx, draft) // a draft that stays is harmless
	}
	return classify(err)
}

func (c cloud) removeFile(ctx context.Context, name string) error {
	err := finish(ctx)(object.NewFileManager(c.client).DeleteDatastoreFile(ctx, c.filePath(name), c.datacenter))
	if fault.Is(err, &types.FileNotFound{}) {
		return nil
	}
	return classify(err)
}

func (c cloud) readEntry(ctx context.Context, name string) (clouddisk.Disk, error) {
	var e entry
	err := c.readFile(ctx, name+entrySuffix, &e)
	return clouddisk.Disk{ID: e.Path, Name: name, Tags: e.Tags}, err
}

func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	return c.writeFile(ctx, d.Name+entrySuffix, entry{d.ID, tags}, true)
}

func (c cloud) List(ctx context.Context) (disks []clouddisk.Disk, _ error) {
	files, err := c.search(ctx, c.home, c.directory(), "*"+entrySuffix)
	errs := []error{err}
	for _, file := range files {
		d, err := c.readEntry(ctx, strings.TrimSuffix(file.GetFileInfo().Path, entrySuffix))
		if err == nil {
			// Reading the machines is slow, so it is done only for a disk that is no longer at its first path.
			home, homeErr := c.statDisk(ctx, d.ID)
			if d.Size = home.size; homeErr != nil || d.Size == 0 {
				err = c.locate(ctx, &d)
			}
		}
		if err == nil {
			disks = append(disks, d)
		} else if !errors.Is(err, backends.ErrNotFound) {
			errs = append(errs, err)
		}
	}
	return disks, errors.Join(errs...)
}
